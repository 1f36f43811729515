"""The `preprocessing` entry of a manifest. The behaviour of a stored `kind` never changes."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat

FRAME_SIDE = 32  # side of LeNet's input, in pixels
LINE_HEIGHT = 32  # height of the sliding LeNet's input, in pixels


class ImageSpec(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["sign", "ink", "resize"] = Field(
        description="`sign` segments one glyph, without any box or ring around it; `ink` is its "
        "predecessor, which keeps such a border; `resize` scales the whole image."
    )
    size: int = Field(
        FRAME_SIDE, ge=8, le=FRAME_SIDE, description="Content side, centred in 32x32 pixels."
    )
    mean: tuple[FiniteFloat, ...] = Field((0.0,), description="Subtracted from values in [0, 1].")
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = (1.0,)
    margin: Literal["black", "zero"] = Field(
        "black", description="The padding: black before `mean` and `std` apply, or 0 after."
    )


class PhotoSpec(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["photo"] = Field("photo", description="Squashes the whole image to a square.")


class LineSpec(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["line", "grey_line"] = Field(
        "line", description="Crops one text line, 32 pixels high."
    )


class TextSpec(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["unicode", "words", "spaces"] = Field(
        "words",
        description="`unicode` undoes markup and escapes, and keeps accents; `words` is its "
        "predecessor, which does neither; `spaces` lower-cases and splits.",
    )
    min_known_fraction: float = Field(
        0.5, ge=0, lt=1, description="Of a text's letters; at or below it, `unknown_words`."
    )


AnySpec = Annotated[ImageSpec | PhotoSpec | LineSpec | TextSpec, Field(discriminator="kind")]
