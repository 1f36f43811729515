import fcntl
import os
import shutil
import sys
from functools import cache

import numpy as np
import pytest
import requests
from click.testing import CliRunner
from hypothesis import settings

from benchmarks.photo_samples import save_backbone, save_photos
from benchmarks.servers import ROOT, Replica
from service.models.lenet.config import LeNetConfig
from service.models.textcnn.config import TextCNNConfig
from service.preprocessing.specs import ImageSpec, TextSpec
from service.store.catalog import Store
from service.store.version import Manifest

os.environ["CONVSERVE_TEACHER"] = "none"  # no test downloads a model
os.environ["CONVSERVE_BACKBONE"] = "none"
os.environ["OMP_NUM_THREADS"] = "1"  # the test models are tiny, and servers share the cores
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

TOKENS = ["<pad>", "<unk>", "i", "like", "this", "movie", "very", "much", "!", "good", "bad"]
TINY = {
    "max": LeNetConfig(),
    "average": LeNetConfig(pooling="average", channels=3, classes=3),
    "sum": LeNetConfig(pooling="sum", classes=4),
    "textbook": TextCNNConfig(vocabulary_size=len(TOKENS), embedding_size=5, filters=2),
    "hidden": TextCNNConfig(
        vocabulary_size=len(TOKENS), embedding_size=50, widths=(3,), filters=16, hidden=50
    ),
    "gated": TextCNNConfig(
        vocabulary_size=len(TOKENS), embedding_size=6, filters=12, passage=5, gate=True, mean=True
    ),
}


def cache_onnx_registry():
    """torch rebuilds its operator registry for every export, which takes over half of the time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    if not hasattr(ONNXRegistry.from_torchlib, "cache_info"):
        ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


@pytest.fixture(scope="module", autouse=True)
def _fast_onnx_export():
    if "torch" in sys.modules:  # a run that needs no torch must not import it
        cache_onnx_registry()


def publish_tiny_models(store):
    # Imported here, so that tests without this store do not pay for importing torch.
    import torch

    from service.export.publish import TrainingResult, publish_model
    from service.models.textcnn.module import quantise_weights

    cache_onnx_registry()
    torch.manual_seed(0)
    for name, config in TINY.items():
        module = config.build_module().eval()
        is_text = config.task == "text"
        for parameter in module.parameters():
            parameter.data *= 2  # so that the probabilities are far from uniform
        if name == "gated":
            config = quantise_weights(module, config)
        manifest = Manifest(
            architecture=config,
            labels=[f"<b>{index}</b>" for index in range(config.classes)],
            preprocessing=TextSpec() if is_text else ImageSpec(kind="resize"),
        )
        publish_model(store, name, TrainingResult(module, manifest, TOKENS if is_text else []))


@pytest.fixture(scope="session")
def tiny_store(tmp_path_factory):
    """A read-only store of the `TINY` models with random weights, exported once per test run."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent  # shared by all workers
    root = run_directory / "tiny"
    with (run_directory / "tiny.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not root.exists():
            staging_directory = tmp_path_factory.mktemp("tiny-staging")
            publish_tiny_models(Store(staging_directory))
            staging_directory.rename(root)
    return Store(root)


@pytest.fixture(scope="session")
def photo_store(tmp_path_factory, convserve):
    """A read-only store with `colours`, a photo model on a tiny, quantised, random backbone."""
    root = tmp_path_factory.mktemp("photos")
    data = save_photos(root / "data", np.random.default_rng(0))
    flags = "--backbone", save_backbone(root / "backbone"), "--store", root / "store"
    convserve("train", "image", data, "--name", "colours", *flags)
    return Store(root / "store")


@pytest.fixture
def store(tiny_store, tmp_path):
    return Store(shutil.copytree(tiny_store.root, tmp_path / "store"))


@pytest.fixture(scope="session")
def server(tiny_store):
    with Replica(store=tiny_store.root) as replica:
        yield replica


@pytest.fixture(scope="session")
def image(server):
    """POST to /classify/image."""
    return lambda data=None, **options: requests.post(
        f"{server.url}/classify/image", data, **options
    )


@pytest.fixture(scope="session")
def text(server):
    """POST to /classify/text."""
    return lambda data=None, **options: requests.post(
        f"{server.url}/classify/text", data, **options
    )


@pytest.fixture(scope="session")
def seven():
    return (ROOT / "examples/seven.png").read_bytes()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def convserve():
    """Run a CLI command in this process, and assert its exit status."""
    from service.cli.main import main

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command
