"""Number recognition: transcribe one line of digits with a CTC network."""

from functools import cache, partial
from itertools import pairwise, product
from math import inf
from typing import cast

import cv2
import numpy as np

from service.models.sliding_lenet.config import COLUMN_WIDTH
from service.preprocessing.decoding.headers import estimate_decode_seconds, parse_simple_header
from service.preprocessing.numerals import is_number
from service.preprocessing.pixels import binarise_image, make_blank_image_error
from service.preprocessing.segmentation.grey_line import convert_to_input
from service.preprocessing.segmentation.line_crop import MAX_CROP_HEIGHT, WIDTH_STEP, LineCrop
from service.preprocessing.specs import LineSpec
from service.preprocessing.transforms import ModelInput
from service.preprocessing.transforms.line import LineInput, LineTransform
from service.runtime.arrays import Array, Box, round_for_json
from service.runtime.sessions import open_session
from service.schemas import ImageExplanation, Options, Prediction, Region
from service.store.version import WEIGHTS_FILE, ModelArtifacts
from service.tasks.base import Forward, OutputRow, Task
from service.tasks.ctc_decoder import apply_format, compute_character_confidences, decode_logits

MAX_HYPOTHESES = 5  # hypotheses in a response
EMPTY_THRESHOLD = 0.7  # above this probability of an empty line, the image is rejected
OTHER_THRESHOLD = 0.5  # above this probability of non-numeric text, it is `unfamiliar`
SECONDS_PER_COLUMN = 1.8e-6  # of preprocessing and CTC decoding, for each pixel of line width
UNET_SECONDS = 8e-3  # to locate a line and read its views, which a crop of one field does not need
PATCH_HEIGHT = 8  # pixels occluded for an explanation
PATCH_WIDTH = 4
PATCH_SPACING = 64  # patches this far apart hardly interact, and are occluded together
MAX_HALF_WIDTH = 16  # of a character, in pixels of the line
INK_THRESHOLD = 0.45  # fraction of a character's peak
_RULING_KERNEL = np.ones((1, 2 * MAX_HALF_WIDTH + 9), np.uint8)  # wider than any character


