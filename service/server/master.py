"""The gunicorn master. Models, NumPy and CUDA are loaded only in workers, after the fork."""

import ctypes
import mmap
import os
import resource
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from math import ceil
from pathlib import Path
from typing import Any

from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter
from gunicorn.glogging import Logger
from loky import cpu_count  # respects the CPU affinity, but only the root cgroup's quota

from service import logs
from service.errors import UnavailableError
from service.runtime.devices import assign_worker_device, detect_gpus
from service.server.worker import SHUTDOWN_TIMEOUT_SECONDS, LoopWorker, Scoreboard, has_free_space
from service.settings import Settings

LISTEN_BACKLOG = 4096
BYTES_PER_WORKER = 2**30  # the models, full buffers, and an image at the pixel limit
CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP_FILE = Path("/proc/self/cgroup")
SHARED_MEMORY = Path("/dev/shm")  # writable even in a container with a read-only root


class _PropagatingLogger(Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        self.error_log.propagate = True  # to the handler of `logs.capture_library_logs`


class Server(BaseApplication):  # type: ignore[misc]
    """Gunicorn's configuration, and its hooks around a worker's lifetime."""

    def __init__(self, settings: Settings, scoreboard: Scoreboard) -> None:
        self._settings = settings
        self._listener = _open_listener(settings)
        self._gpus = detect_gpus(settings.device, quick=True)
        self.scoreboard = scoreboard
        super().__init__()

    def load_config(self) -> None:
        worker_count = self._settings.workers or get_default_worker_count()
        host, port = self._listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        device = ",".join(self._gpus) or "cpu"
        logs.log.info("listening", url=url, workers=worker_count, device=device)
        options = {
            "bind": f"fd://{self._listener.detach()}",
            "workers": worker_count,
            "worker_class": LoopWorker,
            "logger_class": _PropagatingLogger,
            "timeout": self._settings.stuck_seconds,
            "graceful_timeout": ceil(self._settings.drain_seconds) + SHUTDOWN_TIMEOUT_SECONDS + 2,
            "worker_tmp_dir": os.environ["PROMETHEUS_MULTIPROC_DIR"],
            "control_socket_disable": True,  # unused, and it needs a writable home directory
            "pre_fork": self._configure_worker,
            "child_exit": self._release_slot,
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def _configure_worker(self, arbiter: "RollingArbiter", worker: LoopWorker) -> None:
        """A replacement reuses a free slot (and so its metric files) and a free device."""
        others = arbiter.WORKERS.values()
        used_slots = {other.slot for other in others}
        used_devices = [other.device for other in others if not (other.outdated or other.retiring)]
        worker.settings = self._settings
        worker.scoreboard = self.scoreboard
        worker.slot = next(slot for slot in count() if slot not in used_slots)
        self.scoreboard.heartbeats[worker.slot] = 0
        worker.device = assign_worker_device(self._gpus, used_devices)

    def _release_slot(self, _arbiter: Arbiter, worker: LoopWorker) -> None:
        from prometheus_client.multiprocess import mark_process_dead

        self.scoreboard.heartbeats[worker.slot] = 0
        mark_process_dead(worker.slot)  # type: ignore[no-untyped-call]


class RollingArbiter(Arbiter):  # type: ignore[misc]
    """On SIGHUP, retires each worker only after its replacement has begun to serve."""

    app: Server
    WORKERS: dict[int, LoopWorker]

    def handle_hup(self) -> None:
        logs.log.info("replacing the workers")
        for worker in self.WORKERS.values():
            worker.outdated = True

    def handle_usr2(self) -> None:
        logs.log.warning("SIGUSR2 is ignored; SIGHUP replaces the workers")

    def stop(self, graceful: bool = True) -> None:
        self.app.scoreboard.is_stopping = True
        super().stop(graceful)

    def manage_workers(self) -> None:
        active = [worker for worker in self.WORKERS.values() if not worker.retiring]
        for _ in range(self.num_workers - sum(not worker.outdated for worker in active)):
            self.spawn_worker()
        serving = [worker for worker in active if self.app.scoreboard.heartbeats[worker.slot]]
        for worker in serving[: max(0, len(serving) - self.num_workers)]:  # oldest first
            worker.retiring = True
            self.kill_worker(worker.pid, signal.SIGHUP)


def _read_limits(*names: str) -> Iterator[list[int]]:
    """Yield the integers in the files `names`, for each enclosing cgroup that sets them."""
    for line in MEMBERSHIP_FILE.read_text().splitlines() if MEMBERSHIP_FILE.exists() else ():
        _, controllers, path = line.split(":", 2)  # `controllers` is empty in version 2
        for cgroup in Path(f".{path}"), *Path(f".{path}").parents:
            with suppress(OSError, ValueError):  # no such file, or "max"
                files = (CGROUP_ROOT / controllers / cgroup / name for name in names)
                yield [int(word) for file in files for word in file.read_text().split()]


def get_default_worker_count() -> int:
    quotas = [*_read_limits("cpu.max"), *_read_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    sizes = [size for name in names for (size,) in _read_limits(name)]
    sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    counts = [ceil(quota / period) for quota, period in quotas if quota > 0]
    return max(1, min(int(cpu_count()), round(min(sizes) / BYTES_PER_WORKER), *counts))


def _open_listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    address = settings.host, settings.port
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        detail = f"Cannot listen on {settings.host} port {settings.port}: {error}"
        raise UnavailableError("cannot_listen", detail) from error
    listener.listen(LISTEN_BACKLOG)  # gunicorn does not set it on an inherited socket
    return listener


def run_server(settings: Settings) -> None:
    """Serve until a signal arrives. Raise UnavailableError if the models fail to load."""
    # Fill closed standard descriptors. Otherwise a socket could become fd 1 and receive the log.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    logs.configure_logging(settings.log_level, settings.log_format)
    logs.capture_library_logs()
    if settings.bearer_tokens:
        logs.log.info("API keys are required", keys=len(settings.bearer_tokens))
    with suppress(ValueError):
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    is_usable = os.access(SHARED_MEMORY, os.W_OK) and has_free_space(SHARED_MEMORY)
    directory = tempfile.mkdtemp(prefix="convserve-", dir=SHARED_MEMORY if is_usable else None)
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
    scoreboard = Scoreboard.from_buffer(mmap.mmap(-1, ctypes.sizeof(Scoreboard)))
    master_pid = os.getpid()  # an exiting worker also unwinds through this function
    try:
        RollingArbiter(Server(settings, scoreboard)).run()
    finally:
        if os.getpid() == master_pid:
            shutil.rmtree(directory, ignore_errors=True)
            if scoreboard.load_error:
                raise UnavailableError("load_failed", os.fsdecode(scoreboard.load_error))
