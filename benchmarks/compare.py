"""Compare convserve with peer servers, in interleaved rounds: servers on core 0, wrk on core 1."""

import json
import platform
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import click

from benchmarks import samples
from benchmarks.load import (
    BINARY_CONTENT_TYPE,
    Call,
    make_batch_call,
    make_image_call,
    make_number_call,
    make_text_call,
    open_connection,
    run_wrk,
)
from benchmarks.servers import ROOT, Process, Replica, find_free_port, wait_until
from service.terminal import print_status, print_table

CURRENT = "convserve"
BASELINE = "baseline"
ONNX_PEER = "mosec on ONNX Runtime"  # uses convserve's engine, so it is not ranked as a peer
INPUT_COUNT = 1024
BATCH_SIZE = 64
# Arguments of `python -m`, with a placeholder for the port.
FLASK_COMMAND = "gunicorn benchmarks.peers.flask_server:app --bind 127.0.0.1:{} --no-control-socket"
FASTAPI_COMMAND = (
    "uvicorn benchmarks.peers.fastapi_server:app --host 127.0.0.1 --port {} --no-access-log"
)
MOSEC_COMMAND = "benchmarks.peers.mosec_server --address 127.0.0.1 --port {} --timeout 30000"

type Servers = dict[str, Process]
type Measurements = dict[str, dict[str, list[float]]]  # metric -> server -> one value per round


@dataclass(frozen=True)
class Workloads:
    single_calls: dict[str, list[Call]]  # by modality
    batch_calls: dict[str, list[Call]]  # by modality
    realistic_calls: dict[str, list[Call]]  # by input type; only latency is measured
    large_jpeg: bytes


def load_workloads(data_directory: Path) -> Workloads:
    files = samples.load_image_files(data_directory / "mnist", INPUT_COUNT)
    texts = samples.load_sentences(data_directory)[:INPUT_COUNT]
    notebook_photos = samples.load_image_files(data_directory / "digits/notebook-photos")[::4]
    cheques = samples.load_numbers(data_directory, "cheques")[:32]
    words = " ".join(texts).split()
    reviews = [" ".join(words[start : start + 400]) for start in range(0, 12_000, 400)]
    batch_slices = [slice(start, start + BATCH_SIZE) for start in range(0, INPUT_COUNT, BATCH_SIZE)]
    return Workloads(
        single_calls={
            "image": list(map(make_image_call, files)),
            "text": list(map(make_text_call, texts)),
        },
        batch_calls={
            "image": [make_batch_call(files[batch]) for batch in batch_slices],
            "text": [make_batch_call(texts[batch]) for batch in batch_slices],
        },
        realistic_calls={
            "560 x 560 canvas": [make_image_call(samples.make_canvas(file)) for file in files[:32]],
            "notebook photo": list(map(make_image_call, notebook_photos)),
            "cheque crop": [make_number_call(cheque.file) for cheque in cheques],
            "400-word review": list(map(make_text_call, reviews)),
        },
        large_jpeg=samples.encode_image(samples.make_photo(), "JPEG", quality=90),
    )


def start_peer(command_template: str, **env: str) -> Process:
    port = find_free_port()
    command = [str(ROOT / "build/peers/bin/python"), "-m", *command_template.format(port).split()]
    return Process(command, port, {"OMP_NUM_THREADS": "1", "OTEL_SDK_DISABLED": "1", **env}, core=0)


def get_server_factories(baseline: Path | None) -> dict[str, Callable[[], Process]]:
    factories: dict[str, Callable[[], Process]] = {
        CURRENT: partial(Replica, core=0),
        "Flask": partial(start_peer, FLASK_COMMAND),
        "FastAPI": partial(start_peer, FASTAPI_COMMAND),
    }
    for size in "1", "32", "64":
        factories[f"mosec {size}"] = partial(start_peer, MOSEC_COMMAND, PEER_BATCH_SIZE=size)
    factories[ONNX_PEER] = partial(
        start_peer, MOSEC_COMMAND, PEER_BATCH_SIZE="64", PEER_ENGINE="onnx"
    )
    if baseline:
        factories[BASELINE] = partial(Replica, core=0, checkout=baseline.resolve())
    return factories


def wait_for_response(server: Process, call: Call) -> None:
    wait_until(lambda: server.get_status(*call) == 200)


def fetch_labels(server: Process, calls: list[Call]) -> list[str]:
    connection = open_connection(server)
    bodies = (json.loads(call.send_request(connection).body) for call in calls)
    return [result["label"] for body in bodies for result in body.get("results", [body])]


