"""ONNX Runtime sessions: single-threaded, on the CPU, with telemetry off."""

import os
from collections.abc import Mapping

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, on import

import onnxruntime

type Session = onnxruntime.InferenceSession


def open_session(graph: bytes, external_data: Mapping[str, bytes] | None = None) -> Session:
    """Load `graph`. `external_data` holds the contents of its external tensor files, by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # parallelism comes from the worker processes
    options.log_severity_level = 4  # failures arrive as exceptions
    # Both retain memory for every distinct input shape.
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = False
    for name, data in (external_data or {}).items():
        options.add_external_initializers_from_files_in_memory([name], [data], [len(data)])
    session = onnxruntime.InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    session._model_bytes = None  # in format 1 a copy of the weights, kept only for the fallback
    return session
