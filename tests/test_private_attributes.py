"""Each use of another library's private attributes has a test here, which fails if they change."""

import gc

import flask
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram

from service import metrics
from service.api.lazy_flask import LazyFlask
from service.api.state import get_current_request
from service.preprocessing.segmentation import unet
from service.runtime import sessions


def list_samples(histogram):
    samples = histogram.collect()[0].samples
    return [(s.name, s.labels, s.value) for s in samples if s.name != "h_created"]


@given(st.lists(st.integers(0, 5)))
def test_observe_all_matches_repeated_observe(values):
    bulk, single = (Histogram("h", "", buckets=(1, 2, 4), registry=None) for _ in range(2))
    metrics.observe_values(bulk, values)
    for value in values:
        single.observe(value)
    assert list_samples(bulk) == list_samples(single)


def test_session_retains_no_copy_of_its_graph():
    graph = unet.INK_GRAPH.read_bytes()
    session = sessions.open_session(graph)
    assert not any(value is graph for value in gc.get_referents(vars(session)))


def test_flask_sees_the_pushed_application_context():
    app = LazyFlask(__name__)
    with app.app_context():
        flask.g.name = "outer"
        with app.app_context():
            assert (flask.current_app.name, "name" in flask.g) == (app.name, False)
        assert flask.g.name == "outer"
    assert not flask.has_app_context()


def test_get_current_request_unwraps_the_proxy():
    with LazyFlask(__name__).test_request_context() as context:
        assert get_current_request() is context.request
