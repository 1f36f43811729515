"""Decodes forms, texts and base64. Forms are read in chunks, which releases the GIL in between."""

import re
from collections.abc import Iterable, Iterator
from io import BytesIO
from urllib.parse import unquote_to_bytes

import multipart  # type: ignore[import-untyped]
import pybase64

from service.errors import InvalidError, ServiceError, UnreadableError, make_batch_too_large_error
from service.inference.job import Item
from service.schemas import InputKind

CHUNK_BYTES = 65_536
MAX_EXTRA_FIELDS = 32  # form fields allowed in addition to the items
# An allowlist: some Python codecs are not character sets, and punycode takes quadratic time.
_CHARSET = re.compile(
    r"utf-?(8|16|32)-?([bl]e)?|(us-)?ascii|latin-?\d|iso-?8859-\d\d?|(windows-|cp|ibm)\d{3,4}"
    r"|koi8-[ru]|macintosh|shift-jis|euc-(jp|kr)|iso-2022-(jp|kr)|gb(k|2312|18030)|big5|tis-620"
)
_IGNORED_CHARACTERS = b" \t\r\n="
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def decode_text(data: bytes, charset: str = "utf-8") -> str:
    try:
        if charset == "utf-8" or _CHARSET.fullmatch(charset.replace("_", "-")):
            return data.decode(charset)
    except (ValueError, LookupError):
        pass
    detail = f"The text cannot be decoded as {charset[:40]}. Send it as UTF-8."
    raise UnreadableError("bad_encoding", detail)


def decode_percent_escapes(data: bytes) -> bytes:
    """Decode %XX in chunks, as urllib's peak memory is about 100 times its input."""
    if b"%" not in data:
        return data
    chunks = []
    start = 0
    while start < len(data):
        end = data.find(b"%", start + CHUNK_BYTES) % (len(data) + 1)  # -1 becomes len(data)
        chunks.append(unquote_to_bytes(data[start:end]))
        start = end
    return b"".join(chunks)


def parse_urlencoded(encoded: bytes, max_batch: int) -> Iterator[tuple[str, str]]:
    if encoded.count(b"&") > max_batch + MAX_EXTRA_FIELDS:
        raise make_batch_too_large_error(max_batch)
    for field in filter(None, encoded.replace(b"+", b" ").split(b"&")):
        name, _, value = field.partition(b"=")
        yield decode_text(decode_percent_escapes(name)), decode_text(decode_percent_escapes(value))


def parse_multipart(body: bytes, content_type: str, max_batch: int) -> Iterator[tuple[str, bytes]]:
    """Werkzeug's parser is six times as slow, spools to disk and replaces invalid UTF-8."""
    boundary = multipart.parse_options_header(content_type)[1].get("boundary", "")
    part_count = 0
    try:
        parser = multipart.PushMultipartParser(boundary, header_charset="latin-1")
        for event in parser.parse_blocking(BytesIO(body).read, CHUNK_BYTES):
            if isinstance(event, multipart.MultipartSegment):
                name = event.name or ""
                chunks: list[bytes] = []
                if (part_count := part_count + 1) > max_batch + MAX_EXTRA_FIELDS:
                    raise make_batch_too_large_error(max_batch)
            elif event is None:  # the end of a part
                yield name, b"".join(chunks)
            else:
                chunks.append(event)
    except multipart.MultipartError as error:
        error.__traceback__ = None  # `parser` refers to `error`, and that cycle would retain `body`
        detail = f"The multipart body is malformed: {error}. Check its boundary and CRLF line ends."
        raise UnreadableError("bad_multipart", detail) from None


def _decode_text_item(item: object) -> str | ServiceError:
    try:
        if isinstance(item, str):
            return item if item.isascii() else item.encode().decode()
        if isinstance(item, bytes):
            return decode_text(item)
    except UnreadableError as error:
        return error.with_traceback(None)
    except UnicodeError:
        return UnreadableError("bad_json", "The text has a lone surrogate: half of a character.")
    return InvalidError("invalid_request", "A text must be a string.")


def _decode_image_item(item: object) -> bytes | ServiceError:
    """Accept raw bytes, base64 or a data URL. Padding and line wrapping are optional."""
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        return InvalidError("invalid_request", "An image must be a string in base64.")
    try:
        return pybase64.b64decode(item, validate=True)
    except ValueError:
        if item.startswith(("http://", "https://")):
            return InvalidError("url_not_fetched", "URLs are not fetched. Send the image itself.")
    encoded = item.encode("ascii", "replace")
    if encoded[:200].lstrip()[:5].lower() == b"data:":
        encoded = decode_percent_escapes(encoded.partition(b",")[2])
    unpadded = encoded.translate(_URL_SAFE_TO_STANDARD, _IGNORED_CHARACTERS)
    try:
        return pybase64.b64decode(unpadded + b"=" * (-len(unpadded) % 4), validate=True)
    except ValueError:
        return UnreadableError("bad_base64", "The image is not valid base64 or a data URL.")


def decode_items(kind: InputKind, items: Iterable[object]) -> list[Item]:
    """An invalid item is replaced by its error, so that it does not fail its batch."""
    return list(map(_decode_image_item if kind == "image" else _decode_text_item, items))
