import json
import shlex

import click
import onnx
import pytest
import safetensors.torch
from click.testing import CliRunner

from service.cli.publishing import publish_result
from service.errors import InvalidError
from service.evaluation.scoring import HeldOutPrediction
from service.export.publish import TrainingResult, build_artifacts
from service.store.version import read_artifacts


@pytest.fixture
def publish_version(store, monkeypatch):
    """Add a version to `textbook`, whose version 1 recorded 90% accuracy on 100 items."""
    path = store.locate_version("textbook") / "manifest.json"
    scores = {"validation_accuracy": 0.9, "validation_items": 100}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"scores": scores}))
    artifacts = read_artifacts(path.parent)
    labels = artifacts.manifest.labels
    # An export takes a second, and other tests cover it.
    monkeypatch.setattr("service.export.publish.build_artifacts", lambda _: artifacts)

    def run_command(*flags, accuracy=0.9, new_labels=labels, name="textbook"):
        held_out = []
        for index in range(100):
            is_incorrect = index >= 100 * accuracy
            predicted = labels[(index + is_incorrect) % 2]
            held_out.append(HeldOutPrediction("good", labels[index % 2], predicted))
        manifest = artifacts.manifest.model_copy(update={"labels": new_labels})
        module = manifest.architecture.build_module()
        result = TrainingResult(module, manifest, artifacts.vocabulary, held_out, ["good"])
        command = click.command("publish")(publish_result()(lambda: result))
        arguments = ["--name", name, "--store", str(store.root), *flags]
        invocation = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert invocation.exit_code == 0
        return invocation.stderr

    return run_command


def get_active_version(store):
    return int(store.locate_version("textbook").name)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"accuracy": 0.5}, "not significantly better than guessing"),
        ({"new_labels": ["<b>0</b>", "other"]}, "drops labels that version 1 has: '<b>1</b>'"),
    ],
)
def test_a_regression_is_held_until_the_printed_command_runs(
    publish_version, store, convserve, options, reason
):
    stderr = publish_version(**options)
    assert reason in stderr
    convserve("models", "activate", "textbook", "latest", "--store", store.root)
    assert get_active_version(store) == 1
    assert "held" in convserve("models", "list", "--store", store.root).stdout
    convserve(*shlex.split(stderr.rpartition("To activate it: convserve")[2]))
    assert get_active_version(store) == 2


def test_a_version_after_a_held_one_is_activated(publish_version, store):
    publish_version(accuracy=0.5)
    publish_version()
    assert get_active_version(store) == 3
    assert (store.locate_version("textbook") / "seen.bin").stat().st_size == 4


def test_flags_override_the_decision_and_only_activate_moves_a_pin(publish_version, store):
    publish_version("--no-activate")
    assert get_active_version(store) == 1
    publish_version("--activate", accuracy=0.5)
    assert get_active_version(store) == 3
    assert store.get_pinned_version("textbook") is None
    store.pin_version("textbook", 1)
    assert "Version 1 is pinned" in publish_version()
    assert get_active_version(store) == 1
    publish_version("--activate")
    assert store.get_pinned_version("textbook") == 5


def test_a_shipped_version_is_not_a_baseline(publish_version, store):
    publish_version(name="sentiment")
    assert store.is_user_version(store.locate_version("sentiment"))


@pytest.mark.parametrize("name", ["average", "textbook"])
def test_dynamic_axes_follow_the_input_shape(tiny_store, name):
    artifacts = read_artifacts(tiny_store.locate_version(name))
    (graph_input,) = onnx.load_from_string(artifacts.graph).graph.input
    shape = tuple(axis.dim_value or None for axis in graph_input.type.tensor_type.shape.dim)
    assert shape == (None, *artifacts.manifest.architecture.input_shape)


def test_a_graph_that_differs_from_torch_is_rejected(tiny_store):
    artifacts = read_artifacts(tiny_store.locate_version("hidden"))
    module = artifacts.manifest.architecture.build_module()
    module.load_state_dict(safetensors.torch.load(artifacts.weights_file))
    # The hook is traced into the graph, but the torch engine rebuilds the module without it.
    module.output.register_forward_hook(lambda _module, _inputs, logits: -logits)
    with pytest.raises(InvalidError) as raised:
        build_artifacts(TrainingResult(module, artifacts.manifest, artifacts.vocabulary))
    assert raised.value.code == "bad_export"
