"""Image classification, by LeNet or by a backbone."""

from functools import partial
from math import inf
from typing import cast

import numpy as np

from service.preprocessing.decoding.headers import estimate_decode_seconds, parse_simple_header
from service.preprocessing.numerals import DIGITS
from service.preprocessing.specs import ImageSpec
from service.preprocessing.transforms import ModelInput
from service.preprocessing.transforms.image import SEGMENTERS, ImageTransform, load_photo
from service.runtime.arrays import Array, Box, round_for_json
from service.schemas import ImageExplanation, Options, Prediction, Region, UncertainReason
from service.store.version import ModelArtifacts
from service.tasks.base import Forward, Task

NUMBER_MODEL = "numbers"  # suggested when a digit classifier detects several characters
PATCH_SIDE = 2  # pixels; larger occlusion patches misattribute more often


def _get_region(prepared: ModelInput) -> Region:
    left, top, width, height = cast(Box, prepared.box)
    return {"left": left, "top": top, "width": width, "height": height}


class ImageTask(Task):
    def __init__(self, artifacts: ModelArtifacts) -> None:
        super().__init__(artifacts)
        self._spec = cast(ImageSpec, artifacts.manifest.preprocessing)
        self._input_shape = cast(tuple[int, int, int], self.architecture.input_shape)
        channels, _, width = self._input_shape
        self._transform = ImageTransform(self._spec, channels)
        self.decode = self._transform.decode
        self.prepare = self._transform.prepare
        self._forward_seconds = self.architecture.estimate_seconds(width)

    def estimate_seconds(self, item: bytes) -> float:
        header = parse_simple_header(item)
        return estimate_decode_seconds(item, header) + self._forward_seconds if header else inf

    def build_prediction(
        self, probabilities: dict[str, float], reason: UncertainReason | None, options: Options
    ) -> Prediction:
        prediction = super().build_prediction(probabilities, reason, options)
        if reason == "several_marks" and self._spec.kind == "sign" and self.labels == list(DIGITS):
            prediction["suggested_model"] = NUMBER_MODEL
        return prediction

    def make_probe_inputs(self, rng: np.random.Generator) -> list[Array]:
        return list(rng.random((8, *self._input_shape), np.float32))

    def explain(
        self, item: bytes, prepared: ModelInput, layers: dict[str, Array], forward: Forward
    ) -> ImageExplanation:
        """Occlude one patch at a time, and report the drop in the predicted label's log-odds."""
        image = prepared.array
        is_segmented = self._spec.kind in SEGMENTERS
        baseline = self._transform.background if is_segmented else image.mean((1, 2), keepdims=True)
        rows, columns = np.indices(image.shape[1:], np.int16) // PATCH_SIDE
        patch_ids = rows * image.shape[2] + columns  # for each pixel
        occluded_ids = np.unique(patch_ids[(image != baseline).any(0)])
        occluded = np.where(occluded_ids[:, None, None, None] == patch_ids, baseline, image)
        logits = np.array([row[0] for row in forward([image, *occluded])])
        label = logits[0].argmax()
        log_odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, 1), 1)
        drops = np.zeros(patch_ids.size, np.float32)
        drops[occluded_ids] = log_odds[0] - log_odds[1:]
        return {
            "input": round_for_json(image),
            "box": _get_region(prepared),
            "saliency": round_for_json(drops[patch_ids]),
        }


class PhotoTask(Task):
    def __init__(self, artifacts: ModelArtifacts) -> None:
        super().__init__(artifacts)
        self._weight = artifacts.weights["head.output.weight"]
        self._centre = artifacts.weights["head.centre"]
        self._input_shape = cast(tuple[int, int, int], self.architecture.input_shape)
        # With the last stage among the outputs, `explain` needs no second forward pass.
        self.output_names.append(self.architecture.describe_layers()[-3]["layer"])
        self.decode = partial(load_photo, self._input_shape[-1])  # resizes too, to bound memory
        self.prepare = lambda prepared: prepared

    def estimate_seconds(self, item: bytes) -> float:
        return inf  # so that a photo never runs on the event loop

    def make_probe_inputs(self, rng: np.random.Generator) -> list[Array]:
        return list(rng.integers(256, size=(3, *self._input_shape), dtype=np.uint8))

    def explain(
        self, item: bytes, prepared: ModelInput, layers: dict[str, Array], forward: Forward
    ) -> ImageExplanation:
        """Return a class activation map. Its mean is the label's logit less the others' mean."""
        label = layers["output"].argmax()
        direction = self._weight[label] - np.delete(self._weight, label, 0).mean(0)
        features = layers[self.output_names[-1]].transpose(1, 2, 0) - self._centre
        norm = max(np.linalg.norm(features.mean((0, 1))), 1e-12)
        saliency = features @ direction / (norm * self.calibration.temperature)
        return {"box": _get_region(prepared), "saliency": round_for_json(saliency)}
