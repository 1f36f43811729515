"""Detects GPUs in a subprocess, as CUDA must not be initialised in a process that forks."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from service.errors import UnavailableError
from service.logs import log

# Any worker may accept a photo, so as many as possible hold a GPU. The rest use the CPU.
WORKERS_PER_GPU = 32  # at most
GPU_BYTES_PER_WORKER = 2 * 10**9  # twice a worker's use, as SIGHUP doubles the workers
PROBE_SECONDS = 60  # the timeout, as a broken driver can hang; it covers a cold import of torch
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # Linux and WSL
_DRIVER_PROBE = """
import ctypes
cuda, count, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_size_t()
if error := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
    raise SystemExit(f"the driver returned CUDA error {error}")
for index in range(count.value):
    cuda.cuDeviceTotalMem_v2(ctypes.byref(size), index)
    print(size.value)
"""
# Only a real convolution proves that the torch build, the driver and the GPU are compatible.
_TORCH_PROBE = """
import torch
ones = torch.ones(1, 1, 1, 1, device="cuda")
torch.nn.functional.conv2d(ones, ones).item()
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index).total_memory)
"""


def _run_probe(code: str) -> tuple[list[int], str]:
    """Return each GPU's memory in bytes as `code` prints it, or none and the reason."""
    if find_spec("torch") is None:
        return [], "torch is not installed"
    command = [sys.executable, "-c", code]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return [], f"the driver did not respond within {PROBE_SECONDS} s"
    if result.returncode:
        return [], result.stderr.strip().rpartition("\n")[2]
    return [int(line) for line in result.stdout.splitlines() if line.isdigit()], ""


def detect_gpus(requested: str, *, quick: bool = False) -> dict[str, int]:
    """Resolve `auto`, `cpu` or `cuda` to the GPUs' names, such as "cuda:0", and memory in bytes.

    With `quick`, `auto` only queries the driver, for a caller that can still fall back to the CPU.
    """
    sizes: list[int] = []
    reason = "no NVIDIA device is visible"
    if requested != "cpu" and any(Path(path).exists() for path in _DRIVER_FILES):
        sizes, reason = _run_probe(_DRIVER_PROBE if quick and requested == "auto" else _TORCH_PROBE)
        if requested == "auto" and not sizes:
            log.warning("GPU not used", reason=reason)
    if requested == "cuda" and not sizes:
        raise UnavailableError("no_gpu", f"--device cuda needs a usable GPU, but {reason}.")
    return {f"cuda:{index}": size for index, size in enumerate(sizes)}


def detect_devices(requested: str, *, quick: bool = False) -> list[str]:
    return list(detect_gpus(requested, quick=quick)) or ["cpu"]


def assign_worker_device(gpus: Mapping[str, int], assigned: Sequence[str]) -> str:
    """Choose the least used of `gpus` for a new worker, or the CPU if all are at capacity."""
    capacity = {name: min(WORKERS_PER_GPU, gpus[name] / GPU_BYTES_PER_WORKER) for name in gpus}
    available = [name for name in gpus if assigned.count(name) < capacity[name]]
    return min(available, key=assigned.count, default="cpu")
