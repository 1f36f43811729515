"""Generated images of zero, one or two characters, with their ground-truth stroke masks.

Points and sizes are (x, y) arrays; shapes are (height, width).
"""

from typing import NamedTuple

import cv2
import numpy as np

from recipes.digits.frames import draw_frame
from recipes.digits.scene_cameras import CellCamera, SceneCamera
from recipes.digits.scene_spec import CELL_SPEC, Content, Neighbour, SceneSpec
from recipes.digits.signs import NO_DIGIT, Sign, SignSampler, SignSource
from recipes.numbers.layout import draw_polyline
from service.runtime.arrays import Array

SUPERSAMPLING = 2
MAX_DEFOCUS = 0.11  # blur sigma over character height; above it, print is illegible
# The channels of a canvas: the ink as it appears, and the character strokes at full opacity.
APPEARANCE_CHANNEL = 0
STROKE_CHANNEL = 1


class Scene(NamedTuple):
    pixels: Array  # uint8 RGB
    strokes: Array  # 0 to 1, independent of the ink's opacity
    leading_strokes: Array  # of the left character if there are two, else all 0
    digit: int
    has_neighbour: bool


class _Placement(NamedTuple):
    sign: Sign
    centre: Array
    size: Array
    opacity: float = 1


def render_scene(
    signs: SignSampler, spec: SceneSpec, shape: tuple[int, int], relative_size: float
) -> Scene:
    """Render an image of `shape` whose writing spans `relative_size` of its height or width."""
    rng = signs.rng
    canvas_size = SUPERSAMPLING * np.array(shape[::-1])
    source = _create_source(signs, spec.content)
    placements = _sample_placements(source, spec.neighbour, rng)
    if spec.content == "straight_one":
        relative_size = rng.uniform(0.85, 1.12)

    # Convert the placements from character heights to canvas pixels.
    origin = np.min([item.centre - item.size / 2 for item in placements], 0)
    extent = np.max([item.centre + item.size / 2 for item in placements], 0) - origin
    character_height = min(
        relative_size * canvas_size[1] / extent[1],
        max(relative_size, 0.92) * canvas_size[0] / extent[0],
    )
    extent = extent * character_height
    concentration = 2 if spec.frame == "none" and spec.content != "straight_one" else 8
    top_left = (canvas_size - extent) * rng.beta(concentration, concentration, 2)
    centre = top_left + extent / 2
    placements = [
        item._replace(
            centre=top_left + (item.centre - origin) * character_height,
            size=item.size * character_height,
        )
        for item in placements
    ]

    canvas = np.zeros((*canvas_size[::-1], 2), np.uint8)
    frame_mask: Array = np.zeros(canvas_size[::-1], np.uint8)
    leading_strokes = np.zeros_like(frame_mask)
    if spec.content != "empty":
        for item in sorted(placements, key=lambda item: item.centre[0]):
            leading_strokes = canvas[..., STROKE_CHANNEL].copy()
            _draw_sign(canvas, item)
        _draw_distractors(canvas, source, placements[0], rng)
    draw_frame(frame_mask, spec, centre, extent, rng)
    if spec.frame == "panel":  # the character is cut out of the panel
        frame_mask = cv2.subtract(frame_mask, canvas[..., APPEARANCE_CHANNEL])
        canvas[..., APPEARANCE_CHANNEL] = 0

    rotation = cv2.getRotationMatrix2D(centre.tolist(), rng.normal(0, rng.choice([0, 2, 5])), 1)
    layers = cv2.merge([canvas, leading_strokes, frame_mask])
    layers = cv2.warpAffine(layers, rotation, canvas_size.tolist())
    layers = cv2.resize(layers, shape[::-1], interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    _, strokes, leading_strokes, _ = cv2.split(layers)
    return Scene(
        pixels=_capture_layers(signs, layers, character_height / SUPERSAMPLING, spec),
        strokes=strokes,
        leading_strokes=leading_strokes,
        digit=NO_DIGIT if spec.content == "empty" else placements[0].sign.digit,
        has_neighbour=spec.neighbour != "none",
    )


def _create_source(signs: SignSampler, content: Content) -> SignSource:
    match content:
        case "print":
            return signs.create_font_source()
        case "display":
            return signs.create_display_source()
        case "straight_one":
            return signs.sample_straight_one
        case "letter":
            return signs.sample_letter
        case "scribble":
            return signs.sample_scribble
        case "handwriting" | "empty":  # an empty scene is laid out around a digit that is not drawn
            return signs.sample_handwritten_digit


def _sample_size(sign: Sign, rng: np.random.Generator) -> Array:
    """Return the size of `sign` in character heights, with a random horizontal stretch."""
    height, width = sign.ink.shape
    unit: float = max(height, width / 1.3)
    return np.array([width * np.exp(rng.normal(0, 0.1)) / unit, height / unit])


def _render_mark(
    length: float, thickness: float, slope: float, rng: np.random.Generator
) -> tuple[Sign, Array]:
    """Return a dot or a dash, with round or square ends, and its size in character heights."""
    ink = np.zeros((140, 140), np.uint8)
    half_vector = np.array([1, slope]) * (length - thickness) * 50
    draw_polyline(ink, [70 - half_vector, 70 + half_vector], thickness * 100)
    x, y, width, height = cv2.boundingRect(ink)
    ink = ink[y : y + height, x : x + width]
    if not slope and rng.random() < 0.5:  # square ends
        ink[:] = 255
    return Sign(ink, NO_DIGIT), np.array([width, height]) / 100


def _sample_point(rng: np.random.Generator) -> tuple[Sign, Array]:
    """Return a decimal point or a comma, and its size in character heights."""
    diameter = rng.uniform(0.06, 0.22)
    if rng.random() < 0.8:
        return _render_mark(diameter, diameter, 0, rng)
    return _render_mark(diameter / 1.5 + 0.06, diameter / 1.5, rng.uniform(-4, -2), rng)


def _sample_placements(
    source: SignSource, neighbour: Neighbour, rng: np.random.Generator
) -> list[_Placement]:
    """Return the main sign at the origin, then any neighbour, in character heights."""
    main_sign = source()
    main = _Placement(main_sign, np.zeros(2), _sample_size(main_sign, rng))
    if neighbour == "none":
        return [main]
    direction = -1
    opacity = 1.0
    if neighbour == "digit":
        sign = source()
        direction = int(rng.choice([-1, 1]))
        size = _sample_size(sign, rng) * (rng.uniform(0.35, 1) if rng.random() < 0.6 else 1)
        gap = rng.uniform(-0.04, rng.choice([0.15, 0.4, 1.1]))
        if 1 in (main_sign.digit, sign.digit):
            gap = max(gap, 0.06)
        y = (1 - size[1]) * rng.uniform(-0.5, 0.6) + rng.normal(0, 0.06)
        opacity = rng.uniform(0.2, 1) if rng.random() < 0.5 else 1
    elif neighbour == "point":
        sign, size = _sample_point(rng)
        gap = rng.uniform(0.04, 0.5)
        y = 0.5 - size[0] / 2 + rng.normal(0, 0.05)
    else:
        length = rng.uniform(0.24, 0.7)
        thickness = rng.uniform(0.03, 0.15)
        sign, size = _render_mark(length, thickness, rng.choice([0, rng.normal(0, 0.12)]), rng)
        gap = rng.uniform(0.05, 0.5)
        y = rng.normal(0.06, 0.08)
    x = direction * (main.size[0] / 2 + gap + size[0] / 2)
    return [main, _Placement(sign, np.array([x, y]), size, opacity)]


def _draw_sign(canvas: Array, placement: _Placement) -> None:
    """Draw into both channels of `canvas`. `placement` is in pixels."""
    sign = placement.sign
    size = np.maximum(1, placement.size).astype(int).tolist()
    ink = cv2.resize(sign.ink, size, interpolation=cv2.INTER_AREA)
    appearance = ink
    if sign.unlit_segments is not None:
        unlit_segments = cv2.resize(sign.unlit_segments, size, interpolation=cv2.INTER_AREA)
        appearance = np.maximum(ink, unlit_segments)
    gain = 255 / max(1, int(ink.max()))
    channels = [
        cv2.convertScaleAbs(appearance, alpha=gain * placement.opacity),
        cv2.convertScaleAbs(ink, alpha=gain),
    ]
    translation = np.c_[np.eye(2), np.rint(placement.centre - placement.size / 2)]
    translated = cv2.warpAffine(
        cv2.merge(channels), translation, canvas.shape[1::-1], flags=cv2.INTER_NEAREST
    )
    np.maximum(canvas, translated, out=canvas)


def _draw_distractors(
    canvas: Array, source: SignSource, main: _Placement, rng: np.random.Generator
) -> None:
    """Draw marks that must not count as a second character, into the appearance channel only."""
    canvas_size = np.array(canvas.shape[1::-1])
    height = main.size[1]
    overlay = np.zeros_like(canvas)
    variate = rng.random()
    if variate < 0.12:  # specks
        for _ in range(rng.integers(1, 5)):
            position = rng.random(2) * canvas_size
            x, y = (position - main.centre) / height
            resembles_leading_point = -1.2 < x < 0 and 0.2 < y < 0.8
            if not resembles_leading_point:
                points = [position, position + rng.normal(0, 1, 2)]
                draw_polyline(overlay, points, height * rng.uniform(0.02, 0.08), 200)
    elif variate < 0.16:  # a trailing full stop
        sign, size = _sample_point(rng)
        centre = main.centre + main.size / 2 + height * np.array([rng.uniform(0.12, 0.35), -0.05])
        _draw_sign(overlay, _Placement(sign, centre, size * height))
    elif variate < 0.27:  # a character that the image border truncates
        sign = source()
        size = _sample_size(sign, rng) * height
        axis = rng.integers(2)
        visible_fraction = rng.uniform(0.1, 0.45)
        overhang = size[axis] * (0.5 - visible_fraction)
        centre = main.centre.copy()
        centre[axis] = rng.choice([-overhang, canvas_size[axis] + overhang])
        if abs(centre - main.centre)[axis] > (size + main.size)[axis] / 2 + 0.25 * height:
            _draw_sign(overlay, _Placement(sign, centre, size))
    appearance = canvas[..., APPEARANCE_CHANNEL]
    np.maximum(appearance, overlay[..., APPEARANCE_CHANNEL], out=appearance)


def _capture_layers(
    signs: SignSampler, layers: Array, character_height: float, spec: SceneSpec
) -> Array:
    """Photograph or scan the ink and the frame, sometimes at a reduced resolution."""
    rng = signs.rng
    size = layers.shape[1::-1]
    scale = min(1, rng.uniform(16, 40) / character_height) if rng.random() < 0.35 else 1
    layers = cv2.resize(layers, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    ink, _, _, frame_mask = cv2.split(layers)
    if spec == CELL_SPEC or (spec.content == "print" and rng.random() < 0.15):
        sigma = character_height * scale * MAX_DEFOCUS * rng.uniform(0.02, 1) ** 0.7
        ink = cv2.GaussianBlur(ink, (0, 0), sigma)
        frame_mask = cv2.GaussianBlur(frame_mask, (0, 0), sigma)
    camera = (
        CellCamera(signs.glyphs, frame_mask, max_blur=0.3)
        if spec == CELL_SPEC
        else SceneCamera(signs.glyphs, frame_mask, max_blur=character_height * scale / 28)
    )
    ink = np.asarray(ink / max(0.5, ink.max()))
    if spec.is_scan:
        pixels = camera.render_scan(ink)
    else:
        pixels = camera.capture_image(ink, min(0.94, character_height / max(size)))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)
