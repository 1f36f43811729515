"""Inject faults under load, and count the outcomes at the client. The tests run short versions."""

import json
import shutil
import signal
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import psutil

from benchmarks import samples
from benchmarks.load import (
    Call,
    Traffic,
    make_batch_call,
    make_image_call,
    make_text_call,
    open_connection,
    run_open_loop,
    run_wrk,
)
from benchmarks.resource_exhaustion import make_hex_ids
from benchmarks.servers import Balancer, Process, Replica, wait_until
from service.store.catalog import Store

IMAGE_CALL = make_image_call(samples.EXAMPLE_IMAGE_PATH.read_bytes())
SHORT_TEXT_CALL = make_text_call("good")
MIXED_CALLS = [IMAGE_CALL, SHORT_TEXT_CALL, make_text_call("a dull film " * 1000)]


class SwapResult(NamedTuple):
    outcomes: Counter[object]
    memory_mb: list[float]  # after each swap


def _wait_for_traffic(replica: Replica) -> None:
    wait_until(lambda: "/classify" in replica.read_output())


def _wait_for_worker_exit(replica: Replica, worker: psutil.Process) -> None:
    wait_until(lambda: worker not in replica.list_workers())


def run_rolling_restart(drain_seconds: float = 5) -> Counter[object]:
    """Send SIGTERM to each of two replicas in turn, and start a replacement on its port."""
    with ExitStack() as stack:
        replicas = [stack.enter_context(Replica(drain_seconds=drain_seconds)) for _ in range(2)]
        with Traffic(stack.enter_context(Balancer(*replicas)), MIXED_CALLS) as traffic:
            for replica in replicas:
                replica.process.terminate()
                if exit_code := replica.process.wait(15):
                    raise RuntimeError(f"A replica exited with {exit_code} on SIGTERM; expected 0.")
                _wait_for_traffic(stack.enter_context(Replica(replica.port)))
        return traffic.outcomes


def run_worker_kills(workers: int = 10) -> Counter[object]:
    """Send SIGKILL to `workers` successive workers of one replica, then to the other replica."""
    with Replica() as first, Replica() as second, Balancer(first, second) as balancer:
        with Traffic(balancer, MIXED_CALLS) as traffic:
            for _ in range(workers):
                time.sleep(0.7)
                (worker,) = first.list_workers()
                worker.kill()
                _wait_for_worker_exit(first, worker)
                wait_until(lambda: first.get_status("/readyz") == 200)
            time.sleep(1.2)  # until HAProxy's health check marks `first` as up
            second.kill()
            time.sleep(1.5)
        return traffic.outcomes


def run_model_swaps(count: int = 50, reload_seconds: float = 1) -> SwapResult:
    """Publish `count` copies of the shipped `sentiment` as new versions, under load."""
    memory_mb = []
    shipped_directory = Store().locate_version("sentiment")
    first_version = int(shipped_directory.name) + 1
    with (
        tempfile.TemporaryDirectory() as store,
        Replica(store=store, reload_seconds=reload_seconds, log_level="warning") as server,
        Traffic(server, MIXED_CALLS, clients=4) as traffic,
    ):
        connection = open_connection(server)

        def wait_for_version(version: int) -> None:
            wait_until(
                lambda: (
                    json.loads(SHORT_TEXT_CALL.send_request(connection).body)["version"] == version
                )
            )

        for version in range(first_version, first_version + count):
            staging_directory = shutil.copytree(shipped_directory, Path(store, "sentiment/.draft"))
            staging_directory.rename(staging_directory.with_name(str(version)))
            wait_for_version(version)
            time.sleep(reload_seconds / 4)
            memory_mb.append(server.measure_memory_mb())
            shutil.rmtree(staging_directory.with_name(str(version - 1)), ignore_errors=True)
    return SwapResult(traffic.outcomes, memory_mb)


def run_worker_reloads(count: int = 10) -> Counter[object]:
    """Replace the worker `count` times with SIGHUP, under load."""
    with Replica(drain_seconds=1) as server, Traffic(server, MIXED_CALLS) as traffic:
        for _ in range(count):
            (worker,) = server.list_workers()
            server.process.send_signal(signal.SIGHUP)
            _wait_for_worker_exit(server, worker)
    return traffic.outcomes


