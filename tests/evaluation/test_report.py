import json

import pytest
from PIL import Image

from service.evaluation.plots import save_plots
from service.evaluation.scoring import ScoredItem, build_report
from service.runtime import parallel
from tests.drawing import draw_text


def test_numbers_are_scored_without_classes(tmp_path):
    pairs = [("007", "007"), ("1,200", "1200"), ("7", "007"), ("1.5", "1,5")]
    results = [ScoredItem("a.png", label, predicted, 0.9, True) for predicted, label in pairs]
    report = build_report(results, [], 0.8)
    assert (report["accuracy"], report["exact_accuracy"], report["classes"]) == (0.5, 0.25, {})
    assert [mistake["predicted"] for mistake in report["worst_mistakes"]] == ["7", "1.5"]
    save_plots(report, tmp_path / "plot.svg")
    assert "calibration error" in (tmp_path / "plot.svg").read_text()


def test_no_threshold_answers_a_refused_or_unfamiliar_item():
    results = [
        ScoredItem("1", "a", "a", 0.95, True),
        ScoredItem("2", "a", "b", 0.6, True),
        ScoredItem("3", "b", "b", 0.999, False),
        ScoredItem("4", "b", refusal="blank"),
    ]
    report = build_report(results, ["a", "b"], 0.85)
    table = {row.pop("min_confidence"): tuple(row.values()) for row in report["thresholds"]}
    assert table[0] == (0.5, 0.5)
    assert table[0.85] == (0.25, 1)
    assert table[0.95] == (0.25, 1)
    assert table[0.99] == (0, None)
    assert report["uncertain_share"] == 0.5


@pytest.mark.parametrize("readable_count", [0, 3])
def test_a_refused_image_is_an_error_and_is_counted_apart(
    convserve, seven, tmp_path, readable_count
):
    (directory := tmp_path / "data/7").mkdir(parents=True)
    for index in range(readable_count):
        (directory / f"{index}.png").write_bytes(seven)
    Image.new("L", (28, 28)).save(directory / "blank.png")
    (directory / "truncated.png").write_bytes(seven[:60])
    result = convserve("evaluate", "digits", directory.parent, "--json")
    report = json.loads(result.stdout)
    assert (report["items"], report["refused"], report["skipped"]) == (readable_count + 2, 2, 0)
    assert (
        report["accuracy"] == report["classes"]["7"]["recall"] == readable_count / report["items"]
    )
    assert f"Refused {directory / 'blank.png'}" in result.stderr
    stdout = convserve("evaluate", "digits", directory.parent).stdout
    assert "Refused, and counted as errors: 2" in stdout
    assert "min_confidence  answered  accuracy" in stdout


def test_crop_and_format_apply_to_every_item(convserve, tmp_path):
    (directory := tmp_path / "data/42").mkdir(parents=True)
    image = draw_text(text="42", size=(400, 120), at=(80, 60))
    image.paste(draw_text(text="7"), (280, 0))
    image.save(directory / "a.png")

    def get_report(*flags):
        return json.loads(
            convserve("evaluate", "numbers", directory.parent, "--json", *flags).stdout
        )

    assert get_report("--crop", "0,0,160,120")["accuracy"] == 1
    assert get_report("--crop", "0,0,401,120")["refused"] == 1
    assert get_report("--crop", "0,0,160,120", "--format", "###")["uncertain_share"] == 1
    flags = "--format", "two digits"
    assert "format:" in convserve("evaluate", "numbers", directory.parent, *flags, status=1).stderr


@pytest.mark.filterwarnings("ignore:.*use of fork")  # pytest's process has other threads
def test_worker_processes_give_the_same_report(convserve, tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", 0)
    rows = [f"{word} {index},positive" for index in range(100) for word in ("great", "awful")]
    (data := tmp_path / "data.csv").write_text("\n".join(["text,label", *rows, "fine,other"]))
    serial, forked = (
        convserve("evaluate", "sentiment", data, "--json", "--workers", count).stdout
        for count in (1, 2)
    )
    assert forked == serial
    assert (json.loads(serial)["items"], json.loads(serial)["skipped"]) == (200, 1)
