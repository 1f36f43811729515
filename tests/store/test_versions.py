from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace

import numpy as np
import onnx
import pytest
import safetensors.numpy

from service.errors import InvalidError
from service.export.publish import MIN_SHARED_BYTES
from service.inference.model import Model
from service.store.catalog import SHIPPED_STORE
from service.store.version import ModelArtifacts, read_artifacts


@pytest.mark.parametrize("name", ["max", "hidden"])
def test_a_new_version_stores_its_weights_once(tiny_store, name):
    directory = tiny_store.locate_version(name)
    graph = onnx.load(directory / "graph.onnx", load_external_data=False)
    assert max(len(tensor.raw_data) for tensor in graph.graph.initializer) < MIN_SHARED_BYTES
    onnx.checker.check_model(directory / "graph.onnx")  # other tools find the weights beside it


def test_the_shipped_store_is_small_and_has_cards():
    assert sum(path.stat().st_size for path in SHIPPED_STORE.rglob("*")) < 35e6
    versions = [path for path in SHIPPED_STORE.glob("*/*") if path.is_dir()]
    assert len(versions) >= 6
    assert [path for path in versions if not (path / "README.md").is_file()] == []


def corrupt_artifacts(artifacts, defect):
    if defect == "weights":
        weights = {**artifacts.weights, "output.bias": np.full(2, np.nan)}
        return replace(artifacts, weights_file=safetensors.numpy.save(weights))
    if defect == "vocabulary":
        return replace(artifacts, vocabulary=artifacts.vocabulary[:-1])
    if defect == "format":
        return replace(artifacts, manifest=artifacts.manifest.model_copy(update={"format": 99}))
    return replace(artifacts, graph=b"no graph")


@pytest.mark.parametrize(
    ("defect", "message"),
    [("weights", "NaN"), ("vocabulary", "11 tokens"), ("format", "format 99"), ("graph", "ONNX")],
)
def test_an_inconsistent_version_is_rejected(store, defect, message):
    artifacts = read_artifacts(store.locate_version("textbook"))
    store.publish_version("corrupt", corrupt_artifacts(artifacts, defect), "")
    with pytest.raises(InvalidError, match=message) as raised:
        Model(store.locate_version("corrupt"))
    assert raised.value.code == "broken_version"


def test_another_vocabulary_of_the_same_size_is_rejected(store):
    vocabulary = store.locate_version("textbook") / "vocabulary.txt"
    vocabulary.write_text(vocabulary.read_text().replace("good\nbad", "bad\ngood"))
    with pytest.raises(InvalidError, match=r"vocabulary\.txt does not match"):
        Model(vocabulary.parent)


def test_concurrent_publishes_get_distinct_versions(store):
    artifacts = read_artifacts(store.locate_version("textbook"))
    with ThreadPoolExecutor(8) as pool:
        versions = list(
            pool.map(lambda run: store.publish_version("raced", artifacts, str(run)), range(16))
        )
    cards = [
        (store.locate_version("raced", version) / "README.md").read_text() for version in versions
    ]
    assert cards == [str(run) for run in range(16)]


def test_an_interrupted_publish_leaves_no_files(store):
    class InterruptedArtifacts(ModelArtifacts):
        def write_files(self, directory, card):
            super().write_files(directory, card)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.publish_version(
            "textbook",
            InterruptedArtifacts(*astuple(read_artifacts(store.locate_version("textbook")))),
            "",
        )
    assert [path.name for path in (store.root / "textbook").iterdir()] == ["1"]


def test_a_users_version_of_a_shipped_model_goes_into_the_users_store(store):
    assert store.publish_version("digits", read_artifacts(store.locate_version("max")), "") == 3
    shipped = {version: SHIPPED_STORE / f"digits/{version}" for version in (1, 2)}
    assert store.list_versions("digits") == {**shipped, 3: store.root / "digits/3"}
    with pytest.raises(InvalidError, match="classifies images"):
        store.publish_version("digits", read_artifacts(store.locate_version("textbook")), "")
    with pytest.raises(InvalidError, match="Invalid model name"):
        store.check_writable("../digits")
