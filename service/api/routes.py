"""The route table, from which both Flask's URL map and the OpenAPI document are built."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, TypeAdapter

from service import errors
from service.api.lazy_flask import Json
from service.api.parsing.bodies import ImageRequest, TextRequest
from service.api.state import Service
from service.api.views import pages, status, v2
from service.api.views.classify import classify_items
from service.schemas import Answer, BatchAnswer, Health, ModelDetail, ModelList, Options

# One example for each status. Its detail is also the description of the status.
_ERRORS = (
    errors.UnreadableError("bad_json", "The JSON, base64, form or text encoding is malformed."),
    errors.UnauthorizedError("unauthorized", "The server needs a valid key as a bearer token."),
    errors.NotFoundError("unknown_model", "There is no such model or version."),
    errors.TooSlowError("too_slow", "The request arrived too slowly."),
    errors.TooLargeError("body_too_large", "The body, an item or the response exceeds its limit."),
    errors.UnsupportedError("unsupported_encoding", "The encoding or file type is unsupported."),
    errors.InvalidError("invalid_request", "An option or item is invalid, such as a blank image."),
    errors.UnavailableError("not_ready", "The replica is overloaded or shutting down. Retry."),
)
_FILE = {"type": "string", "format": "binary"}
_LIST_EXAMPLES = {"feature_maps": ["true", "conv2,output"], "crop": ["120,40,300,80"]}
_PATH_PARAMETERS: dict[str, Json] = {
    "name": {"schema": {"type": "string"}, "example": "sentiment"},
    "version": {"schema": {"type": "integer", "minimum": 1}, "example": 1},
}


@dataclass(frozen=True)
class Route:
    path: str
    view: Callable[..., object]  # returns a dict or a LazyResponse
    summary: str = ""  # a route without a summary is omitted from the OpenAPI document
    response_type: object = None  # of the JSON body, or None for plain text
    request_type: type[BaseModel] | None = None
    is_public: bool = False  # requires no API key

    @property
    def endpoint(self) -> str:
        return "_".join(re.findall(r"(?!int:)\b\w+", self.path)) or "playground"

    @property
    def method(self) -> str:
        return "POST" if self.request_type else "GET"


def _describe_form(field: str, schema: Json) -> Json:
    return {"schema": {"type": "object", "properties": {field: schema}, "required": [field]}}


_NON_JSON_BODIES: dict[object, Json] = {
    ImageRequest: {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": _describe_form("image", {"type": "array", "items": _FILE}),
    },
    TextRequest: {
        "text/plain": {"schema": {"type": "string"}, "example": "The soup was cold."},
        "application/x-www-form-urlencoded": _describe_form("text", {"type": "string"}),
    },
}


def _describe_query_parameter(name: str, field: Json) -> Json:
    schema = field.get("anyOf", [{"type": "boolean"}])[0]  # without the null alternative
    if name in _LIST_EXAMPLES:
        schema = {"type": "string", "examples": _LIST_EXAMPLES[name]}
    return {"name": name, "in": "query", "description": field["description"], "schema": schema}


def _describe_operation(route: Route, schemas: dict[object, Json]) -> Json:
    is_v2 = route.path.startswith("/v2")
    response_content: Json = {"text/plain": {}}
    if route.response_type:
        response_content = {"application/json": {"schema": schemas[route.response_type]}}
    if is_v2 and route.request_type:
        response_content["application/octet-stream"] = {"schema": _FILE}
    responses: Json = {"200": {"description": "Success.", "content": response_content}}
    media_type = "application/json" if is_v2 else "application/problem+json"
    applies = {401: not route.is_public, 404: "<name>" in route.path, 503: "/ready" in route.path}
    for error in (error for error in _ERRORS if route.request_type or applies.get(error.status)):
        media = {"schema": schemas[errors.Problem], "example": error.to_problem().model_dump()}
        responses[str(error.status)] = {"description": str(error), "content": {media_type: media}}
    tag = "Classify" if route.request_type else "Status"
    operation: Json = {
        "operationId": route.endpoint,
        "summary": route.summary,
        "tags": ["Open Inference Protocol" if is_v2 else tag],
        "security": [] if route.is_public else [{}, {"key": []}],
        "parameters": [
            {"name": name, "in": "path", "required": True, **_PATH_PARAMETERS[name]}
            for name in re.findall(r"(\w+)>", route.path)
        ],
        "responses": responses,
    }
    if route.request_type:
        content = {"application/json": {"schema": schemas[route.request_type]}}
        operation["requestBody"] = {"required": True, "content": content}
        if route.request_type in _NON_JSON_BODIES:
            content.update(_NON_JSON_BODIES[route.request_type])
            fields = Options.model_json_schema()["properties"]
            operation["parameters"] += map(_describe_query_parameter, fields, fields.values())
    return operation


@cache
def build_document() -> Json:
    routes = [route for route in ROUTES if route.summary]
    types: set[Any] = {errors.Problem}
    types.update(*((route.response_type, route.request_type) for route in routes))
    references, definitions = TypeAdapter.json_schemas(
        [(type_, "validation", TypeAdapter(type_)) for type_ in types - {None}],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {schema_type: schema for (schema_type, _), schema in references.items()}
    paths = {}
    for route in routes:
        path = re.sub(r"<(?:int:)?(\w+)>", r"{\1}", route.path)
        paths[path] = {route.method.lower(): _describe_operation(route, schemas)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "convserve", "version": version("convserve")},
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def serve_document(service: Service) -> Json:
    is_built = build_document.cache_info().currsize  # building it would block the event loop
    return build_document() if is_built else service.scheduler.offload_work(build_document)


_ClassifyResponse = Answer | BatchAnswer
_V2_MODEL_ROUTES = (
    Route("", v2.get_model_metadata, "Describe a model's tensors", Json),
    Route("/ready", v2.check_model_readiness, "Check model readiness", Json),
    Route("/config", v2.get_model_config, "Get a model's Triton config", Json),
    Route("/infer", v2.run_inference, "Classify a tensor", v2.InferAnswer, v2.InferRequest),
)
_LIVENESS = Route("/healthz", status.get_health, "Check liveness", Health, is_public=True)
_READINESS = Route("/readyz", status.check_readiness, "Check readiness", Health, is_public=True)
_classify_images = partial(classify_items, ImageRequest)
_classify_texts = partial(classify_items, TextRequest)
ROUTES = (
    Route("/classify/image", _classify_images, "Classify images", _ClassifyResponse, ImageRequest),
    Route("/classify/text", _classify_texts, "Classify texts", _ClassifyResponse, TextRequest),
    Route("/models", status.list_models, "List the models", ModelList),
    Route("/models/<name>", status.describe_model, "Describe a model", ModelDetail),
    _LIVENESS,
    _READINESS,
    Route("/metrics", status.get_metrics, "Read Prometheus metrics"),
    Route("/v2", v2.get_server_metadata, "Describe the server", Json),
    replace(_LIVENESS, path="/v2/health/live"),
    replace(_READINESS, path="/v2/health/ready"),
    *(
        replace(route, path=f"/v2/models/<name>{version_segment}{route.path}")
        for version_segment in ("", "/versions/<int:version>")
        for route in _V2_MODEL_ROUTES
    ),
    Route("/openapi.json", serve_document, is_public=True),
    Route("/", partial(pages.serve_static_file, name="index.html"), is_public=True),
    Route("/docs", partial(pages.serve_static_file, name="docs.html"), is_public=True),
    Route("/<any(docs):page>/", pages.strip_trailing_slash, is_public=True),
    Route("/static/<name>", pages.serve_static_file, is_public=True),
)
