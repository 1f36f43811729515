"""A store error in one model does not affect the others."""

import shutil

import pytest

from service.errors import InvalidError
from service.inference.registry import Registry


@pytest.fixture
def registry(store):
    return Registry(store, {"image": "max", "text": "textbook"})


def refresh_versions(registry, *names):
    registry.refresh_models()
    return [registry.active_models[name].version for name in names]


def test_version_of_another_kind_is_rejected(store, registry):
    for name in "max", "sum":
        shutil.copytree(store.locate_version("hidden"), store.root / name / "2")
    assert refresh_versions(registry, "max", "sum") == [1, 1]
    assert Registry(store, {"image": "max"}).active_models["max"].version == 1
    with pytest.raises(InvalidError, match="not of kind image"):
        Registry(store, {"image": "hidden"})


def test_unreadable_pin_or_directory_keeps_every_model_serving(store, registry):
    (store.root / "hidden/PINNED").mkdir()
    (store.root / "sum").rename(store.root / ".sum")
    (store.root / "sum").symlink_to("sum")  # a symlink loop is unreadable even for root
    shutil.copytree(store.locate_version("max"), store.root / "max/2")
    assert refresh_versions(registry, "hidden", "sum", "max") == [1, 1, 2]


def test_inactive_versions_are_bounded_by_bytes(store, registry, monkeypatch):
    for version in range(2, 8):
        shutil.copytree(store.locate_version("max", 1), store.root / f"max/{version}")
    registry.refresh_models()
    models = [registry.load_model("max", version) for version in range(1, 6)]
    assert [registry.get_loaded_model("max", version) for version in range(1, 6)] == models
    monkeypatch.setattr("service.inference.registry.MAX_INACTIVE_BYTES", 2 * models[0].size_bytes)
    registry.load_model("max", 6)
    assert [n for n in range(1, 7) if registry.get_loaded_model("max", n)] == [5, 6]


def test_rejected_version_is_retried_after_chmod(store, registry, monkeypatch):
    graph = shutil.copytree(store.locate_version("max"), store.root / "max/2") / "graph.onnx"
    read_bytes = type(graph).read_bytes

    def read_as_non_root(path):  # root would ignore the file mode
        if not path.stat().st_mode & 0o400:
            raise PermissionError(13, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(type(graph), "read_bytes", read_as_non_root)
    graph.chmod(0)
    assert refresh_versions(registry, "max") == [1]
    graph.chmod(0o644)
    assert refresh_versions(registry, "max") == [2]
