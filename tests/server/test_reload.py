import shutil

import pytest
import requests

from benchmarks.servers import Replica, wait_until


@pytest.fixture
def replica(store):
    with Replica(store=store.root, reload_seconds=0.05) as server:
        yield server


def classify_text(server, **options):
    body = {"text": "good", "model": "textbook", **options}
    return requests.post(f"{server.url}/classify/text", json=body).json()


def test_added_pinned_and_removed_versions_are_reloaded(replica, store, convserve):
    first = classify_text(replica)
    shutil.copytree(store.locate_version("hidden"), store.root / "textbook/2")
    wait_until(lambda: classify_text(replica)["version"] == 2)
    assert (
        classify_text(replica)["probabilities"]
        == classify_text(replica, model="hidden")["probabilities"]
    )
    assert classify_text(replica, version=1) == first
    convserve("models", "activate", "textbook", 1, "--store", store.root)
    wait_until(lambda: classify_text(replica) == first)
    shutil.rmtree(store.root / "textbook/1")
    wait_until(lambda: classify_text(replica)["version"] == 2)
    shutil.rmtree(store.root / "textbook")
    wait_until(lambda: classify_text(replica).get("code") == "unknown_model")


def test_partially_copied_version_loads_once_complete(replica, store):
    partial_copy = shutil.copytree(store.locate_version("hidden"), store.root / "textbook/.copy")
    (partial_copy / "graph.onnx").write_bytes(b"")
    directory = partial_copy.rename(partial_copy.with_name("2"))
    wait_until(lambda: replica.read_events("version refused"))
    assert classify_text(replica)["version"] == 1
    assert classify_text(replica, version=2)["code"] == "broken_version"
    (line,) = replica.read_events("version refused")
    assert "graph.onnx" in line["reason"]
    failures = 'convserve_reload_failures_total{model="textbook"} 1.0'
    assert failures in requests.get(f"{replica.url}/metrics").text
    shutil.copy(store.locate_version("hidden") / "graph.onnx", directory)
    wait_until(lambda: classify_text(replica)["version"] == 2)
