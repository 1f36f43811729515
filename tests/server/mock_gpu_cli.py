"""`convserve` with one mock GPU, backed by torch on the CPU."""

import threading

from service.cli.main import main
from service.inference.engines import torch_engine
from service.logs import log
from service.runtime import devices


class MockGpuEngine(torch_engine.TorchEngine):
    def __init__(self, artifacts, device):
        if artifacts.manifest.kind == "image":
            raise RuntimeError("no kernel image is available")
        super().__init__(artifacts, "cpu")

    def run_batch(self, items, outputs):
        on_loop = threading.current_thread() is threading.main_thread()
        log.info("GPU batch", length=len(items[0]), on_loop=on_loop)
        return super().run_batch(items, outputs)


devices._DRIVER_FILES = ["/"]
devices._DRIVER_PROBE = "print(1)"
torch_engine.TorchEngine = MockGpuEngine
main()
