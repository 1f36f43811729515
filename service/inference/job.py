"""One request's work, independent of HTTP, and a batch of such jobs for one model.

All jobs of a batch complete a stage before any starts the next. They thereby share a forward pass,
and each stage's code stays in the CPU cache, which saves a quarter of the time.
"""

from collections.abc import Sequence
from itertools import islice
from math import inf, prod
from time import perf_counter
from typing import Any

from service.errors import ServiceError, TooLargeError, UnavailableError
from service.inference.model import Model
from service.logs import log
from service.preprocessing.limits import Limits
from service.preprocessing.transforms import ModelInput
from service.runtime.arrays import round_for_json
from service.schemas import Options, Prediction
from service.tasks.base import OutputRow

MAX_VALUES = 2_000_000  # numbers in one response: about 15 MB of JSON
MAX_PHRASES = 200
SECONDS_PER_LABEL = 0.3e-6
SECONDS_PER_INSPECTION = 0.002  # for `feature_maps` or `explain`; mostly JSON serialisation
INSPECTION_COST_FACTOR = 30
SECONDS_PER_UNBOUNDED_ITEM = 0.01  # typical of a photo's decoding; too costly for the event loop

Item = bytes | str | ServiceError  # an item that failed to parse is replaced by its error
Result = Prediction | ServiceError


class Job:
    def __init__(
        self, model: Model, items: Sequence[Item], options: Options, limits: Limits
    ) -> None:
        model.task.check_options(options)
        requested = model.layer_names if options.feature_maps is True else options.feature_maps
        self._layer_names = model.select_layers(requested) if requested else []
        self.model = model
        self.items = items
        self.options = options
        self.limits = limits
        self.results: list[Any] = list(items)  # each stage replaces an entry with its output
        self.indices = range(len(items))  # of the slice of items that the stages process
        self.error: Exception | None = None  # fails the whole job
        self.needs_details = options.feature_shapes or options.feature_maps or options.explain
        self.is_offloaded = False  # it was offloaded, so serialising its response should be too
        self.batch_size = 0  # items in the forward pass that it shared
        self.parse_seconds = 0.0
        self._value_count = 0  # numbers in the response
        self._count_values(len(items) * min(len(model.labels), options.top_k or MAX_VALUES))

    def decode_item(self, index: int) -> Any:
        if crop := self.options.crop:
            return self.model.task.decode(self.items[index], self.limits, crop=crop)
        return self.model.task.decode(self.items[index], self.limits)

    def prepare_item(self, index: int) -> ModelInput:
        prepared = self.model.task.prepare(self.results[index])
        if self.needs_details:
            shapes = self.model.compute_layer_shapes(array := prepared.array)
            self._count_values(sum(prod(shapes[name]) for name in self._layer_names))
            # The input and its saliency, or token offsets and phrases. A photo has a small map.
            if self.options.explain and array.dtype != "uint8":
                self._count_values(2 * array.size + 4 * min(array.size, MAX_PHRASES))
        return prepared

    def make_prediction(self, index: int, row: OutputRow) -> Prediction:
        """Turn the network's output for a prepared item into its result, with any details."""
        model = self.model
        prepared = self.results[index]
        prediction = model.task.predict(row, prepared, self.options)
        if self.needs_details:
            layers = dict(zip(model.task.output_names, row, strict=True), input=prepared.array)
            if set(self._layer_names) - layers.keys():  # only these need a second forward pass
                layers |= model.engine.compute_layers(prepared.array)
            if self.options.feature_shapes:
                prediction["feature_shapes"] = [
                    {"layer": name, "shape": shape}
                    for name, shape in model.compute_layer_shapes(prepared.array).items()
                ]
            if self.options.feature_maps:
                arrays = {name: layers[name] for name in self._layer_names}
                prediction["feature_maps"] = [
                    {"layer": name, "shape": list(array.shape), "values": round_for_json(array)}
                    for name, array in arrays.items()
                ]
            if self.options.explain:
                explanation = model.task.explain(self.items[index], prepared, layers, model.forward)
                prediction["explanation"] = explanation
        if crop := self.options.crop:  # translate the boxes to the original's coordinates
            parts: Any = *prediction.get("characters", ()), prediction.get("explanation", {})
            for box in (part["box"] for part in parts if "box" in part):
                box["left"] += crop.left
                box["top"] += crop.top
        return prediction

    def record_error(self, index: int, error: Exception) -> None:
        """A client error (4xx) becomes the item's result. Any other fails the whole job."""
        if isinstance(error, ServiceError) and error.status < 500:
            self.results[index] = error.with_traceback(None)  # its frames hold the decoded image
            error.__cause__ = error.__context__ = None
        else:
            self.error = error

    def select_slice(self, start: int, max_seconds: float) -> float:
        """Select items from `start` until they reach `max_seconds`. Return their estimated time."""
        model = self.model
        total_seconds = 0.0
        stop = start
        for item in self.items[start:]:
            stop += 1
            seconds = 0 if isinstance(item, ServiceError) else model.task.estimate_seconds(item)
            if seconds == inf or self.options.crop:  # a header does not bound a crop's cost
                seconds = SECONDS_PER_UNBOUNDED_ITEM + model.forward_seconds
            if self._layer_names or self.options.explain:
                seconds = SECONDS_PER_INSPECTION + INSPECTION_COST_FACTOR * seconds
            total_seconds += seconds + len(model.labels) * SECONDS_PER_LABEL
            if total_seconds >= max_seconds:
                break
        self.indices = range(start, stop)
        return total_seconds

    def _count_values(self, count: int) -> None:
        """Add `count` numbers to the response's size, and fail the job above `MAX_VALUES`."""
        self._value_count += count
        if self._value_count > MAX_VALUES:
            self.error = TooLargeError(
                "answer_too_large",
                f"The response would exceed the limit of {MAX_VALUES:,} numbers. "
                "Send fewer or shorter items, or ask for fewer layers or classes.",
            )


