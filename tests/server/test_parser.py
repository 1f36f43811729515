"""The parser agrees with h11 for any framing, pipelining and packet boundaries."""

from itertools import pairwise

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.errors import HeadersTooLargeError
from service.server.parser import RequestParser
from tests.server.clients import make_text_request, open_connection, read_response, read_until_eof

SMUGGLED = b"GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"
EXTRA_HEADERS = [
    b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n",
    b"Upgrade: websocket\r\n",
    b"Content_Length: 0\r\n",
    b"Transfer_Encoding: chunked\r\n",
    b"Expect: 100-continue\r\n",
    b"X-List: a\r\n",
    b"x-list:  b \r\n",
]


@st.composite
def draw_request(draw):
    head = b"POST /%d HTTP/1.1\r\nHost: a\r\n" % draw(st.integers(0, 99))
    head += b"".join(draw(st.lists(st.sampled_from(EXTRA_HEADERS), max_size=4)))
    parts = draw(st.lists(st.just(SMUGGLED) | st.binary(min_size=1, max_size=20), max_size=3))
    if draw(st.booleans()):
        return head + b"Content-Length: %d\r\n\r\n%b" % (sum(map(len, parts)), b"".join(parts))
    if not parts and draw(st.booleans()):
        return head + b"\r\n"
    extension = draw(st.sampled_from([b"", b";a=b"]))
    chunks = b"".join(b"%x%b\r\n%b\r\n" % (len(part), extension, part) for part in parts)
    trailer = draw(st.sampled_from([b"", b"X-List: trailer\r\n"]))
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n" + trailer + b"\r\n"


def parse_packets(packets):
    parsed = []
    chunks = []

    class Handler:
        on_body = chunks.append

        def on_head(self, environ):
            chunks.clear()

        def on_end(self, environ, keep_alive):
            parsed.append((environ["PATH_INFO"], environ.get("HTTP_X_LIST", ""), b"".join(chunks)))

    parser = RequestParser(Handler(), {})
    for packet in packets:
        parser.feed_data(packet)
    return parsed


def parse_with_h11(stream):
    parsed = []
    while stream:
        connection = h11.Connection(h11.SERVER)
        body = b""
        connection.receive_data(stream)
        request = connection.next_event()
        while isinstance(event := connection.next_event(), h11.Data):
            body += event.data
        list_header = b", ".join(value for name, value in request.headers if name == b"x-list")
        parsed.append((request.target.decode(), list_header.decode(), body))
        stream = connection.trailing_data[0]
    return parsed


def make_chunked_request(version, coding):
    return (
        f"POST /classify/text HTTP/{version}\r\nHost: a\r\nConnection: keep-alive\r\n"
        f"Transfer-Encoding: {coding}\r\n\r\n9\r\ntext=good\r\n0\r\n\r\n"
    ).encode()


def split_packets(stream, size):
    return [stream[start : start + size] for start in range(0, len(stream), size)]


@settings(max_examples=300)
@given(st.lists(draw_request(), min_size=1, max_size=5), st.lists(st.integers(0, 900)))
def test_framing_matches_h11(requests, offsets):
    stream = b"".join(requests)
    packets = [stream[start:end] for start, end in pairwise([0, *sorted(offsets), None])]
    assert parse_packets(packets) == parse_with_h11(stream)


def test_many_upgrade_requests_cause_no_recursion():
    assert (
        len(
            parse_packets(
                [make_text_request("good", "", "Connection: Upgrade", "Upgrade: h2c") * 2000]
            )
        )
        == 2000
    )


@pytest.mark.parametrize("packet_size", [7, 1400, 10**6])
def test_header_limit_is_independent_of_packet_size(packet_size):
    def make_headers(kilobytes):
        return [f"X-{n}: {'a' * 990}" for n in range(kilobytes)]

    assert (
        len(
            parse_packets(
                split_packets(make_text_request("good", "", *make_headers(60)) * 2, packet_size)
            )
        )
        == 2
    )
    chunked = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    for too_large in (
        make_text_request("good", "", *make_headers(70)),
        chunked + b"0\r\n" + "\r\n".join(make_headers(70)).encode(),
        chunked + b"1;" + b"a" * 2_100_000,
        b"GET / HTTP/1.1\r\nEndless: " + b"a" * 2_100_000,
    ):
        with pytest.raises(HeadersTooLargeError):
            parse_packets(split_packets(too_large, packet_size))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (make_text_request("good", "", "Connection: Upgrade", "Upgrade: h2c"), 200),
        (make_text_request("good", "", "Expect: 100-continue"), 200),
        (make_text_request("good").replace(b"HTTP/1.1\r\nHost: a", b"HTTP/1.0"), 200),
        (make_text_request("good").replace(b"POST /", b"POST http://a/"), 200),
        (make_text_request("good", "", "Transfer-Encoding: chunked"), 400),
        (make_chunked_request("1.1", "gzip, chunked"), 501),
        (make_chunked_request("1.1", "chunked, gzip"), 400),
        (make_text_request("good", "", "Host: b"), 400),
        (make_text_request("good").replace(b"Host: a\r\n", b""), 400),
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (make_text_request("good", "", "Cookie: " + "a" * 100_000), 431),
    ],
    ids=str.split(
        "h2c expect 1.0 absolute lengths coding last-coding hosts no-host connect TLS headers"
    ),
)
def test_unusual_requests_get_the_expected_status(server, data, expected):
    with open_connection(server, data) as connection:
        assert read_response(connection).status == expected


def test_pipelined_100_continue_follows_the_previous_response(server):
    second = make_text_request("good", "", "Expect: 100-continue", "Connection: close")
    with open_connection(server, make_text_request("awful " * 9000) + second[:-4]) as connection:
        received = b""
        while not received.endswith(b"HTTP/1.1 100 Continue\r\n\r\n"):
            received += connection.recv(65536)
        connection.sendall(b"good")
        assert b'"label":"negative"' in received
        assert b'"label":"positive"' in read_until_eof(connection)


def test_http_10_gets_no_100_continue(server):
    data = make_text_request("good", "", "Expect: 100-continue").replace(b"HTTP/1.1", b"HTTP/1.0")
    with open_connection(server, data[:-4]) as connection:
        assert server.get_status("/healthz") == 200  # the worker has now read the head
        connection.sendall(b"good")
        assert read_until_eof(connection).startswith(b"HTTP/1.1 200")


def test_http_10_with_transfer_encoding_closes_the_connection(server):
    with open_connection(server, make_chunked_request("1.0", "chunked") + SMUGGLED) as connection:
        assert read_until_eof(connection).count(b"HTTP/1.1 ") == 1


def test_pipelined_responses_keep_their_order(server):
    data = make_text_request("awful " * 10_000) + make_text_request("good", "", "Connection: close")
    with open_connection(server, data) as connection:
        responses = read_until_eof(connection)
    assert responses.index(b'"label":"negative"') < responses.index(b'"label":"positive"')
