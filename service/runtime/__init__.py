"""ONNX Runtime sessions, devices, the allocator and array types."""
