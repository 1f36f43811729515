"""The Open Inference Protocol, version 2, over REST, with its binary tensor extension."""

from functools import partial
from importlib.metadata import version as package_version
from math import prod
from time import perf_counter
from typing import Any, Literal, NotRequired, TypedDict
from wsgiref.types import WSGIEnvironment

import numpy as np
from flask import request
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from service.api import environ as keys
from service.api.lazy_flask import Json, LazyResponse, dump_json, make_json_response
from service.api.parsing.bodies import run_parser, validate_json
from service.api.parsing.encodings import decode_items
from service.api.state import Service
from service.api.views import status
from service.errors import InvalidError, ServiceError, UnreadableError, make_batch_too_large_error
from service.inference.job import Item
from service.inference.model import Model
from service.schemas import CropOption, Options, Prediction
from service.tasks.number import MAX_HYPOTHESES

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
OutputName = Literal["label", "probabilities", "uncertain"]
DATATYPES: dict[OutputName, str] = {"label": "BYTES", "probabilities": "FP32", "uncertain": "BOOL"}
_EXAMPLE_INPUT: Any = {"name": "input", "shape": [1], "datatype": "BYTES", "data": ["Good"]}
_PADDING = [("", 0.0)] * MAX_HYPOTHESES


class Parameters(BaseModel):
    """The protocol allows arbitrary parameters. Unknown ones are ignored."""

    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: NonNegativeInt = Field(0, description="Triton's top-k, for `probabilities`.")
    crop: CropOption | None = Field(None, description="Only in the request's own parameters.")
    format: str | None = Field(None, description="Only in the request's own parameters.")


class InputTensor(BaseModel):
    name: str = Field(description="Any name, as there is one input.", examples=["input"])
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=2)
    datatype: Literal["BYTES"]
    data: list[str] | list[list[str]] | None = Field(None, description="Texts, or base64 files.")
    parameters: Parameters | None = None


class RequestedOutput(BaseModel):
    name: OutputName
    parameters: Parameters | None = None


class InferRequest(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": [_EXAMPLE_INPUT]}]})

    id: str | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] | None = Field(None, max_length=len(DATATYPES))
    parameters: Parameters | None = None


class Tensor(TypedDict):
    name: str
    datatype: str
    shape: list[int]
    data: NotRequired[list[Any]]
    parameters: NotRequired[dict[str, int]]


class InferAnswer(TypedDict):
    model_name: str
    model_version: str
    id: str
    outputs: list[Tensor]


_DEFAULT_PARAMETERS = Parameters()
_DEFAULT_OUTPUTS = [RequestedOutput(name=name) for name in DATATYPES]


def get_server_metadata(_service: Service) -> Json:
    extensions = ["binary_tensor_data", "classification"]
    return {"name": "convserve", "version": package_version("convserve"), "extensions": extensions}


def _describe_output(name: OutputName, item_count: int, model: Model) -> Tensor:
    width = MAX_HYPOTHESES if model.task.has_free_labels else len(model.labels)
    shape = [item_count, width] if name == "probabilities" else [item_count]
    return {"name": name, "datatype": DATATYPES[name], "shape": shape}


def get_model_metadata(service: Service, name: str, version: int | None = None) -> Json:
    model = service.get_model(name, version)
    return {
        "name": model.name,
        "versions": list(map(str, status.summarize_model(service, model)["versions"])),
        "platform": "onnxruntime_onnx" if model.device == "cpu" else "pytorch",
        "inputs": [Tensor(name="input", datatype="BYTES", shape=[-1])],
        "outputs": [_describe_output(output, -1, model) for output in DATATYPES],
    }


def get_model_config(service: Service, name: str, version: int | None = None) -> Json:
    def convert_tensor(tensor: Tensor) -> Json:
        data_type = f"TYPE_{tensor['datatype'].replace('BYTES', 'STRING')}"
        return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"]}

    metadata = get_model_metadata(service, name, version)
    return {
        "name": name,
        "platform": metadata["platform"],
        "backend": "convserve",
        "max_batch_size": 0,  # the first axis of a tensor is the batch
        "input": list(map(convert_tensor, metadata["inputs"])),
        "output": list(map(convert_tensor, metadata["outputs"])),
    }


def check_model_readiness(service: Service, name: str, version: int | None = None) -> Json:
    service.get_model(name, version)
    return {"name": name, "ready": status.check_readiness(service)["ready"]}


def run_inference(service: Service, name: str, version: int | None = None) -> LazyResponse:
    start_time = perf_counter()
    model = service.get_model(name, version)
    parsed, items = run_parser(service, _parse_request, model)
    parameters = parsed.parameters or _DEFAULT_PARAMETERS
    options = Options(crop=parameters.crop, format=parameters.format)
    job = service.create_job(model, items, options, start_time)
    for index, result in enumerate(service.scheduler.run_job(job)):
        if isinstance(result, ServiceError):  # a tensor cannot represent a per-item error
            raise type(result)(result.code, f"Item {index}: {result}")
    build = partial(_build_response, parsed, model, job.results)
    return service.scheduler.offload_work(build) if job.is_offloaded else build()


