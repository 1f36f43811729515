import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from benchmarks.servers import ROOT
from service.export.checkpoint.vocabulary import remap_vocabulary
from service.preprocessing.tokenizer import Vocabulary
from service.store.catalog import Store

TOKENS = ["[PAD]", "[UNK]", "good", "bad", "film"]


class ExternalTextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(len(TOKENS), 50)
        self.conv = nn.Conv2d(1, 16, (3, 50))
        self.head = nn.Sequential(nn.Linear(16, 50), nn.ReLU(), nn.Linear(50, 2))

    def forward(self, ids):
        return self.head(self.conv(self.embed(ids)[None]).relu().amax((1, 2)))


@pytest.fixture
def run_import(convserve, tmp_path):
    (tmp_path / "tokens.txt").write_text(" \r\n".join(TOKENS))

    def run_command(file, *flags, status=0):
        destination = "--name", "imported", "--store", tmp_path
        return convserve("models", "import", tmp_path / file, *destination, *flags, status=status)

    return run_command


def predict_probabilities(convserve, store, item):
    line = convserve("predict", "imported", item, "--store", store, "--version", 1, "--json").stdout
    return [probability for _, probability in sorted(json.loads(line)["probabilities"].items())]


def test_a_textcnn_with_conv2d_kernels_matches_the_original_module(run_import, convserve, tmp_path):
    module = ExternalTextCNN().requires_grad_(False)
    torch.save({"state_dict": module.state_dict(), "epoch": 3}, tmp_path / "net.pt")
    flags = "--vocabulary", tmp_path / "tokens.txt", "--activation", "relu", "--pooling", "max"
    assert "not active" not in run_import("net.pt", "--labels", "a,b", *flags).stderr
    expected = module(torch.tensor([2, 1, 3, 4])).softmax(0)
    np.testing.assert_allclose(
        predict_probabilities(convserve, tmp_path, "Good or bad film"), expected, 0, 1e-4
    )


@pytest.mark.parametrize(
    ("tokens", "special_tokens", "expected_rows"),
    [
        (["good", "bad", "pad", "<UNK>", "<PAD>"], (None, None), [0, 3, 4]),
        (["<unk>", "<pad>", "good", "bad", "film"], (None, None), [2, 0, 1]),
        (["good", "bad", "film", "<unk>", "plot"], (None, None), [0, 3, 0]),
        (["a", "?", "good", "#", "b"], ("#", "?"), [2, 1, 3]),
    ],
)
def test_remapping_preserves_the_special_rows(tokens, special_tokens, expected_rows):
    remapped, rows, _ = remap_vocabulary(tokens, *special_tokens, split_on_spaces=False)
    ids, _ = Vocabulary(remapped).encode_words(["good", "zebra"])
    assert [rows[index] for index in [*ids, 0]] == expected_rows


def test_padding_in_the_last_row_matches_the_original_module(run_import, convserve, tmp_path):
    module = ExternalTextCNN().requires_grad_(False)
    torch.save({"module": module.state_dict(), "best": 0.9}, tmp_path / "net.pt")
    (tmp_path / "v.json").write_text('{"good": 0, "bad": 1, "film": 2, "<UNK>": 3, "<PAD>": 4}')
    stderr = run_import("net.pt", "--labels", "a,b", "--vocabulary", tmp_path / "v.json").stderr
    assert "Assuming that row 4, '<PAD>', is padding" in stderr
    expected = module(torch.tensor([0, 3, 4])).softmax(0)
    np.testing.assert_allclose(
        predict_probabilities(convserve, tmp_path, "good zebra"), expected, 0, 1e-4
    )


