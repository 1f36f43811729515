"""Size and time limits on the items of one request."""

from dataclasses import dataclass

from service.errors import TooLargeError
from service.settings import MAX_CHARACTERS, MAX_PIXELS

IMAGES_PER_REQUEST = 8  # a request's total is limited to this many images of `max_pixels`
TEXTS_PER_REQUEST = 20  # or this many texts of `max_characters`
MAX_SECONDS = 8  # in the sandbox; the pixel limit bounds in-process decoding


def _make_batch_error(limit: str) -> TooLargeError:
    detail = f"A request is limited to {limit} in total. Send this item in another request."
    return TooLargeError("batch_too_large", detail)


@dataclass(slots=True)
class Limits:
    """The limits on one item, and the running totals of the request."""

    max_pixels: int = MAX_PIXELS
    max_characters: int = MAX_CHARACTERS
    sandbox_seconds: float = 0  # excludes waiting for other requests
    _pixel_count: int = 0
    _character_count: int = 0

    def get_remaining_pixels(self) -> int:
        return min(self.max_pixels, self.max_pixels * IMAGES_PER_REQUEST - self._pixel_count)

    def get_remaining_seconds(self) -> float:
        """Return the sandbox's timeout for the next image."""
        if self.sandbox_seconds >= MAX_SECONDS:
            raise _make_batch_error(f"{MAX_SECONDS} s of image decoding")
        return MAX_SECONDS - self.sandbox_seconds

    def add_image(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise TooLargeError(
                "picture_too_large",
                f"The image is {width} x {height} pixels; the limit is "
                f"{self.max_pixels / 1e6:g} megapixels. Scale it down.",
            )
        if self._pixel_count + width * height > (limit := self.max_pixels * IMAGES_PER_REQUEST):
            raise _make_batch_error(f"{limit / 1e6:g} megapixels")
        self._pixel_count += width * height

    def add_text(self, length: int) -> None:
        if length > self.max_characters:
            detail = f"The text has {length:,} characters; the limit is {self.max_characters:,}."
            raise TooLargeError("text_too_long", detail)
        if self._character_count + length > (limit := self.max_characters * TEXTS_PER_REQUEST):
            raise _make_batch_error(f"{limit:,} characters")
        self._character_count += length