def check_label_parity(servers: Servers, calls: list[Call]) -> None:
    """Require every peer to predict convserve's labels. The baseline may ship other models."""
    expected_labels = fetch_labels(servers[CURRENT], calls)
    for name, server in servers.items():
        if name != BASELINE and fetch_labels(server, calls) != expected_labels:
            raise click.ClickException(f"{name} and {CURRENT} predict different labels.")


def measure_round(
    servers: Servers, workloads: Workloads, seconds: int, measurements: Measurements
) -> None:
    """Append one value to `measurements` for each metric and server."""
    for modality, calls in workloads.single_calls.items():
        for name, server in servers.items():
            concurrent = run_wrk(server, calls, connections=64, seconds=seconds)
            sequential = run_wrk(server, calls, connections=1, seconds=1)
            batched = run_wrk(server, workloads.batch_calls[modality], 4, seconds)
            if error_count := sum(run.error_count for run in (concurrent, sequential, batched)):
                raise click.ClickException(f"{name} failed {error_count} {modality} requests.")
            values = {
                "64 connections, requests/s": concurrent.requests_per_second,
                "p99 / median": concurrent.p99_us / concurrent.median_us,
                "1 connection, us": sequential.median_us,
                "batches of 64, items/s": batched.requests_per_second * BATCH_SIZE,
            }
            for metric, value in values.items():
                measurements[f"{modality}, {metric}"][name].append(value)
    for name, server in servers.items():
        measurements["memory, MB"][name].append(server.measure_memory_mb())
    for input_type, calls in workloads.realistic_calls.items():
        for name, server in servers.items():
            if server.get_status(*calls[0]) == 200:  # the baseline may lack the model
                result = run_wrk(server, calls, connections=1, seconds=1)
                measurements[f"{input_type}, us"][name].append(result.median_us)
    jpeg_paths = {CURRENT: "/classify/image", BASELINE: "/classify/image", "Flask": "/full-decode"}
    for name, path in jpeg_paths.items():
        if name in servers:
            call = Call(path, workloads.large_jpeg, BINARY_CONTENT_TYPE)
            servers[name].get_status(*call)  # warm-up
            result = run_wrk(servers[name], [call], connections=1, seconds=seconds)
            measurements["12-megapixel JPEG, us"][name].append(result.median_us)


def print_report(measurements: Measurements, server_names: list[str]) -> None:
    rows = []
    for metric, values_by_server in measurements.items():
        medians = {name: median(values) for name, values in values_by_server.items()}
        peer_medians = [medians[name] for name in medians.keys() - {CURRENT, BASELINE, ONNX_PEER}]
        best_peer = max(peer_medians) if metric.endswith("/s") else min(peer_medians)
        precision = 2 if "p99" in metric else 0
        cells = [
            f"{medians[name]:,.{precision}f}" if name in medians else "-" for name in server_names
        ]
        rows.append([metric, *cells, f"{medians[CURRENT] / best_peer:.2f}"])
    print_table(["median of the rounds", *server_names, f"{CURRENT} / best peer"], rows)


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=3, help="Number of rounds. The report gives their median.")
@click.option("--seconds", default=2, help="Duration of each wrk throughput run.")
@click.option("--baseline", type=Path, help="Another checkout of convserve to measure.")
def main(data_directory: Path, rounds: int, seconds: int, baseline: Path | None) -> None:
    factories = get_server_factories(baseline)
    workloads = load_workloads(data_directory)
    measurements: Measurements = defaultdict(lambda: defaultdict(list))
    for round_index in range(rounds):
        print_status(f"Round {round_index + 1} of {rounds}")
        with ExitStack() as stack:
            servers = {}
            for name, start_server in factories.items():
                start_time = time.perf_counter()
                servers[name] = stack.push(start_server())
                wait_for_response(servers[name], workloads.single_calls["text"][0])
                startup_ms = (time.perf_counter() - start_time) * 1000
                measurements["first response, ms"][name].append(startup_ms)
            for group in workloads.single_calls, workloads.batch_calls, workloads.realistic_calls:
                for calls in group.values():
                    check_label_parity(servers, calls[round_index::rounds])
            measure_round(servers, workloads, seconds, measurements)
    jpeg_bytes = len(workloads.large_jpeg)
    print(f"{platform.machine()}, Python {platform.python_version()}; JPEG of {jpeg_bytes:,} bytes")
    print_report(measurements, list(factories))


if __name__ == "__main__":
    main()
