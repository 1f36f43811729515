import json


def test_list_show_and_activate(convserve, store):
    store.locate_version("hidden").rename(store.root / "textbook/2")

    def run_models(*arguments, status=0):
        return convserve("models", *arguments, "--store", store.root, status=status)

    def list_states():
        rows = json.loads(run_models("list", "--json").stdout)
        return [row["state"] for row in rows if row["name"] == "textbook"]

    assert list_states() == ["", "active"]
    run_models("activate", "textbook", 1)
    assert list_states() == ["pinned", ""]
    assert "conv4" in run_models("show", "textbook").stdout
    assert "1, 2" in run_models("activate", "textbook", 3, status=1).stderr
    run_models("activate", "textbook", "latest")
    assert list_states() == ["", "active"]
