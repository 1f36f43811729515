import pytest

from service.datasets.images import read_examples
from service.errors import InvalidError


@pytest.fixture
def read_labels(tmp_path):
    """Create empty files, and return the labels that are read from their directory."""

    def create_and_read(*files):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        return [example.label for example in read_examples(tmp_path, "train")]

    return create_and_read


@pytest.mark.parametrize(
    "files",
    [
        ("training_set/cat/a.png", "test_set/cat/a.png"),
        ("Training/a.png", "Testing/a.png"),
        ("seg_train/cat/a.png", "seg_test/cat/a.png", "seg_pred/a.png"),
        ("train2017/cat/a.png", "val2017/cat/a.png"),
    ],
)
def test_splits_are_rejected_as_classes(read_labels, files):
    with pytest.raises(InvalidError, match="contains splits"):
        read_labels(*files)


def test_a_class_may_be_named_train(read_labels):
    assert read_labels("car/a.png", "test_tube/a.png", "train/a.png") == [
        "car",
        "test_tube",
        "train",
    ]


def test_labels_from_a_table_keep_leading_zeros(read_labels, tmp_path):
    (tmp_path / "labels.csv").write_text("file;label\na.png;007\nscans\\b.png;7.0\n")
    assert read_labels("a.png", "scans/b.png", "unlisted.png") == ["007", "7.0"]
    (tmp_path / "a.png").unlink()
    with pytest.raises(InvalidError, match="line 2: there is no file"):
        read_labels()


def test_a_metadata_table_beside_class_directories_is_ignored(read_labels, tmp_path):
    (tmp_path / "labels.csv").write_text("id,name\n0,cat\n1,dog\n")
    assert read_labels("cat/a.png", "dog/a.png") == ["cat", "dog"]


def test_thumbnails_and_recycle_bins_are_skipped(read_labels):
    system_files = "cat/@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg", "@eaDir/cat/a.png", "#recycle/a.png"
    assert read_labels("cat/a.png", "dog/a.png", *system_files) == ["cat", "dog"]
