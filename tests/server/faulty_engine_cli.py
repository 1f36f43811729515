"""`convserve`, with an engine that fails on threads whose name prefix is in $FAULT_FILE."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from service.cli.main import main
from service.inference.engines.onnx_engine import OnnxEngine

run_batch = OnnxEngine.run_batch


def run_or_fail(*arguments):
    with suppress(FileNotFoundError):
        prefix = Path(os.environ["FAULT_FILE"]).read_text()
        if prefix and threading.current_thread().name.startswith(prefix):
            raise RuntimeError("injected device fault")
    return run_batch(*arguments)


OnnxEngine.run_batch = run_or_fail
main()
