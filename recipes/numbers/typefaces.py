"""Character renderers for fonts (from Debian and matplotlib) and seven-segment displays."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import ImageFont

from recipes.digits.glyphs import find_matplotlib_fonts
from recipes.numbers.layout import DIGIT_HEIGHT, RenderedCharacter
from service.runtime.arrays import Array

# Each Debian package maps to glob patterns under /usr/share/fonts, one for each font family.
PRINT_FONTS = {
    "fonts-b612": "B612*",
    "fonts-comic-neue": "ComicNeue*",
    "fonts-crosextra-caladea": "Caladea*",
    "fonts-dotgothic16": "DotGothic16*",
    "fonts-ebgaramond": "EBGaramond12-[RI]*",
    "fonts-firacode": "FiraCode*",
    "fonts-gnutypewriter": "GNUTypewriter*",
    "fonts-hack": "Hack-*",
    "fonts-inconsolata": "Inconsolata*",
    "fonts-lato": "Lato-[BILMRS]*",
    "fonts-league-spartan": "LeagueSpartan*",
    "fonts-liberation": "LiberationSans* LiberationSerif* LiberationMono*",
    "fonts-linuxlibertine": "LinBiolinum_R* LinLibertine_R*",
    "fonts-ocr-a": "OCRA*",
    "fonts-ocr-b": "OCRB.*",
    "fonts-open-sans": "OpenSans*",
    "fonts-quicksand": "Quicksand*",
    "fonts-roboto-unhinted": "Roboto-* RobotoCondensed*",
    "fonts-urw-base35": "C059* NimbusMono* NimbusRoman* NimbusSans* P052* URWBook* URWGothic*",
    "fonts-vollkorn": "Vollkorn*",
}
# Bitmap, condensed and technical faces. Only the `numbers` model trains on them.
INDUSTRIAL_FONTS = {
    "fonts-3270": "3270*",
    "fonts-agave": "agave*",
    "fonts-anonymous-pro": "Anonymous*",
    "fonts-bebas-neue": "BebasNeue-[BR]*",
    "fonts-clear-sans": "ClearSans-[BMR]*",
    "fonts-courier-prime": "Courier?Prime*",
    "fonts-dosis": "Dosis-[BMS]*",
    "fonts-glasstty": "Glass_TTY*",
    "fonts-league-mono": "LeagueMono-[CN]*",
    "fonts-manrope": "Manrope-*",
    "fonts-monoid": "Monoid-[BR]*",
    "fonts-opendin": "OSP-DIN*",
    "fonts-osifont": "osifont*",
    "fonts-pc": "Px_IBM_*",
    "fonts-play": "Play-*",
    "fonts-roadgeek": "RG2014[B-E].*",
    "fonts-routed-gothic": "routed-gothic.* routed-gothic-narrow.*",
    "fonts-terminus": "TerminusTTF*",
    "fonts-yanone-kaffeesatz": "YanoneKaffeesatz-[BMRS]*",
}
# Upright grotesques, which most labels, meters and receipts use. They are sampled more often.
GROTESQUE_FONTS = {
    "fonts-liberation": "LiberationSans-Regular.* LiberationSans-Bold.*",
    "fonts-roboto-unhinted": "Roboto-B[lo][al][cd]*[kd].* RobotoCondensed-[BMR]*[dmr].*",
    "fonts-urw-base35": "NimbusSans-Regular.* NimbusSans-Bold.* NimbusSansNarrow-[BR]*[dr].*",
}
SCRIPT_FONTS = {
    "fonts-breip": "Breip*",
    "fonts-bwht": "BecauseWe*",
    "fonts-dancingscript": "DancingScript*",
    "fonts-dkg-handwriting": "dkg*",
    "fonts-humor-sans": "Humor-Sans*",
    "fonts-kaushanscript": "KaushanScript*",
    "fonts-kristi": "Kristi*",
    "fonts-rufscript": "Rufscript*",
    "fonts-sjfonts": "Delphine* SteveHand*",
}
DISPLAY_FONTS = {"fonts-dseg": "DSEG7Classic-* DSEG7ClassicMini-* DSEG7Modern-*"}
HELD_OUT_FONTS = {  # reserved for evaluation
    "fonts-cabin": "Cabin-*",
    "fonts-cantarell": "Cantarell*",
    "fonts-crosextra-carlito": "Carlito*",
    "fonts-go": "Go-*",
    "fonts-jetbrains-mono": "JetBrainsMono*",
    "fonts-karla": "Karla-[BEILMRS]*.otf",
    "fonts-oxygen": "Oxygen*",
    "fonts-paratype": "PT[CFMNSZ]*",
    "fonts-sil-charis": "CharisSIL*",
}
# The standard and any variant segment set of each character: a to f clockwise from the top, and g.
LIT_SEGMENTS = {
    "0": ["abcdef"],
    "1": ["bc"],
    "2": ["abged"],
    "3": ["abgcd"],
    "4": ["fgbc"],
    "5": ["afgcd"],
    "6": ["afgecd", "fgecd"],
    "7": ["abc", "fabc"],
    "8": ["abcdefg"],
    "9": ["abfgcd", "abfgc"],
    "-": ["g"],
    " ": [""],
}
# The start and end (x, y) of each segment, as fractions of the digit width and height.
SEGMENT_ENDPOINTS = {
    "a": np.array([[0.0, 0.0], [1.0, 0.0]]),
    "b": np.array([[1.0, 0.0], [1.0, 0.5]]),
    "c": np.array([[1.0, 0.5], [1.0, 1.0]]),
    "d": np.array([[0.0, 1.0], [1.0, 1.0]]),
    "e": np.array([[0.0, 0.5], [0.0, 1.0]]),
    "f": np.array([[0.0, 0.0], [0.0, 0.5]]),
    "g": np.array([[0.0, 0.5], [1.0, 0.5]]),
}
MATPLOTLIB_FAMILY_COUNT = 4
GROTESQUE_WEIGHT = 3

type FontFamily = list[Path]


def find_font_families(font_directory: Path, packages: dict[str, str]) -> list[FontFamily]:
    families = []
    for package, patterns in packages.items():
        for pattern in patterns.split():
            paths = sorted(font_directory.rglob(pattern))
            family = [path for path in paths if path.suffix in (".ttf", ".otf")]
            if not family:
                raise SystemExit(
                    f"No font in {font_directory} matches {pattern}. Install {package}."
                )
            families.append(family)
    return families


def find_print_families(font_directory: Path) -> list[FontFamily]:
    matplotlib_families = [find_matplotlib_fonts()] * MATPLOTLIB_FAMILY_COUNT
    return find_font_families(font_directory, PRINT_FONTS) + matplotlib_families


def find_line_families(font_directory: Path) -> list[FontFamily]:
    """Return the print families of the `numbers` model. A repeat has a higher sampling weight."""
    families = find_font_families(font_directory, GROTESQUE_FONTS) * GROTESQUE_WEIGHT
    families += find_font_families(font_directory, INDUSTRIAL_FONTS)
    return families + find_print_families(font_directory)


def sample_font_path(families: list[FontFamily], rng: np.random.Generator) -> Path:
    """Sample a family first, so that families with many font files are not overweighted."""
    family = families[int(rng.integers(len(families)))]
    return family[int(rng.integers(len(family)))]


@cache
def _load_font(path: Path) -> ImageFont.FreeTypeFont:
    """Load the font at the size at which its 8 is `DIGIT_HEIGHT` pixels high."""
    _, top, _, bottom = ImageFont.truetype(path, 100).getbbox("8")
    return ImageFont.truetype(path, 100 * DIGIT_HEIGHT / (bottom - top))


@cache
def _render_font_character(path: Path, character: str) -> RenderedCharacter:
    font = _load_font(path)
    bitmap, (_, bitmap_top) = font.getmask2(character)
    pixels = np.array(bitmap, np.uint8).reshape(bitmap.size[::-1])
    x, y, width, height = cv2.boundingRect(pixels) if pixels.any() else (0, 0, 0, 0)
    mask = pixels[y : y + height, x : x + width] if width else np.zeros((1, 1), np.uint8)
    _, digit_top, _, _ = font.getbbox("8")
    side_bearing = (font.getlength(character) - width) / 2
    return RenderedCharacter(mask, bitmap_top + y - digit_top, side_bearing)


class FontRenderer:
    """Renders with one random font from `families`."""

    ligature_probability = 0.0

    def __init__(self, families: list[FontFamily], rng: np.random.Generator) -> None:
        self._path = sample_font_path(families, rng)
        self._tracking = rng.uniform(-1.5, 6) if rng.random() < 0.4 else 0
        self.stroke_width = int(rng.integers(2, 5))
        self.slant = rng.normal(0.03, 0.1) if rng.random() < 0.3 else 0.0

    def render_character(self, character: str) -> RenderedCharacter:
        rendered = _render_font_character(self._path, character)
        return rendered._replace(side_bearing=rendered.side_bearing + self._tracking)


class SegmentRenderer:
    """Renders a seven-segment display with random geometry. Unlit segments may be visible."""

    ligature_probability = 0.0

    def __init__(self, rng: np.random.Generator, min_width: float = 0.34) -> None:
        self.stroke_width = int(rng.integers(2, 8))
        self.slant = rng.uniform(0, 0.2) if rng.random() < 0.6 else 0.0
        width = DIGIT_HEIGHT * rng.uniform(min_width, 0.62)
        self._size = np.array([width, DIGIT_HEIGHT - self.stroke_width])
        self._side_bearing = rng.uniform(1.5, 9)
        self._segment_inset = rng.uniform(-1, 2.6)
        self._unlit_intensity = rng.uniform(10, 60) if rng.random() < 0.35 else 0
        self._has_pointed_ends = rng.random() < 0.7
        self._uses_variant = rng.random(10) < 0.3  # for each digit
        # Most displays have the point within the spacing, so that the digits keep their pitch.
        tight_bearing = max(-max(3, self.stroke_width) / 2, 1.5 - self._side_bearing)
        self._point_bearing = tight_bearing if rng.random() < 0.7 else rng.uniform(1, 4)

    def render_character(self, character: str) -> RenderedCharacter:
        if character in ".,":
            side = max(3, self.stroke_width)
            mask: Array = np.full((side * (2 if character == "," else 1), side), 255, np.uint8)
            mask[side:, side // 2 + 1 :] = 0  # narrows a comma's tail
            return RenderedCharacter(mask, DIGIT_HEIGHT - side + 1, self._point_bearing)
        uses_variant = character.isdigit() and self._uses_variant[int(character)]
        lit_segments = LIT_SEGMENTS[character][-1 if uses_variant else 0]
        mask = np.zeros((self._size + self.stroke_width + 1).astype(int)[::-1], np.uint8)
        for name, endpoints in SEGMENT_ENDPOINTS.items():
            polygon = self._compute_polygon(endpoints * self._size + self.stroke_width / 2)
            if intensity := 255 if name in lit_segments else self._unlit_intensity:
                cv2.fillConvexPoly(mask, (polygon * 16).astype(np.int32), intensity, cv2.LINE_AA, 4)
        return RenderedCharacter(mask, 0, self._side_bearing)

    def _compute_polygon(self, endpoints: Array) -> Array:
        """Return the 6 vertices of the axis-aligned segment between `endpoints`."""
        direction = np.sign(endpoints[1] - endpoints[0])
        start = endpoints[0] + direction * self._segment_inset
        end = endpoints[1] - direction * self._segment_inset
        tip = direction * self.stroke_width / 2 * self._has_pointed_ends
        side = direction[::-1] * (self.stroke_width - 1) / 2
        return np.array(
            [start, start + tip + side, end - tip + side, end, end - tip - side, start + tip - side]
        )
