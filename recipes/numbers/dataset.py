"""Generate preprocessed lines on all cores, grouped by width."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from recipes.digits.glyphs import GlyphSampler
from recipes.numbers.alignment import AlignedLine, Scene, align_line
from recipes.numbers.fields import FieldGenerator
from recipes.numbers.scenes import capture_field
from recipes.numbers.surfaces import PrintGenerator, capture_clean_field
from service.preprocessing.numerals import OTHER
from service.preprocessing.segmentation.grey_line import normalise_line
from service.runtime.arrays import Array

MAX_SHARD_SIZE = 16_000  # lines from one seed and one set of digit templates
LINES_PER_TEMPLATE = 6
MIN_TEMPLATE_COUNT = 300
MAX_WIDTH = 320  # pixels; the network is convolutional, so longer lines teach nothing more
MIN_PITCH = 4.5  # mean pixels from one character to the next; a denser line is illegible


class SceneMix(NamedTuple):
    """The probability of each kind of scene."""

    forms: float  # mostly handwritten
    receipts: float
    labels: float
    meters: float
    displays: float
    clutter: float
    documents: float = 0
    drawings: float = 0


class LineGroup(NamedTuple):
    """Lines of one width."""

    inks: Array  # (lines, LINE_HEIGHT, width), uint8
    texts: Array
    emission_masks: Array  # (lines, classes, columns)


def preprocess_scene(scene: Scene) -> AlignedLine | None:
    """Apply the service's preprocessing. Return None if it cuts off a character."""
    crop = normalise_line(scene.grey)
    spans = np.linalg.solve(crop.to_image, scene.span_points)[0].reshape(-1, 2)
    centres = spans.mean(1)
    width = crop.ink.shape[1]
    if width > MAX_WIDTH or ((centres < -1) | (centres > width + 1)).any():
        return None
    is_illegible = len(centres) > 1 and np.diff(centres).mean() < MIN_PITCH
    if is_illegible:  # as in a whole photo, where the network must not guess
        return align_line(crop.ink, OTHER, np.array([[spans.min(), spans.max()]]))
    return align_line(crop.ink, scene.text, spans)


def generate_shard(
    data_directory: Path,
    font_directory: Path,
    mix: SceneMix,
    line_count: int,
    seed: int,
    *,
    held_out: bool = False,
) -> list[LineGroup]:
    rng = np.random.default_rng([seed, held_out])
    glyphs = GlyphSampler(data_directory, rng, held_out=held_out)
    template_count = max(MIN_TEMPLATE_COUNT, line_count // LINES_PER_TEMPLATE)
    fields = FieldGenerator(glyphs, font_directory, template_count)
    prints = PrintGenerator(font_directory, rng)
    generators = (
        lambda: capture_field(fields.generate_field(), glyphs),
        prints.generate_receipt,
        prints.generate_label,
        prints.generate_meter,
        prints.generate_display,
        prints.generate_clutter,
        prints.generate_document,
        lambda: capture_clean_field(fields.generate_drawing(), rng),
    )
    by_width = defaultdict(list)
    for index in rng.choice(len(generators), line_count, p=mix):
        while not (line := preprocess_scene(generators[index]())):
            pass
        by_width[line.ink.shape[1]].append(line)
    return [LineGroup(*map(np.array, zip(*lines, strict=True))) for lines in by_width.values()]


def generate_lines(
    data_directory: Path,
    font_directory: Path,
    mix: SceneMix,
    line_count: int,
    first_seed: int,
    *,
    held_out: bool = False,
) -> list[LineGroup]:
    """Return about `line_count` lines. They do not depend on the number of cores."""
    shard_count = -(-line_count // MAX_SHARD_SIZE)
    generate = partial(
        generate_shard,
        data_directory,
        font_directory,
        mix,
        line_count // shard_count,
        held_out=held_out,
    )
    # A forked worker needs no imports of its own, and never uses CUDA.
    with get_context("fork").Pool() as pool:
        shards = pool.imap(generate, range(first_seed, first_seed + shard_count))
        progress = tqdm(shards, "Generating", shard_count, mininterval=30)
        return merge_groups(chain.from_iterable(progress))


def merge_groups(groups: Iterable[LineGroup]) -> list[LineGroup]:
    by_width = defaultdict(list)
    for group in groups:
        by_width[group.inks.shape[-1]].append(group)
    return [
        LineGroup(*map(np.concatenate, zip(*by_width.pop(width), strict=True)))
        for width in sorted(by_width)
    ]
