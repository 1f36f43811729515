"""Time training on phone photos, and compare serving with mosec and FastAPI on eager torch.

Servers run on core 0. The first run downloads the default backbone.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks import photo_samples, samples
from benchmarks.compare import start_peer
from benchmarks.load import Call, make_image_call
from benchmarks.servers import CHECKOUT_CLI, Process, Replica, wait_until
from service.terminal import print_table

FASTAPI_COMMAND = (
    "uvicorn benchmarks.peers.photo_servers:create_app --factory --host 127.0.0.1 --port {} "
    "--no-access-log"
)
MOSEC_COMMAND = "benchmarks.peers.photo_servers --address 127.0.0.1 --port {} --timeout 30000"
CONNECTIONS = 8
START_TIMEOUT = 180  # seconds
PHOTOS_PER_CLASS = 50


def train_model(root: Path) -> str:
    """Train on 12-megapixel JPEGs, and return the duration. A class repeats one file."""
    rng = np.random.default_rng(0)
    for label, colour in photo_samples.COLOURS.items():
        pixels = np.asarray(photo_samples.make_photo(rng, colour, (4000, 3000)))
        noisy = pixels + rng.integers(-5, 6, (3000, 4000, 1), np.int16)  # for a realistic file size
        image = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
        phone_photo = samples.encode_image(image, "JPEG", quality=90)
        (root / "data" / label).mkdir(parents=True)
        for index in range(PHOTOS_PER_CLASS):
            (root / "data" / label / f"{index}.jpg").write_bytes(phone_photo)
    start_time = time.perf_counter()
    command = [*CHECKOUT_CLI, "train", "image", str(root / "data"), "--activate"]
    subprocess.run([*command, "--name", "photos", "--store", str(root / "store")], check=True)
    cpu_seconds = os.times().children_user + os.times().children_system
    return f"{time.perf_counter() - start_time:.0f} s, and {cpu_seconds:.0f} s of CPU"


def _get_cpu_seconds(server: Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.list_processes())


def measure_server(server: Process, call: Call, request_count: int) -> tuple[float, float]:
    """Return the requests per second, and the CPU milliseconds per request."""

    def send_request(_: int) -> int | None:
        return server.get_status(*call)

    wait_until(lambda: send_request(0) == 200, START_TIMEOUT)  # also a warm-up
    start_cpu_seconds = _get_cpu_seconds(server)
    start_time = time.perf_counter()
    with ThreadPoolExecutor(CONNECTIONS) as executor:
        if (statuses := set(executor.map(send_request, range(request_count)))) != {200}:
            raise click.ClickException(f"Expected only status 200; got {statuses}.")
    seconds = time.perf_counter() - start_time
    cpu_seconds = _get_cpu_seconds(server) - start_cpu_seconds
    return request_count / seconds, 1000 * cpu_seconds / request_count


@click.command(help=__doc__)
@click.option("--requests", "request_count", default=96, help="For each server and photo size.")
def main(request_count: int) -> None:
    files = {
        "640 x 480": samples.encode_image(samples.make_photo(640, 480), "JPEG", quality=90),
        "12 megapixels": samples.encode_image(samples.make_photo(), "JPEG", quality=90),
    }
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        print(f"Training on 150 photos: {train_model(root)}")
        factories: dict[str, Callable[[], Process]] = {
            "convserve": partial(Replica, core=0, store=root / "store", queue_seconds=30),
            "FastAPI": partial(start_peer, FASTAPI_COMMAND),
            "mosec 1": partial(start_peer, MOSEC_COMMAND, PEER_BATCH_SIZE="1"),
            "mosec 4": partial(start_peer, MOSEC_COMMAND, PEER_BATCH_SIZE="4"),
        }
        calls = [make_image_call(file, "?model=photos") for file in files.values()]
        results = []  # by server, photo size and metric
        for start_server in factories.values():
            with start_server() as server:
                results.append([measure_server(server, call, request_count) for call in calls])
    rows = []
    for name, (rates, cpu_ms) in zip(files, np.transpose(results, (1, 2, 0)), strict=True):
        for metric, values, ratio in (
            ("requests/s", rates, rates[0] / rates[1:].max()),
            ("CPU ms", cpu_ms, cpu_ms[1:].min() / cpu_ms[0]),
        ):
            rows.append([f"{name}, {metric}", *(f"{x:.1f}" for x in values), f"{ratio:.2f}"])
    print_table(["", *factories, "speed-up over the best peer"], rows)


if __name__ == "__main__":
    main()
