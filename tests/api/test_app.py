"""The application is a standard Flask app, under the event-loop worker and other WSGI servers."""

import errno
import gc
import json
import pickle
import subprocess
import sys
import threading
import weakref
from io import BytesIO
from pathlib import Path
from wsgiref.simple_server import make_server
from wsgiref.validate import validator

import flask
import pytest
import requests
from flask_limiter import Limiter

from benchmarks.servers import Process, find_free_port, wait_until
from service import logs, metrics
from service.api import environ as keys
from service.errors import InvalidError
from service.settings import Settings
from service.wsgi import create_app
from tests.api.app_with_hooks import add_hooks
from tests.server.clients import make_text_request, send_concurrently


@pytest.fixture
def app():
    app = create_app(Settings(device="cpu", max_body_bytes=5000, log_level="error"))
    yield app
    app.service.close()


def test_flask_test_client_classifies(app, seven):
    client = app.test_client()
    assert client.post("/classify/text", json={"text": "wonderful"}).json["label"] == "positive"
    upload = {"image": (BytesIO(seven), "a.png")}
    assert client.post("/classify/image", data=upload).json["label"] == "7"
    assert client.post("/classify/text", data=bytes(5001)).json["code"] == "body_too_large"
    assert client.head("/healthz").data == b""


@pytest.mark.filterwarnings("error::wsgiref.validate.WSGIWarning")
def test_app_passes_wsgi_validator(app, seven):
    with make_server("127.0.0.1", 0, validator(app)) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert requests.post(f"{url}/classify/image", seven).json()["label"] == "7"
            assert requests.get(f"{url}/nothing").json()["code"] == "not_found"
            assert requests.options(f"{url}/classify/text").status_code == 200
        finally:
            server.shutdown()


def test_stock_gunicorn_serves_app(seven):
    port = find_free_port()
    command = [sys.executable, "-m", "gunicorn", "service.wsgi:create_app()", "--no-control-socket"]
    env = {"CONVSERVE_MAX_BODY_BYTES": "5000", "CONVSERVE_DEVICE": "cpu"}
    with Process([*command, "--bind", f"127.0.0.1:{port}"], port, env) as server:
        wait_until(lambda: server.get_status("/readyz") == 200)
        url = f"{server.url}/classify/image"
        assert requests.post(url, iter([seven[:9], seven[9:]])).json()["label"] == "7"
        assert requests.post(url, iter([bytes(6000)])).status_code == 413
        assert 'label="7"' in requests.get(f"{server.url}/metrics").text
        wait_until(lambda: '"model":"digits","items":1' in server.read_output())


def test_signals_and_error_handlers_fire(app):
    received_signals = []
    signal_names = (
        "request_started",
        "request_finished",
        "request_tearing_down",
        "appcontext_tearing_down",
    )
    for name in (*signal_names, "got_request_exception"):
        received_signals.clear()
        with getattr(flask, name).connected_to(lambda _, **__: received_signals.append(1), app):
            app.view_functions["healthz"] = lambda: 1 / 0
            assert app.test_client().get("/healthz").json["code"] == "internal_error"
        assert received_signals == [1], name


def test_view_reads_body_after_hook_consumes_form(app):
    add_hooks(app)
    response = app.test_client().post("/classify/text?top_k=1", data={"text": "awful"})
    assert response.json["label"] == "negative"
    assert json.loads(response.headers["X-Observed"])["form"] == {"text": "awful"}


def test_batched_requests_keep_separate_flask_contexts():
    port = find_free_port()
    command = [sys.executable, "-m", "tests.api.app_with_hooks", "serve", "--port", str(port)]
    with Process([*command, "--workers", "1"], port) as server:
        wait_until(lambda: server.get_status("/readyz") == 200)
        texts = ["good"] * 30 + ["awful " * 5000]  # the last is offloaded to a thread
        raw_requests = [
            make_text_request(text, f"?top_k={index + 1}", f"X-Name: {index}")
            for index, text in enumerate(texts)
        ]
        for index, response in enumerate(send_concurrently(server, raw_requests)):
            assert json.loads(response.headers["X-Observed"]) == {
                "name": str(index),
                "is_new": True,
                "args": {"top_k": str(index + 1)},
                "form": {},
                "url": f"http://a/classify/text?top_k={index + 1}",
                "client": "127.0.0.1",
                "models": "/models",
            }
        assert int(requests.get(f"{server.url}/teardown-count").text) > len(texts)
        assert requests.get(f"{server.url}/teapot").text == "handled"


def post_text(app, **options):
    return app.test_client().post("/classify/text", json={"text": "wonderful"}, **options)


