"""What a generated scene contains, and the distribution from which that is sampled."""

from typing import Literal, NamedTuple

import numpy as np

type Content = Literal[
    "handwriting", "straight_one", "print", "display", "letter", "scribble", "empty"
]
type Neighbour = Literal["none", "digit", "point", "minus"]
type Frame = Literal["none", "box", "ring", "grid", "panel"]

CONTENT_PROBABILITIES: dict[Content, float] = {
    "handwriting": 0.43,
    "straight_one": 0.035,
    "print": 0.17,
    "display": 0.145,
    "letter": 0.075,
    "scribble": 0.02,
    "empty": 0.125,
}
NEIGHBOUR_PROBABILITIES: dict[Neighbour, float] = {
    "none": 0.58,
    "digit": 0.25,
    "point": 0.1,
    "minus": 0.07,
}
FRAME_PROBABILITIES: dict[Frame, float] = {
    "none": 0.55,
    "box": 0.19,
    "ring": 0.13,
    "grid": 0.09,
    "panel": 0.04,
}
# No ring, since an empty ring is indistinguishable from a 0.
EMPTY_FRAME_PROBABILITIES: dict[Frame, float] = {"none": 0.3, "box": 0.55, "grid": 0.15}
SCAN_PROBABILITY = 0.35


class SceneSpec(NamedTuple):
    content: Content
    neighbour: Neighbour = "none"  # a second character beside the main one
    frame: Frame = "none"
    is_scan: bool = False  # a scan or a screenshot, as opposed to a photo


NOTEBOOK_SPEC = SceneSpec("handwriting")
CELL_SPEC = SceneSpec("print", frame="grid")


def _sample_category[Category](
    rng: np.random.Generator, probabilities: dict[Category, float]
) -> Category:
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


def sample_scene_spec(
    rng: np.random.Generator, notebook_probability: float, cell_probability: float
) -> SceneSpec:
    """Return one of the two most common photo types, or else an independent combination."""
    variate = rng.random()
    if variate < notebook_probability:
        return NOTEBOOK_SPEC
    if variate < notebook_probability + cell_probability:
        return CELL_SPEC
    content = _sample_category(rng, CONTENT_PROBABILITIES)
    neighbour = _sample_category(rng, NEIGHBOUR_PROBABILITIES)
    frame = _sample_category(rng, FRAME_PROBABILITIES)
    is_scan = rng.random() < SCAN_PROBABILITY
    if content == "empty":
        return SceneSpec(content, "none", _sample_category(rng, EMPTY_FRAME_PROBABILITIES), is_scan)
    if content == "straight_one":
        return SceneSpec(content, is_scan=rng.random() < 0.8)
    if content in ("letter", "scribble"):
        neighbour = "none"
    return SceneSpec(content, neighbour, frame, is_scan)
