"""An image file to the input of LeNet or of a backbone."""

from contextlib import suppress

import cv2
import numpy as np

from service.errors import InvalidError
from service.preprocessing.decoding.decoder import MIN_SIDE, DecodedImage, decode_image
from service.preprocessing.limits import Limits
from service.preprocessing.pixels import convert_to_grey, make_blank_image_error
from service.preprocessing.segmentation import ink, sign, unet
from service.preprocessing.specs import FRAME_SIDE, ImageSpec
from service.preprocessing.transforms import ModelInput
from service.runtime.arrays import Array
from service.schemas import Crop

SEGMENTERS = {"sign": sign.extract_sign, "ink": ink.extract_ink}
MAX_BUFFERED_VALUES = 16_384  # a larger image is prepared at once, to bound a batch's memory
MIN_DRAFT_GLYPH_SIDE = 28  # pixels of a draft; a smaller glyph needs the full decode
# For each peak level, the table that divides by it. A lookup is faster than a NumPy division.
_LOOKUP_TABLES = [np.arange(256, dtype=np.float32) / max(1, peak) for peak in range(256)]


def _resize_image(pixels: Array, size: int, upsampling: int) -> Array:
    """Return the image as (channels, size, size)."""
    if np.ptp(pixels) == 0:  # a uniform colour passes: the colour may be the class
        raise make_blank_image_error("every pixel has the same grey level")
    interpolation = cv2.INTER_AREA if max(pixels.shape[:2]) > size else upsampling
    pixels = cv2.resize(pixels, (size, size), interpolation=interpolation)
    return np.atleast_3d(pixels).transpose(2, 0, 1)


class ImageTransform:
    def __init__(self, spec: ImageSpec, channels: int) -> None:
        self._spec = spec
        self._extract_glyph = SEGMENTERS.get(spec.kind)
        if self._extract_glyph:  # so that the first request does not load the graph
            unet.load_session(unet.SIGN_GRAPH if spec.kind == "sign" else unet.INK_GRAPH)
        self._mean = np.array(spec.mean, np.float32).reshape(-1, 1, 1)
        self._std = np.array(spec.std, np.float32).reshape(-1, 1, 1)
        self.background = np.zeros((channels, FRAME_SIDE, FRAME_SIDE), np.float32)
        if spec.margin == "black":
            self.background -= self._mean / self._std

    def load(self, file: bytes, limits: Limits) -> ModelInput:
        return self.prepare(self.decode(file, limits))

    def decode(
        self, file: bytes, limits: Limits, crop: Crop | None = None
    ) -> DecodedImage | ModelInput:
        """Decode `file`. A small image is left for `prepare`, which is faster run in a batch."""
        image = decode_image(file, limits, crop=crop, draft=self._spec.kind == "sign")
        if image.scale > 1 and max(image.pixels.shape) < MIN_SIDE:  # a draft
            with suppress(InvalidError):
                draft = self.prepare(image)
                if draft.box and max(draft.box[2:]) >= MIN_DRAFT_GLYPH_SIDE * image.scale:
                    return draft
            return self.prepare(decode_image(file, Limits(), crop=crop))
        return image if image.pixels.size <= MAX_BUFFERED_VALUES else self.prepare(image)

    def prepare(self, image: DecodedImage | ModelInput) -> ModelInput:
        if isinstance(image, ModelInput):
            return image
        pixels, scale = image
        if self._extract_glyph:
            glyph, box, uncertain_reason = self._extract_glyph(pixels, self._spec.size)
            values = cv2.LUT(glyph, _LOOKUP_TABLES[glyph.item(glyph.argmax())])
        else:
            source = convert_to_grey(pixels) if len(self.background) == 1 else pixels
            values = _resize_image(source, self._spec.size, cv2.INTER_LINEAR) / np.float32(255)
            box = 0, 0, pixels.shape[1], pixels.shape[0]
            uncertain_reason = None
        if self._spec.mean != (0,) or self._spec.std != (1,):
            values = (values - self._mean) / self._std
        array = self.background.copy()
        height, width = values.shape[-2:]
        top = (FRAME_SIDE - height) // 2
        left = (FRAME_SIDE - width) // 2
        array[:, top : top + height, left : left + width] = values
        if scale != 1:
            x, y, width, height = (round(value * scale) for value in box)
            box = x, y, width, height
        return ModelInput(array, uncertain_reason, box)


def load_photo(size: int, file: bytes, limits: Limits, crop: Crop | None = None) -> ModelInput:
    """Squash the whole image to uint8 RGB of shape (3, size, size), for a backbone."""
    pixels, scale = decode_image(file, limits, size, crop=crop, short_side=True)
    height, width = pixels.shape[:2]
    array = np.broadcast_to(_resize_image(pixels, size, cv2.INTER_CUBIC), (3, size, size)).copy()
    return ModelInput(array, None, (0, 0, round(width * scale), round(height * scale)))
