"""Measure on a GPU: the server against `--device cpu`, model swaps, training, and the engine.

Requires wrk and nvidia-smi, but no data set.
"""

import math
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from timeit import timeit

import click
import numpy as np

from benchmarks import fault_injection, photo_samples, samples
from benchmarks.interface_latency import measure_median_ms
from benchmarks.load import make_image_call, make_text_call, run_wrk
from benchmarks.peers.inference import make_eager_forward, make_engine_forward
from benchmarks.servers import CHECKOUT_CLI, ROOT, Replica, wait_until
from service.inference.engines.onnx_engine import OnnxEngine
from service.inference.engines.torch_engine import TorchEngine
from service.runtime.arrays import Array
from service.runtime.devices import WORKERS_PER_GPU, detect_devices
from service.store.catalog import Store
from service.store.version import read_artifacts
from service.terminal import print_table

BATCH_SIZES = (1, 16, 64, 1024)
WRK_SECONDS = 2
CONNECTIONS_PER_WORKER = 64
PHOTO_MODEL_WORKLOAD = "photo model, 640 x 480"
# Slow requests get fewer connections, so that none outlasts the queue timeout on the CPU.
SLOW_WORKLOAD_CONNECTIONS = {"12-megapixel photos": 2, PHOTO_MODEL_WORKLOAD: 24}


def compare_engines(device: str) -> None:
    rng = np.random.default_rng(0)
    rows = []
    for model_name in "digits", "sentiment":
        artifacts = read_artifacts(Store().locate_version(model_name))
        items: list[Array] = list(rng.random((max(BATCH_SIZES), 1, 32, 32), np.float32))
        if vocabulary_size := len(artifacts.vocabulary):
            items = [rng.integers(vocabulary_size, size=rng.integers(5, 45)) for _ in items]
        cpu_forward = make_engine_forward(OnnxEngine(artifacts))
        forwards = (
            make_engine_forward(TorchEngine(artifacts, device)),
            make_eager_forward(artifacts, device),
            cpu_forward,
        )
        for batch_size in BATCH_SIZES:
            batch = items[:batch_size]
            for forward in forwards:  # also captures the CUDA graphs
                # The tolerance allows for TF32 in eager mode.
                np.testing.assert_allclose(forward(batch), cpu_forward(batch), atol=0.05)
            timings = [f"{measure_median_ms(partial(forward, batch)):,.3f}" for forward in forwards]
            rows.append([model_name, batch_size, *timings])
    print_table(["model", "items", f"{device}, ms", "eager, ms", "CPU engine, ms"], rows)


def _get_used_gpu_memory_mb(gpu_count: int) -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) if gpu_count else 0


def train_photo_model(root: Path, device: str) -> Store:
    """Use the default backbone's architecture. Random weights are as fast, and need no download."""
    backbone = photo_samples.save_backbone(root / "backbone", "tf_efficientnetv2_s", 224)
    data = photo_samples.save_photos(root / "data", np.random.default_rng(0))
    command = [*CHECKOUT_CLI, "train", "image", str(data), "--backbone", str(backbone)]
    command += ["--name", "photos", "--store", str(root / "store"), "--device", device]
    subprocess.run(
        [*command, "--activate"], env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True
    )
    return Store(root / "store")


def compare_photo_engines(store: Store, device: str) -> None:
    artifacts = read_artifacts(store.locate_version("photos"))
    items = list(np.random.default_rng(0).integers(256, size=(16, 3, 224, 224), dtype=np.uint8))
    forwards = [
        make_engine_forward(x) for x in (TorchEngine(artifacts, device), OnnxEngine(artifacts))
    ]
    rows = []
    for batch in items[:1], items[:4], items:
        error = np.abs(forwards[0](batch) - forwards[1](batch)).max()
        timings = [timeit(partial(forward, batch), number=3) / 3 * 1000 for forward in forwards]
        rows.append([len(batch), *(f"{ms:,.1f}" for ms in timings), f"{error:.1g}"])
    print_table(["photos", f"{device}, ms", "CPU engine, ms", "largest logit difference"], rows)


