"""The chunked parsers give the same result wherever a chunk boundary falls."""

import json
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3 import encode_multipart_formdata

from service.api.parsing import encodings
from service.api.parsing.bodies import TextRequest, validate_json
from service.errors import UnreadableError


@given(st.text(max_size=20))
def test_percent_escapes_are_decoded_across_chunks(prefix):
    value = prefix + "é%" * 9000
    body = urlencode({"text": value}).encode()
    assert len(body) > encodings.CHUNK_BYTES
    assert list(encodings.parse_urlencoded(body, max_batch=1)) == [("text", value)]


@given(st.lists(st.sampled_from(["\\", '"', ",", "[", "é", "a" * 999]), min_size=1).map("".join))
def test_json_size_check_ignores_string_contents(pattern):
    texts = [pattern * (200_000 // len(pattern))] * 2
    body = json.dumps({"texts": texts}).encode()
    assert validate_json(TextRequest, body, max_batch=2).texts == texts


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=3), st.integers(-150, 0))
def test_multipart_values_are_preserved_across_chunks(values, offset):
    values[0] += b"\r" * (encodings.CHUNK_BYTES + offset)
    body, content_type = encode_multipart_formdata([("image", ("é.png", v)) for v in values])
    body = body.replace("é.png".encode(), "é.png".encode("cp1252"))  # as curl on Windows sends it
    assert list(encodings.parse_multipart(body, content_type, 3)) == [("image", v) for v in values]


@pytest.mark.parametrize("change", [(b"--a--", b""), (b"--a", b"--b"), (b"\r\n", b"\n")])
def test_malformed_multipart_body_is_refused(change):
    body, content_type = encode_multipart_formdata({"text": "good"}, "a")
    with pytest.raises(UnreadableError, match="boundary and CRLF"):
        list(encodings.parse_multipart(body.replace(*change), content_type, 3))
