"""A factory for `--app`, with a hook and with routes that expose the worker's state."""

import gc
import threading

from flask import request

from service.api import middleware
from service.api.lazy_flask import LazyResponse
from service.inference.job import Job
from service.server.connection import Exchange
from service.wsgi import create_app


def create_custom_app():
    app = create_app()
    scheduler = app.service.scheduler
    is_unblocked = threading.Event()

    @app.after_request
    def add_header(response):
        response.headers["X-Custom"] = request.args.get("header", "added")
        return response

    @app.get("/block")
    def block_thread():
        is_unblocked.clear()
        return str(scheduler.offload_work(is_unblocked.wait))

    @app.get("/unblock")
    def unblock_thread():
        is_unblocked.set()
        return ""

    @app.get("/large")
    def get_large_response():
        return LazyResponse(bytes(2**20), {})

    @app.get("/state")
    def get_state():
        objects = gc.get_objects()
        return {
            "is_busy": scheduler.get_busy_seconds() > 0,
            "job_count": sum(isinstance(value, Job) for value in objects),
            "exchange_count": sum(isinstance(value, Exchange) for value in objects),
        }

    @app.get("/fail-once")
    def fail_next_iteration():
        update_counters = middleware.update_counters

        def raise_error():
            middleware.update_counters = update_counters
            raise OSError(24, "Too many open files")

        middleware.update_counters = raise_error
        return ""

    def deny_path(environ, start_response):
        """A middleware that copies `environ`, and sends no Content-Length of its own."""
        if environ["PATH_INFO"] != "/denied":
            return wsgi_app(environ.copy(), start_response)
        start_response("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"denied"]

    wsgi_app = app.wsgi_app
    app.wsgi_app = deny_path
    return app