def measure_max_latency_ms(
    server: Process, calls: Sequence[Call] = (IMAGE_CALL, SHORT_TEXT_CALL), seconds: float = 5
) -> float:
    """Send readiness probes and `calls` for `seconds`, each on a new connection."""
    latencies = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for path, body in ("/readyz", None), *((call.path, call.body) for call in calls):
            start_time = time.perf_counter()
            if (status := server.get_status(path, body)) != 200:
                raise RuntimeError(f"{path} returned {status}; expected 200.")
            latencies.append(time.perf_counter() - start_time)
    return max(latencies) * 1000


def measure_head_of_line_blocking() -> None:
    """Print the worst latency of small requests beside stalled uploads and expensive requests."""
    photo = samples.make_photo()
    with Replica(core=0) as server:
        with ExitStack() as stack:
            for _ in range(500):
                upload = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                upload.sendall(make_image_call(bytes(50_000)).serialise_request()[:30_000])
            print(f"500 stalled uploads: max latency {measure_max_latency_ms(server):.0f} ms")
        for image_format in "JPEG", "PNG":
            call = make_image_call(samples.encode_image(photo, image_format))
            with Traffic(server, [call], clients=4) as traffic:
                latency_ms = measure_max_latency_ms(server)
            outcomes = dict(traffic.outcomes)
            print(f"12-megapixel {image_format}s {outcomes}: max latency {latency_ms:.0f} ms")
        # 630 ids are offloaded to a thread; 380 are the most that run on the event loop.
        for id_count in 630, 380:
            with Traffic(server, [make_text_call(make_hex_ids(id_count))], clients=100) as traffic:
                latency_ms = measure_max_latency_ms(server, calls=[])
            outcomes = dict(traffic.outcomes)
            print(f"100 clients with {id_count} hex ids {outcomes}: probe {latency_ms:.0f} ms")


def measure_idle_growth_mb(server: Replica, client_count: int = 20) -> float:
    """Return the memory that idle connections add, after each has read a large response."""
    call = make_text_call("a " * 4000, "?feature_maps")
    with closing(open_connection(server)) as connection:
        call.send_request(connection)  # warm-up
    initial_mb = server.measure_memory_mb()
    with ExitStack() as stack:
        for _ in range(client_count):
            response = call.send_request(stack.enter_context(closing(open_connection(server))))
            if response.status != 200:
                raise RuntimeError(f"`feature_maps` returned {response.status}; expected 200.")
        time.sleep(1.2)  # the worker returns free heap pages at each poll of the store
        return server.measure_memory_mb() - initial_mb


def measure_goodput(server: Process, call: Call, seconds: float = 12) -> float:
    """Return the fraction of capacity answered at twice that load, with a 2 s client timeout."""
    with Traffic(server, [call], clients=4) as traffic:
        time.sleep(3)
    capacity = (traffic.outcomes[200] - 4) / 3  # four requests finish after the interval
    outcomes = run_open_loop(server, call, 2 * capacity, int(2 * capacity * seconds), timeout=2)
    return sum(outcome.status == 200 for outcome in outcomes) / (capacity * seconds)


def measure_overload() -> None:
    photo_call = make_image_call(samples.encode_image(samples.make_photo(), "JPEG"))
    light_call = make_text_call(make_hex_ids(380))
    long_call = make_batch_call([IMAGE_CALL.body] * 400, "?explain")
    with Replica(core=0, log_level="warning") as server:
        print(f"20 idle connections: {measure_idle_growth_mb(server):+.0f} MB")
        for name, call in ("photos", photo_call), ("texts on the loop", light_call):
            print(f"Twice the capacity, {name}: {measure_goodput(server, call):.0%} of capacity")
        with Traffic(server, [long_call], clients=1) as traffic:
            latency_ms = measure_max_latency_ms(server, [photo_call])
        print(f"Beside explained batches {dict(traffic.outcomes)}: a photo {latency_ms:.0f} ms")
        outcomes = run_open_loop(server, light_call, rate=2000, count=3000, timeout=30)
        for status in 200, 503:
            latencies = [outcome.seconds for outcome in outcomes if outcome.status == status]
            print(
                f"Burst: {len(latencies)} times {status}, median {median(latencies or [0]):.2f} s"
            )