def test_check_rejects_an_incorrect_activation_and_label_order(
    run_import, convserve, tmp_path, rng
):
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 2)),
    ).requires_grad_(False)
    images = rng.integers(256, size=(60, 32, 32), dtype=np.uint8)
    inputs = torch.tensor(images)[:, None] / 255
    module[-1].weight *= 100
    module[-1].bias -= module(inputs).mean(0)  # so that both classes occur
    for index, (pixels, logits) in enumerate(zip(images, module(inputs), strict=True)):
        (directory := tmp_path / "data" / "ab"[logits.argmax()]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    torch.save(module.state_dict(), tmp_path / "net.pt")
    check_flags = "net.pt", "--check", tmp_path / "data"
    stderr = run_import(*check_flags, "--labels", "a,b", status=1).stderr
    assert "Assuming that the activation is relu" in stderr
    assert "With --activation tanh --pooling max the accuracy is 100.00%" in stderr
    stderr = run_import(*check_flags, "--labels", "b,a", "--activation", "tanh", status=1).stderr
    assert "order of --labels" in stderr
    assert not (tmp_path / "imported").exists()
    result = run_import(*check_flags, "--labels", "a,b", "--activation", "tanh")
    assert "100.00% on 60" in result.stdout
    assert "the activation is" not in result.stderr
    assert "not active" not in result.stderr
    expected = module(inputs)[-1].softmax(0)
    np.testing.assert_allclose(
        predict_probabilities(convserve, tmp_path, directory / "59.png"), expected, 0, 1e-3
    )


def test_an_invalid_file_gives_its_cause(run_import, tmp_path):
    weights = ExternalTextCNN().state_dict()
    torch.save({"teacher": weights, "student": weights, "step": 3}, tmp_path / "net.pt")
    (tmp_path / "vocab.bin").write_bytes(pickle.dumps(TOKENS))
    (tmp_path / "counts.txt").write_text("".join(f"{token} 12\n" for token in TOKENS))

    def get_error_message(vocabulary, *flags):
        flags = "--labels", "a,b", "--vocabulary", tmp_path / vocabulary, *flags
        return run_import("net.pt", *flags, status=1).stderr

    assert "keys 'teacher', 'student', 'step'. Choose" in get_error_message("tokens.txt")
    assert "is a pickle" in get_error_message("vocab.bin")
    assert "can never be matched" in get_error_message("counts.txt", "--key", "student")


def test_a_padded_lenet_matches_the_original_module(run_import, convserve, tmp_path):
    module = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(0)),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 3)),
    ).requires_grad_(False)
    module[-1].weight *= 50
    weights = {
        f"{99 - int(name.partition('.')[0])}.{name}": tensor
        for name, tensor in module.state_dict().items()
    }
    safetensors.torch.save_file(weights, tmp_path / "net.safetensors")  # names in reverse order
    input_flags = "--size", 28, "--mean", 0.13, "--std", 0.31, "--margin", "zero"
    result = run_import(
        "net.safetensors", "--labels", "a,b,c", "--pooling", "average", *input_flags
    )
    assert "not active. Its activation or pooling was only guessed" in result.stderr
    assert Store(tmp_path).list_candidates("imported") == []
    seven = ROOT / "examples/seven.png"
    pixels = torch.tensor(np.array(Image.open(seven)))[None] / 255
    expected = module((pixels - 0.13) / 0.31).softmax(0)
    np.testing.assert_allclose(predict_probabilities(convserve, tmp_path, seven), expected, 0, 1e-4)


def test_a_shape_mismatch_and_a_pickled_module_are_rejected(run_import, tmp_path):
    flags = "--vocabulary", tmp_path / "tokens.txt"
    torch.save(ExternalTextCNN().state_dict(), tmp_path / "net.pt")
    message = run_import("net.pt", "--labels", "a,b,c", *flags, status=1).stderr
    assert "head.2.weight has the shape (2, 50), and output.weight needs (3, 50)" in message
    torch.save(nn.Linear(1, 1), tmp_path / "pickled.pt")
    assert "can run code" in run_import("pickled.pt", "--labels", "a,b", status=1).stderr
