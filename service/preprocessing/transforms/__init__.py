"""Convert one file or text to a network input. Serving and training both call these classes."""

from dataclasses import dataclass

from service.runtime.arrays import Array, Box
from service.schemas import UncertainReason


@dataclass(slots=True)
class ModelInput:
    array: Array
    uncertain_reason: UncertainReason | None  # set if preprocessing finds the item atypical
    box: Box | None = None  # the region of the upright original image that `array` shows