def measure_connection_burst() -> None:
    """Open 100 connections at once, while wrk saturates the server through 64 others."""
    call = make_text_call("a dull film " * 130)
    with Replica(core=0) as server, ThreadPoolExecutor() as pool, ExitStack() as stack:
        wrk_future = pool.submit(run_wrk, server, [call], connections=64, seconds=4)
        time.sleep(2)
        address = ("127.0.0.1", server.port)
        start_time = time.perf_counter()
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(100)]
        for connection in connections:
            connection.sendall(call.serialise_request())
        if not all(connection.recv(4096).startswith(b"HTTP/1.1 200") for connection in connections):
            raise RuntimeError("A request on a new connection did not return 200.")
        burst_ms = (time.perf_counter() - start_time) * 1000
        median_ms = wrk_future.result().median_us / 1000
    print(f"Last of 100 new connections: {burst_ms:.0f} ms; established ones: {median_ms:.0f} ms")


def measure_scaling() -> None:
    """wrk runs on the second core too, so two workers cannot double the throughput of one."""
    for worker_count in 1, 2:
        with Replica(workers=worker_count) as server, ThreadPoolExecutor() as pool:
            wrk_future = pool.submit(run_wrk, server, [IMAGE_CALL], connections=64, seconds=4)
            time.sleep(2)
            # One of each worker's sockets is the listener.
            counts = [len(worker.net_connections()) - 1 for worker in server.list_workers()]
            throughput = wrk_future.result().requests_per_second
            print(f"{worker_count} workers: {throughput:,.0f} requests/s; connections {counts}")


def run_soak_test(data_directory: Path, target_request_count: int = 1_000_000) -> None:
    """Send mixed requests for at most ten minutes, and print the errors and the memory growth."""
    files = samples.load_image_files(data_directory / "mnist", 500)
    texts = samples.load_sentences(data_directory)
    photos = samples.load_image_files(data_directory / "digits/photo-crops", 20)
    calls = [*map(make_image_call, files + photos), *map(make_text_call, texts)]
    calls += [make_text_call(" ".join(texts[:n]), "?feature_shapes") for n in range(1, 99, 5)]
    calls += [make_image_call(file, "?explain") for file in files[:9]]
    for batch_size in range(1, 99, 9):
        calls += [make_batch_call(texts[:batch_size]), make_batch_call(files[:batch_size])]
    calls.sort(key=hash)  # shuffles
    request_count = 0
    error_count = 0
    with Replica() as first, Replica() as second, Balancer(first, second) as balancer:
        run_wrk(balancer, calls, connections=64, seconds=10)  # warm-up
        initial_mb = first.measure_memory_mb() + second.measure_memory_mb()
        for _ in range(60):
            result = run_wrk(balancer, calls, connections=64, seconds=10)
            request_count += result.request_count
            error_count += result.error_count
            if request_count >= target_request_count:
                break
        final_mb = first.measure_memory_mb() + second.measure_memory_mb()
    print(
        f"{request_count:,} mixed requests: {error_count} failed; "
        f"memory {initial_mb:.0f} to {final_mb:.0f} MB"
    )


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
def main(data_directory: Path) -> None:
    print("Rolling restart:", dict(run_rolling_restart()))
    print("Ten workers and a replica killed:", dict(run_worker_kills()))
    swaps = run_model_swaps()
    memory_samples = (f"{megabytes:.0f}" for megabytes in swaps.memory_mb[4::5])
    print("50 swaps:", dict(swaps.outcomes), "MB after every fifth:", *memory_samples)
    print("Ten SIGHUPs:", dict(run_worker_reloads()))
    measure_head_of_line_blocking()
    measure_overload()
    measure_connection_burst()
    measure_scaling()
    run_soak_test(data_directory)


if __name__ == "__main__":
    main()
