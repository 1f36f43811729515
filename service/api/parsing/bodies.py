"""Parses a classification request (JSON, form, multipart or raw body) into options and items."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ClassVar
from wsgiref.types import WSGIEnvironment

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError
from werkzeug.http import parse_options_header

from service import errors
from service.api.parsing import encodings
from service.api.state import Service, get_current_request
from service.inference.job import Item
from service.schemas import InputKind, Options

MAX_INLINE_BYTES = 65_536  # a larger body is parsed off the event loop
MAX_CONTENT_TYPE_LENGTH = 1_024  # Werkzeug's parser is quadratic in the number of parameters
MAX_UNCHECKED_BYTES = 16_384  # a larger body goes through `_check_json_size`
MAX_ESCAPES = 5_000_000  # pydantic holds the GIL while it decodes escape sequences
MAX_EXTRA_VALUES = 2_000  # JSON values allowed in addition to the items
_JSON_PREFIX = re.compile(rb"(?:\xef\xbb\xbf)?\s*+[{\[]")
_TEXT_REQUEST_PREFIX = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*+\{\s*+"(?:texts?|%b)"\s*+:' % "|".join(Options.model_fields).encode()
)
_SIGNATURES = b"\xff\xd8\xff", b"\x89PNG"  # JPEG and PNG bodies need no parsing
_SNIFFED_BYTES = 4_096
_FORM_PREFIX = re.compile(rb"[a-z_\[\]%5BD]{1,40}=")
_PRINTABLE_PREFIX = re.compile(rb"[ -~\s]{64}|[ -~\s]*\Z")
# Items are validated individually later, so that an invalid one does not fail its batch.
_UnvalidatedItem = SkipValidation[str]
EXAMPLE_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAABAAAAAQAQAAAAA3iMLMAAAAKklEQVR42jXKMQGAQAwAsf"
    "QWZIH/6aXgoExkzqwI7xWzJ3LC3tE+MX/7ANUlCCslBDMsAAAAAElFTkSuQmCC"
)


class ClassifyRequest(Options):
    kind: ClassVar[InputKind]  # also the single-item field's name; its plural is the batch field


class ImageRequest(ClassifyRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"image": EXAMPLE_IMAGE}]})
    kind: ClassVar = "image"

    image: _UnvalidatedItem | None = Field(None, description="A file in base64, or a data URL.")
    images: list[_UnvalidatedItem] | None = Field(None, min_length=1, description="A batch.")


class TextRequest(ClassifyRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "I like this movie!"}]})
    kind: ClassVar = "text"

    text: _UnvalidatedItem | None = Field(None, description="A sentence or a longer text.")
    texts: list[_UnvalidatedItem] | None = Field(None, min_length=1, description="A batch.")


def run_parser[Parsed](service: Service, parser: Callable[..., Parsed], target: object) -> Parsed:
    """Call `parser(target, body, environ, max_batch)` for the current request."""
    request = get_current_request()
    environ = request.environ
    if environ.get("HTTP_CONTENT_ENCODING", "").lower() not in ("", "identity"):
        detail = "Send the body with no Content-Encoding."
        raise errors.UnsupportedError("unsupported_encoding", detail)
    body = request.read_body()
    arguments = target, body, environ, service.settings.max_batch
    if len(body) <= MAX_INLINE_BYTES or (target is ImageRequest and body.startswith(_SIGNATURES)):
        return parser(*arguments)
    return service.scheduler.offload_work(lambda: parser(*arguments))


def parse_request(
    schema: type[ClassifyRequest], body: bytes, environ: WSGIEnvironment, max_batch: int
) -> tuple[Options, list[Item], bool]:
    """Return the options, the items, and whether the request is a batch."""
    content_type = environ.get("CONTENT_TYPE", "")[:MAX_CONTENT_TYPE_LENGTH]
    parsed = _parse_body(schema, body, content_type, max_batch)
    if query := environ.get("QUERY_STRING"):  # options in the body take precedence
        fields = encodings.parse_urlencoded(query.encode("latin-1"), max_batch)
        options = _validate_fields(Options, {name: value or "true" for name, value in fields})
        for name in options.model_fields_set - parsed.model_fields_set:
            vars(parsed)[name] = getattr(options, name)  # pydantic's `setattr` is slow
    kind = schema.kind
    # Pop the fields, so that an image's base64 is freed once it is decoded.
    single = vars(parsed).pop(kind)
    batch = vars(parsed).pop(f"{kind}s")
    if (single is None) == (batch is None):
        raise errors.InvalidError("missing_input", f"Send exactly one of {kind!r} and '{kind}s'.")
    if batch and len(batch) > max_batch:
        raise errors.make_batch_too_large_error(max_batch)
    return parsed, encodings.decode_items(kind, batch or [single]), single is None


def _parse_body(
    schema: type[ClassifyRequest], body: bytes, content_type: str, max_batch: int
) -> ClassifyRequest:
    """Sniff the body: `curl -d` declares any body a form, and `fetch` declares JSON as text."""
    media_type = content_type.lower()
    is_text = schema.kind == "text"
    is_plain_text = is_text and media_type.startswith("text/")
    if is_plain_text and not _TEXT_REQUEST_PREFIX.match(body, 0, _SNIFFED_BYTES):
        charset = parse_options_header(media_type)[1].get("charset", "utf-8")
        return _validate_fields(schema, {"text": encodings.decode_text(body, charset)})
    if _JSON_PREFIX.match(body, 0, _SNIFFED_BYTES):
        return validate_json(schema, body, max_batch)
    is_printable = _PRINTABLE_PREFIX.match(body)
    if media_type.startswith("multipart/") and (body.startswith(b"--") or is_printable):
        return _parse_form(schema, encodings.parse_multipart(body, content_type, max_batch))
    if _FORM_PREFIX.match(body):
        return _parse_form(schema, encodings.parse_urlencoded(body, max_batch))
    if not is_text and not ("json" in media_type and is_printable):
        return _validate_fields(schema, {"image": body})
    if "json" in media_type and body:
        return validate_json(schema, body, max_batch)
    raw_body = "the text itself as text/plain" if is_text else "the file"
    detail = f'Send JSON such as {{"{schema.kind}": "..."}}, a form with that field, or {raw_body}.'
    if body:
        raise errors.UnreadableError("bad_json", detail)
    raise errors.InvalidError("missing_input", detail)


def _parse_form(
    schema: type[ClassifyRequest], pairs: Iterable[tuple[str, str | bytes]]
) -> ClassifyRequest:
    kind = schema.kind
    fields: dict[str, Any] = {}
    items = []
    is_batch = False
    for name, value in pairs:
        if name.removesuffix("[]") in (kind, f"{kind}s", "file", "files"):
            is_batch |= name not in (kind, "file")
            items.append(value if schema.kind == "text" else _normalize_image_field(value))
        elif name in Options.model_fields:
            text = value if isinstance(value, str) else encodings.decode_text(value)
            fields[name] = text or "true"
        else:
            raise _make_unknown_option_error(name, f"Name the input field {kind!r}. ")
    if items:
        fields.update({f"{kind}s": items} if is_batch or len(items) > 1 else {kind: items[0]})
    return _validate_fields(schema, fields)


def _normalize_image_field(value: str | bytes) -> str | bytes:
    if isinstance(value, str):
        return value.replace(" ", "+")  # `curl -d` leaves base64's + unescaped
    return value.decode("latin-1") if value and _PRINTABLE_PREFIX.match(value) else value


def validate_json[Schema: BaseModel](schema: type[Schema], body: bytes, max_batch: int) -> Schema:
    if len(body) > MAX_UNCHECKED_BYTES:
        _check_json_size(body, max_batch)
    try:
        return schema.model_validate_json(body.removeprefix(BOM_UTF8))
    except ValidationError as error:
        if schema is TextRequest and (b"\\ud" in body or b"\\uD" in body):
            # Pydantic's parser rejects a lone surrogate, which must fail only its own text.
            with suppress(ValueError, RecursionError):
                return _validate_fields(schema, json.loads(body))
        raise _convert_validation_error(error) from None


def _validate_fields[Schema: BaseModel](schema: type[Schema], fields: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _convert_validation_error(error) from None


def _check_json_size(body: bytes, max_batch: int) -> None:
    """Count values before parsing, as millions of tiny ones need many times the body's memory."""
    value_count = escape_count = 0
    in_string = ends_in_escape = False
    for start in range(0, len(body), encodings.CHUNK_BYTES):
        chunk = body[start + ends_in_escape : start + encodings.CHUNK_BYTES]
        if b"\\" in chunk:
            escape_count += chunk.count(b"\\")
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        ends_in_escape = chunk.endswith(b"\\")
        segments = chunk.split(b'"')  # alternately outside and inside string literals
        unquoted = b"".join(segments[in_string::2])
        value_count += len(segments) // 2 + sum(map(unquoted.count, b",[{"))
        in_string ^= len(segments) % 2 == 0
        if value_count > 4 * max_batch + MAX_EXTRA_VALUES:
            raise errors.make_batch_too_large_error(max_batch)
        if escape_count > MAX_ESCAPES:
            detail = f"JSON may hold at most {MAX_ESCAPES:,} backslashes."
            raise errors.TooLargeError("body_too_large", detail)


def _make_unknown_option_error(name: object, hint: str = "") -> errors.InvalidError:
    option_names = ", ".join(Options.model_fields)
    detail = f"Unknown option {str(name)[:60]!r}. {hint}The options are {option_names}."
    return errors.InvalidError("unknown_option", detail)


def _convert_validation_error(error: ValidationError) -> errors.ServiceError:
    cause = error.errors(include_url=False, include_input=False)[0]
    if cause["type"] == "json_invalid":
        detail = f"{cause['msg']}. The body must be JSON in UTF-8."
        return errors.UnreadableError("bad_json", detail)
    if cause["type"] == "extra_forbidden":
        return _make_unknown_option_error(cause["loc"][-1])
    return errors.InvalidError("invalid_request", errors.format_validation_error(error))
