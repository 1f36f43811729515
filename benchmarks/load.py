"""Load generation: single requests, closed-loop client threads, and wrk."""

import asyncio
import json
import random
import subprocess
import tempfile
import threading
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from itertools import accumulate, cycle
from pathlib import Path
from typing import NamedTuple, Self

from benchmarks.samples import make_batch_body
from benchmarks.servers import Process

JSON_CONTENT_TYPE = "application/json"
BINARY_CONTENT_TYPE = "application/octet-stream"
MAX_TRAFFIC_SECONDS = 600


class Response(NamedTuple):
    status: int
    body: bytes


class Call(NamedTuple):
    """A POST request."""

    path: str
    body: bytes
    content_type: str = JSON_CONTENT_TYPE

    def send_request(self, connection: HTTPConnection) -> Response:
        connection.request("POST", self.path, self.body, {"Content-Type": self.content_type})
        response = connection.getresponse()
        return Response(response.status, response.read())

    def serialise_request(self) -> bytes:
        """Serialise the request as HTTP/1.1."""
        head = f"POST {self.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {self.content_type}"
        return f"{head}\r\nContent-Length: {len(self.body)}\r\n\r\n".encode() + self.body


def make_image_call(file: bytes, query: str = "") -> Call:
    return Call(f"/classify/image{query}", file, BINARY_CONTENT_TYPE)


def make_number_call(file: bytes) -> Call:
    body = {"model": "numbers", "image": b64encode(file).decode()}
    return Call("/classify/image", json.dumps(body).encode())


def make_text_call(text: str, query: str = "") -> Call:
    return Call(f"/classify/text{query}", json.dumps({"text": text}).encode())


def make_batch_call(items: Sequence[bytes] | Sequence[str], query: str = "") -> Call:
    modality = "text" if isinstance(items[0], str) else "image"
    return Call(f"/classify/{modality}{query}", make_batch_body(items))


def open_connection(server: Process) -> HTTPConnection:
    return HTTPConnection("127.0.0.1", server.port, timeout=60)


class WrkResult(NamedTuple):
    request_count: int
    seconds: float
    median_us: int
    p99_us: int
    error_count: int

    @property
    def requests_per_second(self) -> float:
        return self.request_count / self.seconds


def run_wrk(
    server: Process,
    calls: Sequence[Call],
    connections: int,
    seconds: int,
    cores: Sequence[int] = (1,),
) -> WrkResult:
    """Send `calls` round-robin for `seconds`, with one wrk thread on each of `cores`."""
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(
            b"%d\n%b" % (len(request), request) for request in map(Call.serialise_request, calls)
        )
        file.flush()
        command = ["taskset", "-c", ",".join(map(str, cores)), "wrk"]
        command += [f"-t{min(len(cores), connections)}", f"-c{connections}", f"-d{seconds}"]
        command += ["--timeout", "30", "-s", str(Path(__file__).with_name("round_robin.lua"))]
        process = subprocess.run([*command, server.url, file.name], capture_output=True, check=True)
    return WrkResult(**json.loads(process.stdout.splitlines()[-1]))


class Outcome(NamedTuple):
    status: int | None  # None after a timeout
    seconds: float


def run_open_loop(
    server: Process, call: Call, rate: float, count: int, timeout: float
) -> list[Outcome]:
    """Send `count` requests as a Poisson process of `rate` per second, each on a new connection.

    A client that has no response after `timeout` seconds closes its connection.
    """
    request = call.serialise_request()
    rng = random.Random(0)

    async def send_request(delay: float) -> Outcome:
        await asyncio.sleep(delay)
        start_time = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(request)
        status = None
        with suppress(TimeoutError), closing(writer):
            status = int((await asyncio.wait_for(reader.readline(), timeout)).split()[1])
        return Outcome(status, time.perf_counter() - start_time)

    async def send_requests() -> list[Outcome]:
        delays = accumulate(rng.expovariate(rate) for _ in range(count))
        return await asyncio.gather(*map(send_request, delays))

    return asyncio.run(send_requests())


class Traffic:
    """Client threads that send `calls` round-robin, without retries, while the context is open.

    On exit, `outcomes` counts the HTTP statuses and the names of the exceptions.
    """

    def __init__(self, server: Process, calls: Sequence[Call], clients: int = 8) -> None:
        self._calls = calls
        self._stop_event = threading.Event()
        self._counters: list[Counter[object]] = [Counter() for _ in range(clients)]
        self._threads = [
            threading.Thread(target=self._run_client, args=(open_connection(server), counter))
            for counter in self._counters
        ]

    def _run_client(self, connection: HTTPConnection, counter: Counter[object]) -> None:
        deadline = time.monotonic() + MAX_TRAFFIC_SECONDS
        for call in cycle(self._calls):
            if self._stop_event.is_set() or time.monotonic() > deadline:
                connection.close()
                return
            try:
                counter[call.send_request(connection).status] += 1
            except (OSError, HTTPException) as error:
                counter[type(error).__name__] += 1
                connection.close()

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        for thread in self._threads:
            thread.join()
        self.outcomes = sum(self._counters, Counter[object]())
