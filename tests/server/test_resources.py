"""The default worker count, and metrics on a full file system."""

import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.servers import CONVSERVE, Process, find_free_port, wait_until
from service.server import master

GIB = 2**30
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": GIB, "cpu.max": "max 100000"}, 1),
        ("0::/", {"memory.max": GIB // 4}, 1),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/a.slice/b.service", {"a.slice/b.service/cpu.max": "250000 100000"}, 3),
        ("0::/a.slice/b.service", {"a.slice/memory.high": 4 * GIB}, 4),
        ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": 2 * GIB}, 2),
        ("1:cpu:/a", {"cpu/a/cpu.cfs_quota_us": 200, "cpu/a/cpu.cfs_period_us": 100}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_default_worker_count_respects_cgroups(monkeypatch, tmp_path, membership, files, expected):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(master, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(master, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(master, "cpu_count", lambda: 64)
    monkeypatch.setattr(master.os, "sysconf", lambda _: 2**20)  # 1 TiB of physical memory
    assert master.get_default_worker_count() == expected


def test_full_shared_memory_does_not_stop_responses():
    mount = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, *mount.split()]).returncode:
        pytest.skip("cannot create a mount namespace")
    port = find_free_port()
    script = f"{mount} && exec {CONVSERVE} serve --workers 1 --port {port}"
    with Process([*UNSHARE, "sh", "-c", script], port) as server:
        wait_until(lambda: server.read_events("ready"))
        filler_path = Path(f"/proc/{server.process.pid}/root/dev/shm/filler")  # in its namespace
        with pytest.raises(OSError, match="No space"):
            filler_path.write_bytes(bytes(2**21))
        assert server.get_status("/classify/text", b"text=good") == 200
        assert server.get_status("/metrics") == 200
        assert len(server.read_events("ready")) == 1
