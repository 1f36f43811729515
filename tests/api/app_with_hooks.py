"""`convserve`, with hooks and views added to its application as an extension would add them."""

import json

from flask import abort, g, request, url_for


def add_hooks(app):
    teardowns = []

    @app.before_request
    def store_request_state():
        g.is_new = "name" not in g
        g.name = request.headers.get("X-Name")
        g.form = request.form

    @app.after_request
    def report_request_state(response):
        observed = {"name": g.name, "is_new": g.is_new, "args": request.args, "form": g.get("form")}
        observed.update(url=request.url, client=request.remote_addr, models=url_for("models"))
        response.headers["X-Observed"] = json.dumps(observed)
        return response

    app.teardown_request(teardowns.append)
    app.add_url_rule("/teardown-count", "teardowns", lambda: iter(str(len(teardowns))))
    app.add_url_rule("/teapot", "teapot", lambda: abort(418))
    app.register_error_handler(418, lambda _: "handled")
    return app


if __name__ == "__main__":
    from service import wsgi
    from service.cli.main import main

    create_app = wsgi.create_app
    wsgi.create_app = lambda *args: add_hooks(create_app(*args))
    main()
