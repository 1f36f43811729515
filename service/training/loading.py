"""Load training images, and report those that cannot be used."""

from collections.abc import Callable, Iterator, Sequence

from service.datasets.images import ImageExample
from service.datasets.records import SkippedItems
from service.errors import ServiceError
from service.training.loop import create_progress_bar


def load_examples[Loaded](
    examples: Sequence[ImageExample], load_example: Callable[[ImageExample], Loaded]
) -> Iterator[tuple[ImageExample, Loaded]]:
    """Yield each example that loads, with the result. Raise at the end if too many were skipped."""
    skipped = SkippedItems()
    loaded_count = 0
    with create_progress_bar("Reading images", len(examples), "image") as progress:
        for example in examples:
            try:
                yield example, load_example(example)
                loaded_count += 1
            except (ServiceError, OSError) as error:
                skipped.add(example.location, error)
            progress.update()
    skipped.check_and_report(loaded_count)
