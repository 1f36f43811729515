"""Raw-socket HTTP clients."""

import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families


def make_text_request(text, query="", *headers):
    lines = f"POST /classify/text{query} HTTP/1.1", "Host: a", "Content-Type: text/plain", *headers
    return "\r\n".join([*lines, f"Content-Length: {len(text)}", "", text]).encode()


def open_connection(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(data)
    return connection


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    response.body = response.read()
    return response


def read_until_eof(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def send_concurrently(server, raw_requests):
    """Queue each request on a new connection while the worker is suspended, then resume it."""
    (worker,) = psutil.Process(server.process.pid).children()
    with ExitStack() as stack:
        worker.suspend()
        try:
            connections = [
                stack.enter_context(open_connection(server, request)) for request in raw_requests
            ]
        finally:
            worker.resume()
        return list(map(read_response, connections))


def sum_metric(server, name, **labels):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