def _parse_request(
    model: Model, body: bytes, environ: WSGIEnvironment, max_batch: int
) -> tuple[InferRequest, list[Item]]:
    header = environ.get("HTTP_INFERENCE_HEADER_CONTENT_LENGTH", str(len(body)))
    if not (header.isdecimal() and len(header) < 12 and (json_length := int(header)) <= len(body)):
        raise UnreadableError("bad_tensor", f"{JSON_LENGTH_HEADER} must be from 0 to {len(body)}.")
    parsed = validate_json(InferRequest, body[:json_length], max_batch)
    tensor = parsed.inputs[0]
    binary_data = memoryview(body)[json_length:]
    if (item_count := prod(tensor.shape)) > max_batch:
        raise make_batch_too_large_error(max_batch)
    declared_size = (tensor.parameters or _DEFAULT_PARAMETERS).binary_data_size
    if (declared_size or 0) != len(binary_data):
        detail = f"`binary_data_size` is {declared_size}; {len(binary_data)} bytes follow the JSON."
        raise UnreadableError("bad_tensor", detail)
    items: list[Any] = []
    if declared_size is not None:
        items = _unpack_bytes_tensor(binary_data, item_count)
    else:
        for row in tensor.data or ():
            items += [row] if isinstance(row, str) else row
    if not 0 < item_count == len(items):
        raise InvalidError("bad_tensor", f"`shape` declares {item_count} items; got {len(items)}.")
    return parsed, decode_items(model.kind, items)


def _unpack_bytes_tensor(data: memoryview, item_count: int) -> list[bytes]:
    """Each item has a 4-byte little-endian length prefix."""
    items = []
    offset = 0
    for _ in range(item_count):
        start = offset + 4
        offset = start + int.from_bytes(data[offset:start], "little")
        items.append(bytes(data[start:offset]))
    if offset != len(data):
        raise UnreadableError("bad_tensor", "The binary data does not match `shape`.")
    return items


def _pack_tensor(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(len(raw).to_bytes(4, "little") + raw for raw in map(str.encode, values))
    return np.array(values, "<f4" if datatype == "FP32" else "?").tobytes()


def _build_output(
    name: OutputName, top_k: int, model: Model, predictions: list[Prediction]
) -> tuple[Tensor, list[Any]]:
    """Return the tensor's metadata and flat values. Top-k values are "probability:index:label"."""
    tensor = _describe_output(name, len(predictions), model)
    if name != "probabilities":
        if top_k:
            raise InvalidError("invalid_request", "Only `probabilities` takes a class count.")
        return tensor, [prediction[name] for prediction in predictions]
    rows = [prediction["probabilities"] for prediction in predictions]  # each in descending order
    is_free = model.task.has_free_labels  # then an index is a rank, and short rows are padded
    if not (top_k or is_free):
        return tensor, [row[label] for row in rows for label in model.labels]
    count = min(top_k or MAX_HYPOTHESES, tensor["shape"][1])
    ranked = [entry for row in rows for entry in enumerate([*row.items(), *_PADDING][:count])]
    if not top_k:
        return tensor, [score for _, (_, score) in ranked]
    tensor.update({"datatype": "BYTES", "shape": [len(rows), count]})
    indices = {} if is_free else {label: index for index, label in enumerate(model.labels)}
    values = [f"{score:f}:{indices.get(label, rank)}:{label}" for rank, (label, score) in ranked]
    return tensor, values


def _build_response(parsed: InferRequest, model: Model, results: list[Prediction]) -> LazyResponse:
    payload: InferAnswer = {
        "model_name": model.name,
        "model_version": str(model.version),
        "id": parsed.id or request.environ[keys.REQUEST_ID],
        "outputs": [],
    }
    binary_by_default = (parsed.parameters or _DEFAULT_PARAMETERS).binary_data_output
    binary_tensors = []
    for output in parsed.outputs or _DEFAULT_OUTPUTS:
        parameters = output.parameters or _DEFAULT_PARAMETERS
        tensor, values = _build_output(output.name, parameters.classification, model, results)
        if binary_by_default if parameters.binary_data is None else parameters.binary_data:
            binary_tensors.append(_pack_tensor(tensor["datatype"], values))
            tensor["parameters"] = {"binary_data_size": len(binary_tensors[-1])}
        else:
            tensor["data"] = values
        payload["outputs"].append(tensor)
    if not binary_tensors:
        return make_json_response(payload)
    json_bytes = dump_json(payload)
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(json_bytes))}
    return LazyResponse(b"".join([json_bytes, *binary_tensors]), headers)
