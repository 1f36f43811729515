from functools import partial

import pytest

from service.export import publish
from service.inference import model
from service.inference.engines.torch_engine import TorchEngine
from service.local import Classifier
from service.store.catalog import Store
from service.store.version import read_artifacts
from service.training import splits


@pytest.fixture(autouse=True)
def disable_teacher(monkeypatch):
    monkeypatch.setenv("CONVSERVE_TEACHER", "none")


@pytest.fixture
def skip_export(monkeypatch):
    """Publish weights without a graph, and serve them with the torch engine.

    An ONNX export takes longer than these trainings, so only one test of each graph runs it.
    """
    monkeypatch.setattr(publish, "build_artifacts", publish.TrainingResult.to_artifacts)
    monkeypatch.setattr(model, "OnnxEngine", partial(TorchEngine, device="cpu"))


@pytest.fixture
def use_two_folds(monkeypatch):
    """Train three networks in place of six, where the calibration is not under test."""
    monkeypatch.setattr(splits, "FOLD_COUNT", 2)


@pytest.fixture
def store_root(tmp_path):
    return tmp_path / "new/store"


@pytest.fixture
def train_model(convserve, store_root):
    def run_command(kind, data, *flags, status=0):
        destination = "--name", "mine", "--store", store_root
        return convserve("train", kind, data, *destination, *flags, status=status)

    return run_command


@pytest.fixture
def classify_items(store_root):
    return lambda *items: list(Classifier("mine", store=store_root).classify_all(items))


@pytest.fixture
def read_model(store_root):
    """Read the newest version, even if it is held."""
    return lambda: read_artifacts([*Store(store_root).list_versions("mine").values()][-1])


@pytest.fixture
def evaluate_model(convserve, store_root):
    return lambda *args: convserve("evaluate", "mine", *args, "--store", store_root).stdout
