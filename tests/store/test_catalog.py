from pathlib import Path

import pytest

from service.errors import NotFoundError
from service.store import catalog
from service.store.catalog import Store
from service.store.version import read_artifacts


@pytest.fixture
def make_store(tmp_path, monkeypatch):
    """Create a store from paths such as "user/m/2" and "user/m/2/HELD"."""
    monkeypatch.setattr(catalog, "SHIPPED_STORE", tmp_path / "shipped")

    def create_directories(*paths):
        for path in paths:
            (tmp_path / path).mkdir(parents=True)
        return Store(tmp_path / "user")

    return create_directories


def describe_candidates(store):
    return [f"{path.parent.parent.name} {path.name}" for path in store.list_candidates("m")]


def test_user_versions_take_precedence_over_shipped_versions(make_store):
    assert (
        describe_candidates(make_store("shipped/m/1", "shipped/m/2", "shipped/m/3"))[0]
        == "shipped 3"
    )
    store = make_store("user/m/2")
    assert describe_candidates(store) == ["user 2", "shipped 1"]
    assert store.locate_version("m") == store.locate_version("m", 2) == store.root / "m/2"
    assert store.locate_version("m", 1) == catalog.SHIPPED_STORE / "m/1"
    store.pin_version("m", 3)
    assert describe_candidates(store) == ["shipped 3", "user 2", "shipped 1"]


def test_a_held_version_is_skipped_until_it_is_pinned(make_store):
    store = make_store("user/m/1", "user/m/2")
    (store.root / "m/2/HELD").touch()
    assert describe_candidates(store) == ["user 1"]
    assert describe_candidates(make_store("user/m/3")) == ["user 3", "user 1"]
    store.pin_version("m", 2)
    assert describe_candidates(store) == ["user 2", "user 1"]
    store.pin_version("m", None)
    assert describe_candidates(store) == ["user 3", "user 2", "user 1"]


def test_a_version_and_its_hold_are_published_atomically(store, monkeypatch):
    rename = Path.rename
    observed_candidates = []

    def rename_and_record(source, target):
        rename(source, target)
        observed_candidates.append(store.list_candidates("new"))

    monkeypatch.setattr(Path, "rename", rename_and_record)
    store.publish_version(
        "new", read_artifacts(store.locate_version("textbook")), "", hold_reason="It is worse."
    )
    assert observed_candidates == [[]]
    assert store.locate_version("new", 1) == store.root / "new/1"
    with pytest.raises(NotFoundError, match="no active version"):
        store.locate_version("new")


@pytest.mark.parametrize(("directory", "unreadable"), [("user/x", "m"), ("user/m/1", "m/PINNED")])
def test_an_unreadable_path_raises_only_for_its_model(make_store, directory, unreadable):
    store = make_store(directory, "user/other/1")
    (store.root / unreadable).symlink_to(store.root / unreadable)  # chmod would not stop root
    assert store.list_names() == ["m", "other"]
    assert store.list_candidates("other") == [store.root / "other/1"]
    with pytest.raises(OSError, match="symbolic links"):
        store.list_candidates("m")


def test_a_corrupt_pin_does_not_activate_the_newest_version(make_store):
    store = make_store("user/m/1", "user/m/2")
    (store.root / "m/PINNED").write_text("v1")
    with pytest.raises(OSError, match="Not a version number"):
        store.list_candidates("m")
    assert store.list_names() == ["m"]
