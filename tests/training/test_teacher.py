import json
import shutil

import huggingface_hub
import pytest
import torch

from service.errors import InvalidError
from service.training.text import teacher
from tests.training.teachers import save_teacher

REVISION = "1" * 40


@pytest.fixture
def teacher_directory(tmp_path):
    return save_teacher(tmp_path / "teacher")


@pytest.mark.parametrize(
    "config",
    [{"pooling_mode": "cls"}, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}],
)
def test_the_pooling_of_a_teacher_is_honoured(teacher_directory, config):
    from transformers import AutoModel

    (path := teacher_directory / teacher.POOLING_FILE).parent.mkdir()
    path.write_text(json.dumps(config))
    loaded = teacher.load_teacher(str(teacher_directory), [], "cpu")
    ids = torch.tensor(loaded.tokenizer(["great soup"])["input_ids"])
    expected = AutoModel.from_pretrained(teacher_directory)(ids).last_hidden_state[0, 0]
    actual = loaded.encode_texts(["<p>great soup</p>", "the soup was dire"])[0]
    torch.testing.assert_close(actual, expected / expected.norm())


def test_a_teacher_without_tokenizer_files_is_an_error(teacher_directory):
    for path in teacher_directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InvalidError, match="tokenizer files are missing"):
        teacher.load_teacher(str(teacher_directory), [], "cpu")


def test_an_interrupted_download_of_the_pinned_revision_is_resumed(
    teacher_directory, tmp_path, monkeypatch
):
    snapshot = tmp_path / "cache/models--maker--encoder/snapshots" / REVISION
    snapshot.mkdir(parents=True)
    shutil.copy(teacher_directory / "config.json", snapshot)

    def download_files(url, timeout):
        assert REVISION in url
        shutil.copytree(teacher_directory, snapshot, dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", download_files)
    monkeypatch.setattr(teacher, "ENGLISH_TEACHER", "maker/encoder")
    monkeypatch.setitem(teacher.PINNED_REVISIONS, "maker/encoder", REVISION)
    loaded = teacher.load_teacher(None, ["the soup was great"], "cpu")
    assert (loaded.name, loaded.revision) == ("maker/encoder", REVISION)
    assert loaded.tokenizer.tokenize("great soups") == ["great", "soup", "##s"]
