"""Server subprocesses bound to loopback, for the benchmarks and the tests."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
import requests

ROOT = Path(__file__).resolve().parents[1]
CONVSERVE = str(Path(sys.executable).with_name("convserve"))
# Runs the CLI of the checkout on PYTHONPATH, installed or not. `-P` keeps the working directory
# off sys.path, where it would shadow that checkout.
CHECKOUT_CLI = [sys.executable, "-P", "-c", "from service.cli.main import main; main()"]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until(condition: Callable[[], object], timeout: float = 60) -> None:
    """Poll `condition` until it is true. Raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout} s")
        time.sleep(0.005)


class Process:
    """A subprocess that listens on `port`. Exiting the context kills its process tree.

    `core` is a CPU list for `taskset`, such as 0 or "2,3".
    """

    def __init__(
        self,
        command: Sequence[str],
        port: int,
        env: Mapping[str, str] | None = None,
        core: int | str | None = None,
    ) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115 - closed in __exit__
        affinity_prefix = [] if core is None else ["taskset", "-c", str(core)]
        self.process = subprocess.Popen(
            [*affinity_prefix, *command],
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **(env or {})},
            cwd=ROOT,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()

    def kill(self) -> None:
        """Send SIGKILL to the whole process tree; named after `Popen.kill`."""
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def list_processes(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def measure_memory_mb(self) -> float:
        """Return the resident memory of the process tree, counting shared pages once."""
        rss_by_file: dict[str, int] = {}
        anonymous_bytes = 0
        for process in self.list_processes():
            for mapping in process.memory_maps():
                if mapping.path.startswith("/"):
                    rss_by_file[mapping.path] = max(rss_by_file.get(mapping.path, 0), mapping.rss)
                else:
                    anonymous_bytes += mapping.pss
        return (anonymous_bytes + sum(rss_by_file.values())) / 1e6

    def read_output(self) -> str:
        return Path(self._log.name).read_text()

    def read_events(self, name: str) -> list[dict[str, Any]]:
        """Return the JSON log records whose `event` is `name`."""
        complete_lines = self.read_output().split("\n")[:-1]
        records = (json.loads(line) for line in complete_lines if line.startswith("{"))
        return [record for record in records if record["event"] == name]

    def get_status(
        self, path: str, body: bytes | None = None, content_type: str = ""
    ) -> int | None:
        """Return the HTTP status of a GET (a POST, with `body`), or None on a connection error."""
        if exit_code := self.process.poll():
            raise RuntimeError(f"The server exited with {exit_code}:\n{self.read_output()[-3000:]}")
        method = "GET" if body is None else "POST"
        headers = {"Content-Type": content_type}
        try:
            response = requests.request(
                method, self.url + path, data=body, headers=headers, timeout=60
            )
        except requests.ConnectionError:
            return None
        return response.status_code


class Replica(Process):
    """`convserve serve`. Each of `settings` becomes a CONVSERVE_* environment variable."""

    def __init__(
        self,
        port: int | None = None,
        core: int | str | None = None,
        workers: int = 1,
        checkout: Path = ROOT,
        **settings: object,
    ) -> None:
        self._worker_count = workers
        port = port or find_free_port()
        settings.update(port=port, workers=workers)
        env = {f"CONVSERVE_{name.upper()}": str(value) for name, value in settings.items()}
        super().__init__([*CHECKOUT_CLI, "serve"], port, {**env, "PYTHONPATH": str(checkout)}, core)

    def __enter__(self) -> Self:
        try:
            wait_until(lambda: self.get_status("/readyz") == 200)
            if self._worker_count > 1:
                wait_until(lambda: len(self.read_events("ready")) >= self._worker_count)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGINT)  # lets the master delete its temporary directory
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        super().__exit__()

    def list_workers(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children()


class Balancer(Process):
    """HAProxy with deploy/haproxy.cfg, in front of two replicas."""

    def __init__(self, first: Process, second: Process) -> None:
        port = find_free_port()
        ports = {"BIND": port, "REPLICA_1": first.port, "REPLICA_2": second.port}
        env = {name: f"127.0.0.1:{number}" for name, number in ports.items()}
        super().__init__(["haproxy", "-f", str(ROOT / "deploy/haproxy.cfg")], port, env)

    def __enter__(self) -> Self:
        wait_until(lambda: self.get_status("/readyz") == 200)
        return self
