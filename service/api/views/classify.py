"""POST /classify/image and POST /classify/text."""

from time import perf_counter
from typing import Any

from service.api.lazy_flask import JSON_HEADERS, LazyResponse, dump_json, make_json_response
from service.api.parsing.bodies import ClassifyRequest, parse_request, run_parser
from service.api.state import Service
from service.errors import InvalidError, ServiceError

MAX_INLINE_PROBABILITIES = 20_000  # a larger response is serialised off the event loop


def classify_items(schema: type[ClassifyRequest], service: Service) -> LazyResponse:
    start_time = perf_counter()
    options, items, is_batch = run_parser(service, parse_request, schema)
    name = options.model or service.default_model_names[schema.kind]
    model = service.get_model(name, options.version)
    if model.kind != schema.kind:
        detail = f"{model.name} takes no {schema.kind} input. Use /classify/{model.kind}."
        raise InvalidError("wrong_model_kind", detail)

    job = service.create_job(model, items, options, start_time)
    results = service.scheduler.run_job(job)

    payload: dict[str, Any] = {"model": model.name, "version": model.version}
    if is_batch:
        payload["results"] = [
            {"error": result.to_problem()} if isinstance(result, ServiceError) else result
            for result in results
        ]
    elif isinstance(results[0], ServiceError):
        raise results[0]
    else:
        payload.update(results[0])
    is_large = job.needs_details or len(results) * len(model.labels) > MAX_INLINE_PROBABILITIES
    if job.is_offloaded and is_large:
        body = service.scheduler.offload_work(lambda: _dump_json_in_chunks(payload) + b"\n")
        return LazyResponse(body, JSON_HEADERS)
    return make_json_response(payload)


def _dump_json_in_chunks(value: Any) -> bytes:
    """A single `to_json` call on a large value would hold the GIL and stall the event loop."""
    if isinstance(value, dict) and any(isinstance(child, list | dict) for child in value.values()):
        pairs = (b"%b:%b" % (dump_json(key), _dump_json_in_chunks(value[key])) for key in value)
        return b"{%b}" % b",".join(pairs)
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        dump = _dump_json_in_chunks if isinstance(value[0], dict) else dump_json
        return b"[%b]" % b",".join(map(dump, value))
    return dump_json(value)
