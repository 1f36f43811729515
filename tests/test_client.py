import json
import pickle
import socket
import threading
from contextlib import contextmanager

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from service.batching import classify_in_batches
from service.client import Client, RefusedError
from service.errors import ServiceError, TooLargeError
from service.local import Classifier

BODY = json.dumps({"models": []}).encode()
OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
BUSY = b"HTTP/1.1 503 Busy\r\nConnection: close\r\nRetry-After: 0\r\nContent-Length: 0\r\n\r\n"


@contextmanager
def run_scripted_server(*replies, hang=False):
    """Send each reply on its own connection. With `hang`, leave the connections open."""
    received = []
    connections = []

    def send_replies():
        for reply in replies:
            connections.append(connection := listener.accept()[0])
            received.append(connection.recv(65536))
            connection.sendall(reply)
            if not hang:
                connection.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_replies, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", received
    for connection in connections:
        connection.close()


def test_missing_truncated_and_503_responses_are_retried():
    with run_scripted_server(b"", OK[:-3], BUSY, OK) as (url, received), Client(url) as client:
        assert client.models() == []
    assert len(received) == 4


@pytest.mark.parametrize("reply", [b"", OK[:-3]], ids=["head", "body"])
def test_read_timeout_is_not_retried(reply):
    with (
        run_scripted_server(reply, OK, hang=True) as (url, _),
        pytest.raises(OSError, match="timed out"),
    ):
        Client(url, timeout=0.2).models()


def test_netrc_does_not_override_the_api_key(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with run_scripted_server(OK) as (url, received):
        Client(url, api_key="sesame").models()
    assert b"Authorization: Bearer sesame" in received[0]


@given(st.integers(0, 600), st.integers(1, 300), st.booleans())
def test_batches_are_split_until_accepted(item_count, limit, rejects_batch):
    items = list(map(str, range(item_count)))

    def classify(batch):
        accepted_count = 0 if rejects_batch and len(batch) > limit else limit
        return batch[:accepted_count] + [TooLargeError("batch_too_large", "")] * len(
            batch[accepted_count:]
        )

    assert list(classify_in_batches(items, "text", classify)) == items


def test_local_classifier_matches_the_server(server, seven):
    digits = Classifier("digits")
    expected = requests.post(f"{server.url}/classify/image?top_k=2", seven).json()
    assert digits.classify(seven, top_k=2) == expected
    first, second = digits.classify_all([b"%PDF", seven])
    assert (first.code, second["label"]) == ("unsupported_picture", "7")
    with pytest.raises(ServiceError) as raised:
        Classifier("sentiment").classify(" ")
    assert raised.value.code == "empty_text"


@pytest.mark.parametrize("interface", ["local", "remote"])
def test_a_bad_item_fails_alone_and_its_error_can_be_pickled(server, seven, tmp_path, interface):
    with (tmp_path / "video.mp4").open("wb") as file:
        file.truncate(2**40)  # sparse; reading it would exhaust the memory
    items = [seven, tmp_path / "video.mp4", tmp_path / "missing.png", tmp_path, None, seven]
    with Client(server.url) as client:
        classify = client.classify_images
        if interface == "local":
            classify = Classifier("digits").classify_all
        first, *errors, last = pickle.loads(pickle.dumps(list(classify(items))))
    assert first["label"] == last["label"] == "7"
    codes = ["file_too_large", "unreadable_file", "unreadable_file", "wrong_model_kind"]
    assert [error.code for error in errors] == codes
    assert "No such file" in str(errors[1])
    assert isinstance(errors[0], ServiceError if interface == "local" else RefusedError)


def test_local_classifier_rejects_another_model_or_version():
    classifier = Classifier("sentiment", 2)
    assert classifier.classify("good", model="sentiment", version=2)["version"] == 2
    for options in {"version": 1}, {"model": "digits"}:
        with pytest.raises(ServiceError, match="Create another"):
            classifier.classify_all([], **options)