def measure_server(device: str, gpu_count: int, store: Store) -> dict[str, float]:
    """Run wrk on a quarter of the cores, and one worker on each of the others."""
    cores = sorted(os.sched_getaffinity(0))
    wrk_cores = cores[: math.ceil(len(cores) / 4)]
    server_cores = cores[len(wrk_cores) :]
    worker_count = len(server_cores)
    gpu_worker_count = 0 if device == "cpu" else min(worker_count, WORKERS_PER_GPU * gpu_count)
    gpu_model_count = gpu_worker_count * len(store.list_names())

    rng = np.random.default_rng(0)
    words = read_artifacts(Store().locate_version("sentiment")).vocabulary[2:5000]
    image_calls = [make_image_call(samples.EXAMPLE_IMAGE_PATH.read_bytes())]
    sentence_calls = [
        make_text_call(" ".join(rng.choice(words, rng.integers(5, 40)))) for _ in range(256)
    ]
    workloads = {
        "images": image_calls,
        "sentences": sentence_calls,
        "texts of 400 words": [make_text_call(" ".join(rng.choice(words, 400))) for _ in range(64)],
        "12-megapixel photos": [
            make_image_call(samples.encode_image(samples.make_photo(), "JPEG", quality=90))
        ],
        PHOTO_MODEL_WORKLOAD: [
            make_image_call(
                samples.encode_image(samples.make_photo(640, 480), "JPEG"), "?model=photos"
            )
        ],
    }

    idle_gpu_mb = _get_used_gpu_memory_mb(gpu_count)
    start_time = time.perf_counter()
    with ExitStack() as stack:
        cpu_list = ",".join(map(str, server_cores))
        replica = stack.push(
            Replica(core=cpu_list, workers=worker_count, device=device, store=store.root)
        )
        wait_until(lambda: replica.get_status(*image_calls[0]) == 200)
        metrics = {"first response, s": time.perf_counter() - start_time}
        wait_until(lambda: len(replica.read_events("ready")) >= worker_count)
        wait_until(lambda: len(replica.read_events("model on GPU")) >= gpu_model_count, timeout=90)
        metrics["models on GPU, s"] = time.perf_counter() - start_time if gpu_worker_count else 0
        for name, calls in workloads.items():
            connections = worker_count * SLOW_WORKLOAD_CONNECTIONS.get(name, CONNECTIONS_PER_WORKER)
            # A photo model takes longer to capture its CUDA graphs, and to reach a steady rate.
            seconds = WRK_SECONDS * (4 if name == PHOTO_MODEL_WORKLOAD else 1)
            run_wrk(replica, calls, connections, seconds, wrk_cores)  # warm-up
            result = run_wrk(replica, calls, connections, seconds, wrk_cores)
            if result.error_count:
                raise click.ClickException(f"{result.error_count} requests with {name} failed.")
            metrics[f"{name}, requests/s"] = result.requests_per_second
        for name in "images", "sentences":
            result = run_wrk(replica, workloads[name], connections=1, seconds=1, cores=wrk_cores)
            metrics[f"{name}, 1 connection, us"] = result.median_us
        metrics["host memory, MB"] = replica.measure_memory_mb()
        server_gpu_mb = _get_used_gpu_memory_mb(gpu_count) - idle_gpu_mb
        metrics["GPU memory per worker, MB"] = server_gpu_mb / (gpu_worker_count or 1)
    return metrics


def train_example_model(device: str) -> None:
    with tempfile.TemporaryDirectory() as store:
        command = [*CHECKOUT_CLI, "train", "text", str(ROOT / "examples/tickets.csv")]
        command += ["--name", "tickets", "--store", store, "--device", device, "--teacher", "none"]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)


@click.command(help=__doc__)
@click.option("--device", default="cuda", help="`cpu` smoke-tests this script without a GPU.")
def main(device: str) -> None:
    devices = detect_devices(device)
    gpu_count = 0 if device == "cpu" else len(devices)
    with tempfile.TemporaryDirectory() as directory:
        store = train_photo_model(Path(directory), device)
        default_metrics = measure_server("auto", gpu_count, store)
        cpu_metrics = measure_server("cpu", gpu_count, store)
        compare_photo_engines(store, devices[0])
    rows = [
        [name, f"{value:,.1f}", f"{cpu_metrics[name]:,.1f}"]
        for name, value in default_metrics.items()
    ]
    print_table(["", "default", "--device cpu"], rows)
    print("20 swaps under load:", dict(fault_injection.run_model_swaps(20).outcomes))
    train_example_model(device)
    compare_engines(devices[0])


if __name__ == "__main__":
    main()
