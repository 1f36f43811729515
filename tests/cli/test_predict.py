import csv
import io
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import pytest
from click.testing import CliRunner
from PIL import Image

from benchmarks.servers import CONVSERVE, Replica, find_free_port
from service.cli.main import main
from service.client import Client, RefusedError
from service.datasets.texts import parse_text
from service.runtime import parallel
from tests.drawing import draw_text


@pytest.fixture(params=["local", "remote"])
def predict(request, convserve, server):
    flags = () if request.param == "local" else ("--url", server.url)
    return lambda *arguments, **options: convserve("predict", *arguments, *flags, **options).stdout


def test_a_directory_is_classified_and_an_invalid_file_gets_an_error(predict, tmp_path):
    draw_text().save(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(b"%PDF")
    valid, invalid = map(json.loads, predict("digits", tmp_path, "--json", status=1).splitlines())
    assert (valid["input"], valid["label"]) == (str(tmp_path / "a.png"), "6")
    assert invalid["error"]["code"] == "unsupported_picture"


def test_terminal_output_escapes_control_characters(predict, tmp_path):
    (tmp_path / "lines.txt").write_text("\ufeffwonderful\r\n\r\nawful\r\n")
    table = predict("sentiment", tmp_path / "lines.txt", "great \x1b[2J film")
    assert [line.split()[0] for line in table.splitlines()] == [
        *("label", "positive", "negative", "positive")
    ]
    assert "\x1b" not in table


REVIEWS = [
    ["id", "text", "label"],
    ["007", "Wonderful, truly", "-5"],
    ["2", "Nice box.\nBut it was awful", ""],
    ["3", "", "x"],
]


def parse_csv(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.fixture
def reviews(tmp_path):
    with (path := tmp_path / "reviews.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(REVIEWS)
    return path


def test_a_table_keeps_every_row_and_column(predict, reviews):
    rows = parse_csv(predict("sentiment", reviews, "--top-k", 2, status=1))
    assert [row[:3] for row in rows] == REVIEWS
    positive, negative, empty = (dict(zip(rows[0], row, strict=True)) for row in rows[1:])
    assert (positive["prediction"], positive["prediction_2"], positive["error"]) == (
        "positive",
        "negative",
        "",
    )
    assert (negative["prediction"], empty["prediction"]) == ("negative", "")
    assert "Line 5" in empty["error"]


def test_min_confidence_flags_an_answer_with_its_reason(predict):
    assert " no " in predict("sentiment", "good")
    assert " yes:low_confidence " in predict("sentiment", "good", "--min-confidence", 1)
    _, row = parse_csv(predict("sentiment", "good", "--min-confidence", 1, "--csv"))
    assert row[3:5] == ["true", "low_confidence"]


def test_json_lines_keep_their_fields_in_both_output_formats(convserve, tmp_path):
    rows = [{"text": "wonderful", "label": 1}, {"text": "awful", "prediction": [1]}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second = map(json.loads, convserve("predict", "sentiment", path).stdout.splitlines())
    assert (first.pop("prediction")["label"], first) == ("positive", rows[0])
    assert (second.pop("prediction.1")["label"], second) == ("negative", rows[1])
    assert [
        row[:4] for row in parse_csv(convserve("predict", "sentiment", path, "--csv").stdout)
    ] == [
        ["text", "label", "prediction", "prediction.1"],
        ["wonderful", "1", "", "positive"],
        ["awful", "", "[1]", "negative"],
    ]


def test_csv_output_escapes_formulas(convserve, tmp_path):
    (path := tmp_path / "a.tsv").write_text("text\t@note\n=1+1 good\t-2+3\n")
    convserve("predict", "sentiment", path, "-o", tmp_path / "out.csv")
    header, row = parse_csv((tmp_path / "out.csv").read_text("utf-8"))
    assert header[:2] + row[:2] == ["\ufefftext", "'@note", "'=1+1 good", "'-2+3"]
    assert "also an input" in convserve("predict", "a", path, "--csv", "-o", path, status=2).stderr


def test_lines_include_their_line_numbers(convserve, tmp_path):
    (path := tmp_path / "a.csv").write_text("wonderful, truly\n\nawful\n")
    assert "header" in convserve("predict", "sentiment", path, status=1).stderr
    lines = convserve("predict", "sentiment", path, path, "--lines", "--json").stdout.splitlines()
    assert [(row["line"], row["input"]) for row in map(json.loads, lines)] == 2 * [
        (1, "wonderful, truly"),
        (3, "awful"),
    ]


def test_a_table_of_image_files_is_classified(convserve, tmp_path):
    draw_text().save(tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text("file,label\na.png,06\nmissing.png,1\n")
    rows = parse_csv(convserve("predict", "digits", tmp_path / "labels.csv", status=1).stdout)
    assert [row[:3] for row in rows[1:]] == [["a.png", "06", "6"], ["missing.png", "1", ""]]


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_output_is_streamed(convserve, monkeypatch, tmp_path, flags):
    (path := tmp_path / "a.csv").write_text("text\n" + "good\n" * 2000)
    output_offsets = []

    def record_offset(record):
        output_offsets.append(sys.stdout.buffer.tell())
        return parse_text(record)

    monkeypatch.setattr("service.datasets.unlabelled.parse_text", record_offset)
    monkeypatch.setattr(parallel, "MAX_CHUNK_SIZE", 64)
    output = convserve("predict", "sentiment", path, "--workers", 1, *flags).stdout
    assert output_offsets[-1] > len(output) / 2


def test_invalid_arguments_are_named_in_the_error(convserve, monkeypatch):
    monkeypatch.setattr("service.client.BACKOFF_SECONDS", 0)
    assert "'digit'" in convserve("predict", "digit", "a.png", status=1).stderr
    assert "missing.txt" in convserve("predict", "sentiment", "missing.txt", status=1).stderr
    result = convserve(
        "predict", "sentiment", "a", "--url", f"127.0.0.1:{find_free_port()}", status=1
    )
    assert "does not respond" in result.stderr


def test_the_client_splits_batches_to_the_servers_limits(seven):
    with Replica(max_batch=7, api_keys="k") as server, Client(server.url, api_key="k") as client:
        results = list(client.classify_texts(["wonderful", "", "awful"] * 100))
        assert [result["label"] for result in results[::3]] == ["positive"] * 100
        assert {result.code for result in results[1::3]} == {"empty_text"}
        assert client.classify_image(seven, top_k=1)["probabilities"].keys() == {"7"}
        with pytest.raises(RefusedError, match="'other'"):
            client.classify_text("good", model="other")


def test_the_client_retries_after_a_503(monkeypatch):
    monkeypatch.setattr("service.client.BACKOFF_SECONDS", 0)
    statuses = [503, 503, 200]

    class OverloadedHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b'{"label": "positive"}')

    with HTTPServer(("127.0.0.1", 0), OverloadedHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        answer = Client(f"http://127.0.0.1:{server.server_port}").classify_text("good")
        server.shutdown()
    assert (answer["label"], statuses) == ("positive", [])


@pytest.mark.parametrize("name", ["my reviews.csv", "reviews.cvs", "./reviews", "my notes.TXT"])
def test_a_missing_file_is_not_classified_as_a_sentence(convserve, name):
    assert "There is no file" in convserve("predict", "sentiment", name, status=1).stderr


def test_a_sentence_may_contain_dots_and_slashes(convserve):
    texts = ["10/10", "good/bad", "I love amazon.com", "Great.", "...", "4.5", "/s so good"]
    lines = convserve("predict", "sentiment", *texts, "--json").stdout.splitlines()
    assert [json.loads(line)["input"] for line in lines] == texts


def test_the_output_file_is_replaced_only_by_a_complete_run(convserve, tmp_path):
    (output := tmp_path / "out.csv").write_text("earlier results")
    output.chmod(0o600)
    (path := tmp_path / "a.txt").write_bytes(b"good " * 20 + b"\ngood film" * 1000 + b"\xe9")
    flags = "-o", output, "--workers", 1  # a slow run would fork pytest's multi-threaded process
    assert "not utf-8" in convserve("predict", "sentiment", path, *flags, status=1).stderr
    assert output.read_text() == "earlier results"
    convserve("predict", "sentiment", "good", "-o", output)
    assert "positive" in output.read_text()
    assert (output.stat().st_mode & 0o777, sorted(tmp_path.iterdir())) == (0o600, [path, output])


def test_an_oversized_or_unreadable_file_fails_alone(predict, tmp_path):
    with (tmp_path / "a.mp4").open("wb") as file:
        file.truncate(2**40)
    (tmp_path / "b.png").symlink_to("missing.png")
    draw_text().save(tmp_path / "c.png")
    *failed, valid = map(json.loads, predict("digits", tmp_path, "--json", status=1).splitlines())
    assert [row["error"]["code"] for row in failed] == ["file_too_large", "unreadable_file"]
    assert valid["label"] == "6"


def test_an_oversized_image_on_standard_input_is_refused(server, seven, monkeypatch):
    def predict_from_stdin(*flags):
        arguments = ["predict", "digits", "-", "--json", *flags]
        return json.loads(CliRunner().invoke(main, arguments, input=seven).stdout)

    assert predict_from_stdin()["label"] == "7"
    result = predict_from_stdin("--url", server.url, "--max-file-bytes", len(seven) - 1)
    assert result["error"]["code"] == "file_too_large"
    monkeypatch.setattr("service.datasets.unlabelled.MAX_FILE_BYTES", 10)
    assert "error" in predict_from_stdin()  # the read stops at the limit


def test_a_dot_is_the_current_directory(convserve, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("A wonderful film")
    monkeypatch.chdir(tmp_path)
    assert json.loads(convserve("predict", "sentiment", ".", "--json").stdout)["input"] == "a.txt"


def test_each_file_of_a_directory_is_one_text(convserve, tmp_path):
    (tmp_path / "a.txt").write_text("A wonderful\nfilm\n")
    (tmp_path / "b.txt").write_bytes(b"caf\xe9")
    output = convserve("predict", "sentiment", tmp_path, "--json", status=1).stdout
    valid, invalid = map(json.loads, output.splitlines())
    assert (valid["input"], valid["label"]) == (str(tmp_path / "a.txt"), "positive")
    assert "--encoding" in invalid["error"]["detail"]


def test_crop_and_format_are_applied(predict, tmp_path):
    image = draw_text()
    page = Image.new(image.mode, (3 * image.width, image.height))
    page.paste(image, (image.width, 0))
    page.save(path := tmp_path / "a.png")
    crop = f"{image.width},0,{image.width},{image.height}"
    assert json.loads(predict("digits", path, "--crop", crop, "--json"))["label"] == "6"
    assert "outside" in predict("digits", path, "--crop", "0,0,9999,1", "--json", status=1)
    assert predict("digits", path, "--format", "#", status=1) == ""  # only for a number model


@pytest.mark.parametrize("is_remote", [False, True])
def test_workers_keep_the_rows_in_order(server, tmp_path, is_remote):
    texts = ["a wonderful film " * 5, "", "an awful film"] * 1500
    (path := tmp_path / "a.csv").write_text(
        "id,text\n" + "".join(map("{},{}\n".format, count(), texts))
    )
    flags = ("--url", server.url) if is_remote else ()
    command = [CONVSERVE, "predict", "sentiment", path, "--workers", "3", *flags]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "Items that failed: 1,500.\n")
    rows = parse_csv(process.stdout)[1:]
    expected = enumerate(["positive", "", "negative"] * 1500)
    assert [(int(row[0]), row[2]) for row in rows] == list(expected)