def test_flask_limiter_limits_each_view(app):
    limiter = Limiter(
        lambda: "client",
        app=app,
        default_limits=["1/day"],
        storage_uri="memory://",
        headers_enabled=True,
    )
    app.view_functions["classify_text"] = limiter.limit("2/day")(
        app.view_functions["classify_text"]
    )
    limiter.exempt(app.view_functions["healthz"])
    client = app.test_client()
    assert [client.get("/models").status_code for _ in range(2)] == [200, 429]
    assert [client.get("/healthz").status_code for _ in range(2)] == [200, 200]
    assert [post_text(app).status_code for _ in range(2)] == [200, 200]
    response = post_text(app)
    assert response.json["code"] == "too_many_requests"
    assert int(response.headers["Retry-After"]) > 1


def test_abort_in_hook_gives_a_problem_document(app):
    app.before_request(lambda: flask.abort(int(flask.request.args["status"]), "No such tenant."))
    for status, code in (403, "forbidden"), (404, "not_found"), (503, "service_unavailable"):
        response = post_text(app, query_string={"status": status})
        assert (response.status_code, response.content_type) == (status, "application/problem+json")
        assert (response.json["code"], response.json["detail"]) == (code, "No such tenant.")


def test_after_this_request_and_session_work_without_hooks(app):
    classify_text = app.view_functions["classify_text"]

    def view_with_callback():
        flask.after_this_request(lambda response: response.set_cookie("a", "1") or response)
        return classify_text()

    def view_with_session():
        flask.session["user"] = "a"
        return classify_text()

    app.view_functions["classify_text"] = view_with_callback
    assert post_text(app).headers["Set-Cookie"].startswith("a=1")
    app.view_functions["classify_text"] = view_with_session
    app.secret_key = "secret"
    assert post_text(app).headers["Set-Cookie"].startswith("session=")


@pytest.mark.parametrize("has_hooks", [False, True])
def test_request_class_response_class_and_max_content_length_apply(app, has_hooks):
    class CustomRequest(flask.Request):
        def __init__(self, environ, populate_request=True, shallow=False):
            super().__init__(environ, populate_request, shallow)
            seen_paths.append(self.path)

    class CustomResponse(flask.Response):
        def get_wsgi_headers(self, environ):
            return super().get_wsgi_headers(environ) | {"X-Custom": "1"}

    seen_paths = []
    app.request_class = CustomRequest
    app.response_class = CustomResponse
    if has_hooks:
        add_hooks(app)
    response = app.test_client().post("/classify/text", data={"text": "awful"})
    assert (response.json["label"], response.headers["X-Custom"]) == ("negative", "1")
    assert seen_paths == ["/classify/text"]
    app.config["MAX_CONTENT_LENGTH"] = 10
    assert "limit of 10 bytes" in post_text(app).json["detail"]


def test_job_is_freed_with_its_response(app):
    jobs = []
    app.teardown_request(lambda _: jobs.append(weakref.ref(flask.request.environ[keys.JOB])))
    gc.disable()
    try:
        response = post_text(app, query_string="feature_maps")  # it still holds the environ
        assert response.json["feature_maps"]
        assert jobs[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("module", "name"), [(metrics, "get_series"), (logs, "log_requests")])
def test_failing_metrics_or_logs_do_not_fail_a_request(app, monkeypatch, module, name):
    def raise_error(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(module, name, raise_error)
    assert post_text(app).json["label"] == "positive"
    assert not metrics.pending_observations


def test_v2_root_accepts_a_trailing_slash(app):
    assert app.test_client().get("/v2/").json == app.test_client().get("/v2").json


def test_lone_surrogate_fails_only_its_own_text(app):
    client = app.test_client()
    body = json.dumps({"texts": ["wonderful 😍", "nice \ud83d", "awful"]})
    first, second, third = client.post("/classify/text", data=body).json["results"]
    assert (first["label"], third["label"]) == ("positive", "negative")
    assert "surrogate" in second["error"]["detail"]
    for name in "model", "format", "crop", "feature_maps", "\ud83d":
        body = json.dumps({"text": "a", name: "\ud83d"})
        assert client.post("/classify/text", data=body).status_code == 422


def test_service_error_can_be_pickled():
    error = InvalidError("empty_text", "The text is empty.")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.to_problem()) == (InvalidError, error.to_problem())


def test_importing_classifier_keeps_the_opencv_thread_count():
    code = "import cv2; cv2.setNumThreads(3); import service.local; print(cv2.getNumThreads())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"3"


def test_importing_client_does_not_modify_environment():
    code = "import os; e = dict(os.environ); import service.client; assert e == dict(os.environ)"
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", code], env={}, cwd=root).returncode == 0
