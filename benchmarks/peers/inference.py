"""Preprocessing, forward pass and response formatting, shared by all peer servers."""

import io
import os
from base64 import b64decode
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from service.inference.engines.onnx_engine import Engine, OnnxEngine
from service.preprocessing.limits import Limits
from service.runtime.arrays import Array
from service.schemas import Options
from service.store.catalog import Store
from service.store.version import ModelArtifacts, read_artifacts
from service.tasks import create_task

Json = dict[str, Any]
type Forward = Callable[[Sequence[Array]], Array]  # model inputs to logits, one row per item


def make_eager_forward(artifacts: ModelArtifacts, device: str = "cpu") -> Forward:
    # Imported here so that the ONNX Runtime peer's memory and startup time exclude torch.
    import torch

    from service.models.textcnn.module import TextCNN

    torch.set_num_threads(1)
    module = artifacts.manifest.architecture.build_module().eval()
    module.load_state_dict({name: torch.tensor(array) for name, array in artifacts.weights.items()})
    module.to(device)

    @torch.inference_mode()
    def compute_logits(items: Sequence[Array]) -> Array:
        if len(items) == 1 or not isinstance(module, TextCNN):
            batch = torch.from_numpy(np.stack(items))
        else:
            sequences = [torch.from_numpy(item) for item in items]
            batch = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1)
        return np.asarray(module(batch.to(device))["output"].cpu())

    return compute_logits


def make_engine_forward(engine: Engine) -> Forward:
    return lambda items: np.array([outputs[0] for outputs in engine.forward(items)])


class PeerModel:
    """A shipped model on eager torch, or on ONNX Runtime if PEER_ENGINE is `onnx`."""

    def __init__(self, name: str) -> None:
        artifacts = read_artifacts(Store().locate_version(name))
        self._manifest = artifacts.manifest
        self._task = create_task(artifacts)
        if os.environ.get("PEER_ENGINE") == "onnx":
            self._forward = make_engine_forward(OnnxEngine(artifacts))
        else:
            self._forward = make_eager_forward(artifacts)

    def classify_items(self, items: Sequence[bytes | str]) -> list[Json]:
        inputs = [self._task.prepare(self._task.decode(item, Limits())) for item in items]
        return self.classify_arrays([model_input.array for model_input in inputs])

    def read_number(self, file: bytes) -> Json:
        model_input = self._task.prepare(self._task.decode(file, Limits()))
        logits = self._forward([model_input.array])
        return dict(self._task.predict([*logits], model_input, Options()))

    def classify_arrays(self, arrays: Sequence[Array]) -> list[Json]:
        labels = self._manifest.labels
        exponentials = np.exp(self._forward(arrays) / self._manifest.calibration.temperature)
        probabilities = exponentials / exponentials.sum(1, keepdims=True)
        return [
            {"label": labels[index], "probabilities": dict(zip(labels, row, strict=True))}
            for index, row in zip(
                probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True
            )
        ]


class PeerModels:
    def __init__(self) -> None:
        self.digits = PeerModel("digits")
        self.sentiment = PeerModel("sentiment")
        self.numbers = PeerModel("numbers")

    def classify_json(self, body: Json) -> Json:
        if "text" in body:
            return self.sentiment.classify_items([body["text"]])[0]
        if body.get("model") == "numbers":
            return self.numbers.read_number(b64decode(body["image"]))
        if "texts" in body:
            return {"results": self.sentiment.classify_items(body["texts"])}
        return {"results": self.digits.classify_items([b64decode(file) for file in body["images"]])}

    def classify_with_full_decode(self, file: bytes) -> Json:
        """Decode at full resolution and resize, the usual torchvision pipeline.

        It does not locate the digit, so only its latency is compared.
        """
        from torchvision import transforms

        steps = [transforms.Grayscale(), transforms.Resize((32, 32)), transforms.ToTensor()]
        image = Image.open(io.BytesIO(file)).convert("RGB")
        return self.digits.classify_arrays([transforms.Compose(steps)(image).numpy()])[0]