class NumberTask(Task):
    min_length = WIDTH_STEP
    has_free_labels = True

    def __init__(self, artifacts: ModelArtifacts) -> None:
        super().__init__(artifacts)
        # Lazy: only a large image needs it, and an export creates the task before the graph.
        weights = {WEIGHTS_FILE: artifacts.weights_file}
        get_session = cache(partial(open_session, artifacts.graph, weights))

        def read_line(crop: LineCrop) -> tuple[str, float]:  # a method would be a reference cycle
            inputs = {"input": convert_to_input(crop.ink[None, None])}
            (logits,) = get_session().run(["output"], inputs)
            (best, *_), empty_probability, _ = decode_logits(logits[0, :, 0])
            return best.text, best.probability - empty_probability

        transform = LineTransform(cast(LineSpec, artifacts.manifest.preprocessing), read_line)
        self.decode = transform.load  # a line waits in less memory than its image
        self.prepare = lambda line: line
        self._column_shape = cast(tuple[int, int], self.architecture.input_shape[:-1])

    def estimate_seconds(self, item: bytes) -> float:
        if not (header := parse_simple_header(item)):
            return inf
        size = header.width, header.height
        width, height = size if header.orientation < 5 else size[::-1]  # 5 to 8 transpose
        line_width = round(self._column_shape[-1] * (1 + width / max(1, height)))
        seconds = estimate_decode_seconds(item, header) + UNET_SECONDS * (height > MAX_CROP_HEIGHT)
        seconds += line_width * SECONDS_PER_COLUMN
        return seconds + self.architecture.estimate_seconds(line_width)

    def make_probe_inputs(self, rng: np.random.Generator) -> list[Array]:
        widths = 64, 64, 24, 72, 400
        return [rng.random((*self._column_shape, width), np.float32) for width in widths]

    def predict(self, row: OutputRow, prepared: ModelInput, options: Options) -> Prediction:
        assert isinstance(prepared, LineInput)
        decoded = decode_logits(row[0][:, 0], self.calibration.temperature)
        reason = prepared.uncertain_reason
        if decoded.empty_probability > EMPTY_THRESHOLD and not reason:
            raise make_blank_image_error()
        hypotheses = decoded.hypotheses
        if decoded.other_probability > OTHER_THRESHOLD or not is_number(hypotheses[0].text):
            reason = reason or "unfamiliar"
        if options.format:
            hypotheses = apply_format(options.format, hypotheses, row[0][:, 0])
        if (best := hypotheses[0]) is not decoded.hypotheses[0]:
            reason = reason or "format_mismatch"
        top_k = hypotheses[:MAX_HYPOTHESES][: options.top_k]
        probabilities = {hypothesis.text: round(hypothesis.probability, 6) for hypothesis in top_k}
        prediction = self.build_prediction(probabilities, reason, options)
        centres = [COLUMN_WIDTH * column + COLUMN_WIDTH // 2 for column in best.columns]
        boxes = find_character_boxes(prepared.crop.ink, centres)
        characters = zip(best.text, compute_character_confidences(hypotheses), boxes, strict=True)
        prediction["characters"] = [
            {"label": label, "confidence": round(value, 6), "box": map_box_to_image(box, prepared)}
            for label, value, box in characters
        ]
        return prediction

    def explain(
        self, item: bytes, prepared: ModelInput, layers: dict[str, Array], forward: Forward
    ) -> ImageExplanation:
        """Occlude each patch, and report the drop in the log-odds of the characters near it."""
        assert isinstance(prepared, LineInput)
        image = prepared.array
        _, height, width = image.shape
        classes = layers["output"][:, 0].argmax(0)
        columns = np.flatnonzero(classes)  # class 0 is the CTC blank
        one_hot = np.eye(len(self.labels), dtype=bool)[classes[columns]]

        def compute_log_odds(array: Array) -> Array:
            logits = forward([array])[0][0][:, 0, columns].T
            other_logits = np.where(one_hot, -inf, logits)
            return np.asarray(logits[one_hot] - np.logaddexp.reduce(other_logits, 1))

        log_odds = compute_log_odds(image)
        saliency = np.zeros((height, width), np.float32)
        offsets = range(0, min(width, PATCH_SPACING), PATCH_WIDTH)
        for top, offset in product(range(0, height, PATCH_HEIGHT), offsets):
            rows = slice(top, top + PATCH_HEIGHT)
            occluded = image.copy()
            occluded[0, rows, (np.arange(width) - offset) % PATCH_SPACING < PATCH_WIDTH] = 0
            drops = log_odds - compute_log_odds(occluded)
            for left in range(offset, width, PATCH_SPACING):
                is_near = np.abs(columns * COLUMN_WIDTH - left) < PATCH_SPACING / 2
                saliency[rows, left : left + PATCH_WIDTH] = drops[is_near].sum()
        box = map_box_to_image((0, 0, width, height), prepared)
        return {"input": round_for_json(image), "box": box, "saliency": round_for_json(saliency)}


def find_character_boxes(ink: Array, centres: list[int]) -> list[Box]:
    """Split `ink` at the emptiest column between adjacent `centres`, and fit a box to each part."""
    if not centres:
        return []
    ordered = sorted(centres)  # a minus sign may be written last
    ink = cv2.morphologyEx(ink, cv2.MORPH_TOPHAT, _RULING_KERNEL)
    profile = cv2.reduce(ink, 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[0]
    cuts = [left + 1 + int(profile[left + 1 : right].argmin()) for left, right in pairwise(ordered)]
    boxes = {}
    for centre, (left, right) in zip(ordered, pairwise([0, *cuts, ink.shape[1]]), strict=True):
        left = max(left, centre - MAX_HALF_WIDTH)
        part = ink[:, left : min(right, centre + MAX_HALF_WIDTH)]
        threshold = cv2.minMaxLoc(part)[1] * INK_THRESHOLD - 0.5  # selects all of an empty part
        x, y, width, height = cv2.boundingRect(binarise_image(part, threshold))
        boxes[centre] = left + x, y, width, height
    return [boxes[centre] for centre in centres]


def map_box_to_image(box: Box, line: LineInput) -> Region:
    """Return the axis-aligned bounds of a `box` of the line, clipped to the original image."""
    x, y, width, height = box
    spans = []
    for axis, limit in enumerate(line.image_size):
        x_scale, y_scale, offset = line.crop.to_image[axis].tolist()
        centre = x_scale * (x + width / 2) + y_scale * (y + height / 2) + offset
        radius = (abs(x_scale) * width + abs(y_scale) * height) / 2
        start = min(max(0, round(centre - radius)), limit - 1)
        spans.append((start, max(1, min(limit, round(centre + radius)) - start)))
    (left, width), (top, height) = spans
    return {"left": left, "top": top, "width": width, "height": height}
