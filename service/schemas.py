"""Request options, and response types. Responses are plain dictionaries, for speed."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from service.errors import Problem

InputKind = Literal["image", "text"]  # selects the endpoint
UncertainReason = Literal[
    "low_confidence", "unfamiliar", "unknown_words", "several_marks", "too_small", "format_mismatch"
]

MAX_LAYERS = 64
LayerNames = Annotated[list[str], Field(max_length=MAX_LAYERS)]


def _parse_layer_names(value: Any) -> Any:
    """Split a comma-separated value of a query string or form, unless it is a boolean."""
    if isinstance(value, str) and value.lower() not in ("true", "false", "1", "0"):
        return [name.strip() for name in value.split(",", MAX_LAYERS)]
    return value


class Crop(NamedTuple):
    """A rectangle of the upright image, in pixels."""

    left: NonNegativeInt
    top: NonNegativeInt
    width: PositiveInt
    height: PositiveInt


def _parse_crop(value: Any) -> Any:
    """Split the string form. A list and a `Region` pass unchanged."""
    values = value.strip("[]() ").split(",", 4) if isinstance(value, str) else value
    if not isinstance(values, list | tuple | dict) or len(values) != 4:
        raise ValueError("must be left,top,width,height in pixels, such as 120,40,300,80")
    return values


CropOption = Annotated[Crop, BeforeValidator(_parse_crop)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(None, max_length=64, description="Default: the server's default.")
    version: int | None = Field(None, ge=1, lt=10**18, description="Default: the active version.")
    top_k: int | None = Field(None, ge=1, description="Return only the k most probable classes.")
    min_confidence: float | None = Field(
        None, ge=0, le=1, description="Threshold for `uncertain`. Default: the model's own."
    )
    feature_shapes: bool = Field(False, description="Add each layer's shape for this input.")
    feature_maps: Annotated[bool | LayerNames, BeforeValidator(_parse_layer_names)] = Field(
        False, description="Add the values of all layers, or of the named ones."
    )
    explain: bool = Field(False, description="Add an attribution of the prediction.")
    crop: CropOption | None = Field(None, description="Use only this rectangle: x,y,width,height.")
    format: str | None = Field(None, description="A number's pattern: `##.##`. In a URL, # is %23.")


class OptionKeywords(TypedDict, total=False):
    """The options as keyword arguments, for the Python interfaces."""

    model: str | None
    version: int | None
    top_k: int | None
    min_confidence: float | None
    feature_shapes: bool
    feature_maps: bool | list[str]
    explain: bool
    crop: "Sequence[int] | Region | str | None"
    format: str | None


class Layer(TypedDict):
    """A layer's output. Shapes are channels first and omit the batch axis."""

    layer: str
    shape: list[int]
    parameters: int
    kernel: NotRequired[int]
    stride: NotRequired[int]
    padding: NotRequired[int]
    receptive_field: NotRequired[int]


class FeatureShape(TypedDict):
    layer: str
    shape: list[int]


class FeatureMap(FeatureShape):
    values: Annotated[list[Any], Field(description="Nested lists of shape `shape`.")]


class Region(TypedDict):
    left: int
    top: int
    width: int
    height: int


class Character(TypedDict):
    label: str
    confidence: float
    box: Annotated[Region, Field(description="In the EXIF-oriented original image.")]


class ImageExplanation(TypedDict):
    input: NotRequired[Annotated[list[list[list[float]]], Field(description="Not for a photo.")]]
    box: Annotated[Region, Field(description="The input's region in the EXIF-oriented original.")]
    saliency: Annotated[
        list[list[float]],
        Field(description="Each cell's contribution to the label. The cells cover `box`."),
    ]


class Phrase(TypedDict):
    text: str
    start: Annotated[int, Field(description="In Unicode code points; `end` is exclusive.")]
    end: int
    weight: Annotated[float, Field(description="Its share of the log-odds over the runner-up.")]


class TextExplanation(TypedDict):
    phrases: Annotated[list[Phrase], Field(description="Disjoint, by descending absolute weight.")]
    tokens: Annotated[list[tuple[int, int]], Field(description="The span of each token's word.")]


class Prediction(TypedDict):
    label: str
    confidence: float
    uncertain: Annotated[bool, Field(description="Low confidence, or out of distribution.")]
    uncertain_reason: NotRequired[
        Annotated[UncertainReason, Field(description="Only if uncertain.")]
    ]
    suggested_model: NotRequired[
        Annotated[str, Field(description="A model that may suit the input better.")]
    ]
    probabilities: Annotated[dict[str, float], Field(description="In descending order.")]
    characters: NotRequired[
        Annotated[list[Character], Field(description="Only from a number model.")]
    ]
    feature_shapes: NotRequired[list[FeatureShape]]
    feature_maps: NotRequired[list[FeatureMap]]
    explanation: NotRequired[ImageExplanation | TextExplanation]


class ModelIdentity(TypedDict):
    model: str
    version: int


class Answer(ModelIdentity, Prediction):
    pass


class Failure(TypedDict):
    error: Problem


class BatchAnswer(ModelIdentity):
    results: list[Prediction | Failure]


class ModelSummary(TypedDict):
    name: str
    kind: InputKind
    version: Annotated[int, Field(description="The active version.")]
    versions: list[int]
    default: Annotated[bool, Field(description="Whether it is used when `model` is unset.")]
    device: str
    labels: list[str]


class ModelList(TypedDict):
    models: list[ModelSummary]


class ModelDetail(ModelSummary):
    architecture: dict[str, Any]
    preprocessing: dict[str, Any]
    scores: dict[str, float]
    parameters: int
    layers: Annotated[list[Layer], Field(description="For 7 tokens, or a line 128 pixels wide.")]


class Health(TypedDict):
    live: bool
    ready: bool
