"""Measure the latency of every interface, at a typical input size and at ten times that size."""

import csv
import json
import subprocess
import tempfile
import time
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click
from urllib3 import encode_multipart_formdata

from benchmarks import samples
from benchmarks.load import (
    Call,
    make_batch_call,
    make_image_call,
    make_number_call,
    make_text_call,
    open_connection,
)
from benchmarks.servers import CONVSERVE, Replica
from service.client import Client
from service.local import Classifier
from service.terminal import print_table

type Timing = tuple[str, list[float]]  # a row title, and the milliseconds at each input size


class HttpCase(NamedTuple):
    title: str
    make_call: Callable[[int], Call]  # takes the input size
    typical_size: int


def measure_median_ms(function: Callable[[], object]) -> float:
    """Call `function` at least three times, and for at least half a second in total."""
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < 0.5:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return median(durations) * 1000


def generate_http_cases(
    files: list[bytes], texts: list[str], cheques: list[bytes]
) -> Iterator[HttpCase]:
    def make_multipart_call(count: int) -> Call:
        fields = [("image", ("a.png", file)) for file in files[:count]]
        return Call("/classify/image", *encode_multipart_formdata(fields))

    def make_v2_call(count: int) -> Call:
        data = [b64encode(file).decode() for file in files[:count]]
        tensor = {"name": "input", "datatype": "BYTES", "shape": [count], "data": data}
        return Call("/v2/models/digits/infer", json.dumps({"inputs": [tensor]}).encode())

    def make_base64_call(query: str, count: int) -> Call:
        return make_batch_call(files[:count], query)

    def make_cheque_call(query: str, count: int) -> Call:
        return make_batch_call(cheques[:count], f"?model=numbers{query}")

    def make_canvas_call(kilopixels: int) -> Call:
        return make_image_call(samples.make_canvas(files[0], round((kilopixels * 1000) ** 0.5)))

    def make_long_text_call(query: str, character_count: int) -> Call:
        return make_text_call(" ".join(texts)[:character_count], query)

    def make_photo_call(
        make_call: Callable[[bytes], Call], image_format: str, kilopixels: int
    ) -> Call:
        height = round((kilopixels * 750) ** 0.5)  # for an aspect ratio of 4:3
        photo = samples.make_photo(height * 4 // 3, height)
        return make_call(samples.encode_image(photo, image_format))

    yield HttpCase("images in multipart", make_multipart_call, 1)
    yield HttpCase("images in /v2", make_v2_call, 1)
    for query in "", "?feature_shapes", "?feature_maps", "?explain":
        yield HttpCase(f"images in base64{query}", partial(make_base64_call, query), 1)
        yield HttpCase(f"characters{query}", partial(make_long_text_call, query), 100)
    yield HttpCase("images in multipart", make_multipart_call, 102)
    yield HttpCase("images in base64", partial(make_base64_call, ""), 102)
    yield HttpCase("sentences", lambda count: make_batch_call(texts[:count]), 102)
    for query in "", "?explain":
        yield HttpCase(f"characters{query}", partial(make_long_text_call, query), 10_000)
    for image_format in "JPEG", "PNG", "WEBP":
        make_digit_photo_call = partial(make_photo_call, make_image_call, image_format)
        yield HttpCase(f"kilopixels of {image_format}", make_digit_photo_call, 1200)
    yield HttpCase("kilopixels of a canvas", make_canvas_call, 314)
    for query in "", "&feature_maps", "&explain":
        yield HttpCase(f"cheque crops{query}", partial(make_cheque_call, query), 1)
    yield HttpCase("cheque crops", partial(make_cheque_call, ""), 50)
    make_number_photo_call = partial(make_photo_call, make_number_call, "JPEG")
    yield HttpCase("kilopixels of JPEG, to numbers", make_number_photo_call, 1200)


def measure_http(server: Replica, cases: Iterable[HttpCase]) -> Iterator[Timing]:
    connection = open_connection(server)

    def send_call(call: Call) -> None:
        response = call.send_request(connection)
        if response.status != 200:
            raise click.ClickException(response.body.decode())

    for case in cases:
        calls = [case.make_call(size) for size in (case.typical_size, 10 * case.typical_size)]
        latencies = [measure_median_ms(partial(send_call, call)) for call in calls]
        yield f"{case.title}: {case.typical_size:,}", latencies


def measure_python_api(server: Replica, files: list[bytes], texts: list[str]) -> Iterator[Timing]:
    def measure_method(method: Callable[[Any], Iterable[object]], items: object) -> float:
        return measure_median_ms(lambda: list(method(items)))

    with Client(server.url) as client:
        for title, method, items in (
            ("Client, images", client.classify_images, files),
            ("Client, sentences", client.classify_texts, texts),
            ("Classifier, images", Classifier("digits").classify_all, files),
            ("Classifier, sentences", Classifier("sentiment").classify_all, texts),
        ):
            yield f"{title}: 100", [measure_method(method, items[:count]) for count in (100, 1000)]


def measure_command(*arguments: str | Path) -> float:
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return measure_median_ms(partial(run, [CONVSERVE, *arguments]))


def measure_bulk_scoring(data_directory: Path, texts: list[str]) -> Iterator[list[str]]:
    """Yield a row for each command: its seconds with one worker, and with the default number."""
    photos = sorted((data_directory / "digits/notebook-photos").glob("*/*.jpg"))
    with tempfile.TemporaryDirectory() as root, Replica(workers=2) as server:
        with (table_path := Path(root, "texts.csv")).open("w", newline="") as file:
            rows = ([text, "positive"] for text in islice(cycle(texts), 100_000))
            csv.writer(file).writerows([["text", "label"], *rows])
        photo_directory = Path(root, "photos")
        for index, photo in enumerate(islice(cycle(photos), 1000)):
            (class_directory := photo_directory / photo.parent.name).mkdir(
                exist_ok=True, parents=True
            )
            (class_directory / f"{index}.jpg").symlink_to(photo.resolve())
        inputs = {
            "100,000 rows": ("sentiment", table_path),
            "1,000 photos": ("digits", photo_directory),
        }
        for title, arguments in inputs.items():
            for command in ["predict"], ["evaluate"], ["predict", "--url", server.url]:
                serial = measure_command(*command, *arguments, "--workers", "1") / 1000
                parallel = measure_command(*command, *arguments) / 1000
                cells = f"{serial:.2f}", f"{parallel:.2f}", f"{serial / parallel:.2f}"
                yield [f"{' '.join(command[:2])}: {title}", *cells]


def measure_cli(server: Replica, files: list[bytes], texts: list[str]) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as root:
        input_paths: dict[str, list[Path]] = {"digits": [], "sentiment": []}
        for count in 1000, 10_000:
            image_directory = Path(root, str(count))
            image_directory.mkdir()
            for index, file in enumerate(files[:count]):
                (image_directory / f"{index}.png").write_bytes(file)
            text_path = Path(root, f"{count}.txt")
            text_path.write_text("\n".join((texts * 6)[:count]))
            input_paths["digits"].append(image_directory)
            input_paths["sentiment"].append(text_path)
        for flags in (), ("--url", server.url):
            for model_name, paths in input_paths.items():
                latencies = [measure_command("predict", model_name, path, *flags) for path in paths]
                yield f"predict {model_name}{' --url' if flags else ''}: 1,000", latencies
    yield "--help", [measure_command("--help")]


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--bulk", is_flag=True, help="Measure only `predict` and `evaluate` on large inputs.")
def main(data_directory: Path, bulk: bool) -> None:
    files = samples.load_image_files(data_directory / "mnist")
    texts = samples.load_sentences(data_directory)
    if bulk:
        header = ["command", "s, one worker", "s, default", "speedup"]
        print_table(header, measure_bulk_scoring(data_directory, texts))
        return
    cheques = [cheque.file for cheque in samples.load_numbers(data_directory, "cheques")]
    with Replica(core=0) as server:
        timings = [
            *measure_http(server, generate_http_cases(files, texts, cheques)),
            *measure_python_api(server, files, texts),
            *measure_cli(server, files, texts),
        ]
    rows = []
    for title, latencies in timings:
        cells = [f"{latency:,.3f}" for latency in latencies]
        rows.append([title, *cells, *[""] * (2 - len(cells))])  # `--help` has no input size
    print_table(["input size", "ms", "ms at 10x the size"], rows)


if __name__ == "__main__":
    main()