class Batch:
    """Stores results or an error in each job. One job's error never fails another."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.model = jobs[0].model
        # Summed over the slices of a long job. "prepare" includes decoding.
        self.stage_seconds = {"prepare": 0.0, "forward": 0.0, "predict": 0.0}
        self._rows: list[OutputRow] = []

    def run_stages(self) -> None:
        self.prepare_inputs()
        self.run_forward()
        self.make_predictions()

    def prepare_inputs(self) -> None:
        start_time = perf_counter()
        entries = [(job, index) for job in self.jobs for index in job.indices]
        for stage in Job.decode_item, Job.prepare_item:
            for job, index in entries:
                try:
                    if not (job.error or isinstance(job.results[index], ServiceError)):
                        job.results[index] = stage(job, index)
                except Exception as error:
                    job.record_error(index, error)
        self._entries = [
            (job, index)
            for job, index in entries
            if not (job.error or isinstance(job.results[index], ServiceError))
        ]
        self._arrays = [job.results[index].array for job, index in self._entries]
        self.on_gpu = self.model.should_use_gpu(self._arrays)
        self.stage_seconds["prepare"] += perf_counter() - start_time

    def run_forward(self, *others: "Batch") -> None:
        """Run the forward pass, together with `others` of the same model and device."""
        start_time = perf_counter()
        batches = self, *others
        arrays = [array for batch in batches for array in batch._arrays]
        try:
            rows = iter(self.model.forward(arrays, on_gpu=self.on_gpu))
        except Exception as error:  # safe to log: an engine's errors contain no request content
            log.error("engine failed", model=self.model.name, reason=repr(error))
            rows = iter(())
            for job in (job for batch in batches for job in batch.jobs):
                job.error = UnavailableError("engine_failed", "The model failed to run. Retry.")
        for batch in batches:
            batch._rows = list(islice(rows, len(batch._arrays)))
            for job in batch.jobs:
                job.batch_size = len(arrays)
            batch.stage_seconds["forward"] += perf_counter() - start_time

    def make_predictions(self) -> None:
        start_time = perf_counter()
        for (job, index), row in zip(self._entries, self._rows, strict=False):
            try:
                job.results[index] = job.make_prediction(index, row)
            except Exception as error:
                job.record_error(index, error)
        self.stage_seconds["predict"] += perf_counter() - start_time
