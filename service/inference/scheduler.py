"""Runs light jobs in batches on the event loop, and heavy work in slices on a thread.

Each request has a greenlet, so that its synchronous view can wait. All switching is here.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import Context, copy_context
from functools import partial
from statistics import median
from time import monotonic
from typing import Any

from greenlet import getcurrent, greenlet

from service.errors import make_overloaded_error
from service.inference.job import Batch, Job, Result

MAX_BATCH_SECONDS = 0.006  # estimated CPU time of a batch on the loop; a costlier job is offloaded
SLICE_SECONDS = 0.04  # of one slice of a job, on the thread
GPU_SLICE_SECONDS = 0.75  # the estimate is mostly the forward pass, which a GPU takes over
MAX_SHORT_SLICE_COUNT = 8  # jobs with more slices run one at a time
MAX_GPU_JOBS = 32  # in progress at once: enough to prepare one GPU batch while another runs
MAX_POOL_SIZE = 256  # idle greenlets kept for reuse, as creating one costs more than a switch
RATE_WINDOW = 9  # samples of a queue's drain rate; their median ignores a few slow items
_pool: list["Waiter"] = []


class Waiter(greenlet):
    """A request's greenlet. Only the loop may call `resume`."""

    function: Callable[[], None]  # not an argument of `run`, which a pooled greenlet would retain
    is_cancelled: Callable[[], bool]  # whether its client has disconnected
    job: Job
    cost: float  # in its current queue,
    arrival_time: float  # which it entered at this time
    has_offloaded = False

    resume = greenlet.switch  # returns when the greenlet next waits or ends

    def run(self) -> None:
        while True:
            self.function()
            self.__dict__.clear()
            if len(_pool) >= MAX_POOL_SIZE:
                return
            _pool.append(self)
            self.wait()

    def wait(self) -> None:
        assert self.parent is not None
        self.parent.switch()


def spawn_waiter(function: Callable[[], None], is_cancelled: Callable[[], bool]) -> None:
    """Run `function` in a new `contextvars` context, until it first waits or ends."""
    waiter = _pool.pop() if _pool else Waiter()
    waiter.gr_context = Context()
    waiter.function = function
    waiter.is_cancelled = is_cancelled
    waiter.resume()


class WaitQueue:
    """FIFO, but LIFO while clients time out: the oldest would disconnect before its response."""

    def __init__(self, timeout: float) -> None:
        self.waiters = deque[Waiter]()
        self._timeout = timeout
        self._seconds_per_waiter = deque[float](maxlen=RATE_WINDOW)
        self._lifo_end_time = self._last_take_time = 0.0
        self._last_take_count = 0

    def wait(self, waiter: Waiter, cost: float = 1) -> None:
        """Return when the caller of `take_waiters` resumes `waiter`. Raise a 503 if it is shed."""
        if not self.waiters:  # each backlog has its own drain rate
            self._seconds_per_waiter.clear()
            self._last_take_count = 0
        waiter.cost = cost
        waiter.arrival_time = monotonic()
        self.waiters.append(waiter)
        waiter.wait()

    def take_waiters(self, max_cost: float = 1) -> list[Waiter]:
        now = monotonic()
        taken = []
        while self.waiters:
            is_lifo = now < self._lifo_end_time
            if self.waiters[-1 if is_lifo else 0].cost > max_cost:
                break
            waiter = self.waiters.pop() if is_lifo else self.waiters.popleft()
            if not self._reject_if_stale(waiter, now):
                taken.append(waiter)
                max_cost -= waiter.cost
        if self._last_take_count:
            self._seconds_per_waiter.append((now - self._last_take_time) / self._last_take_count)
        self._last_take_time = now
        self._last_take_count = len(taken)
        return taken

    def shed_waiters(self) -> None:
        """Reject stale waiters, and those that the backlog would delay beyond the timeout."""
        samples = self._seconds_per_waiter
        interval = median(samples) if len(samples) > RATE_WINDOW // 2 else 0
        kept = deque[Waiter]()
        for waiter in self.waiters:
            if not self._reject_if_stale(waiter, monotonic(), delay=len(kept) * interval):
                kept.append(waiter)
        self.waiters = kept

    def _reject_if_stale(self, waiter: Waiter, now: float, delay: float = 0) -> bool:
        waited_seconds = now - waiter.arrival_time
        if waiter.is_cancelled():  # under overload, another client disconnects within as long
            self._lifo_end_time = max(self._lifo_end_time, now + waited_seconds)
        elif waited_seconds + delay <= self._timeout:
            return False
        asyncio.get_running_loop().call_soon(waiter.throw, make_overloaded_error("requests queued"))
        return True


class Semaphore(WaitQueue):
    """A request that `has_started` goes before the queue, and has no timeout."""

    def __init__(self, count: int, timeout: float) -> None:
        super().__init__(timeout)
        self._free_count = count
        self._started = deque[Waiter]()

    @contextmanager
    def acquire(self, waiter: Waiter, *, has_started: bool = False) -> Iterator[None]:
        if waiter.is_cancelled():
            raise make_overloaded_error("requests queued")
        if self._free_count:
            self._free_count -= 1
        elif has_started:
            self._started.append(waiter)
            waiter.wait()
        else:
            self.wait(waiter)
        try:
            yield
        finally:  # hand over at once, so that a request that acquires again alternates with others
            if successors := [self._started.popleft()] if self._started else self.take_waiters():
                asyncio.get_running_loop().call_soon(successors[0].resume)
            else:
                self._free_count += 1


class Scheduler:
    """Outside a `Waiter` (another WSGI server, a command), all work runs synchronously."""

    def __init__(
        self, queue_seconds: float = 0, record_batch: Callable[[Batch], None] = lambda _: None
    ) -> None:
        self.has_one_client = False  # so that a light job has no other to share a batch with
        self._record_batch = record_batch
        self._light_jobs = WaitQueue(queue_seconds)
        self._gpu_jobs = Semaphore(MAX_GPU_JOBS, queue_seconds)
        self._long_jobs = Semaphore(1, queue_seconds)
        self._thread = Semaphore(1, queue_seconds)  # a worker has one core
        self._executor = ThreadPoolExecutor(1)
        self._gpu_executor = ThreadPoolExecutor(1)  # blocks on the GPU in place of the loop
        self._gpu_batches = deque[Batch]()
        self._submit_times: dict[object, float] = {}  # by the future of each unfinished call

    def attach_loop(self, loop: asyncio.AbstractEventLoop, notify: Callable[[], None]) -> None:
        """Serve the greenlets of `loop`. `notify` must schedule a call of `run_queued_jobs`."""
        self._loop = loop
        self._notify = notify

    def run_job(self, job: Job) -> list[Result]:
        """Return a result for each item, in order, or raise `job.error`."""
        has_gpu = job.model.device != "cpu"
        slice_seconds = GPU_SLICE_SECONDS if has_gpu and not job.needs_details else SLICE_SECONDS
        waiter: Any = getcurrent()
        can_wait = type(waiter) is Waiter
        seconds = job.select_slice(0, slice_seconds) if can_wait else 0
        is_light = seconds <= MAX_BATCH_SECONDS
        if not can_wait or (is_light and self.has_one_client and not has_gpu):
            batch = Batch([job])
            batch.run_stages()
            self._record_batch(batch)
        elif is_light:
            self._notify()
            waiter.job = job
            self._light_jobs.wait(waiter, seconds)
        else:
            job.is_offloaded = True
            is_long = len(job.items) > MAX_SHORT_SLICE_COUNT * len(job.indices)
            semaphore = self._long_jobs if is_long else self._gpu_jobs
            with semaphore.acquire(waiter) if is_long or has_gpu else nullcontext():
                self._run_slices(job, waiter, slice_seconds)
        if job.error:
            raise job.error
        return job.results

    def offload_work[Value](self, function: Callable[[], Value]) -> Value:
        """Run `function` on the thread. Only a request's first call may time out in the queue."""
        if not isinstance(waiter := getcurrent(), Waiter):
            return function()
        with self._thread.acquire(waiter, has_started=waiter.has_offloaded):
            waiter.has_offloaded = True
            in_context = partial(copy_context().run, function)
            future = self._submit_call(self._executor, in_context, waiter.resume)
            waiter.wait()
        return future.result()

    def run_queued_jobs(self) -> bool:
        """Run queued light jobs, as one batch for each model. Return whether any remain."""
        waiters_by_model = defaultdict(list)
        for waiter in self._light_jobs.take_waiters(MAX_BATCH_SECONDS):
            waiters_by_model[waiter.job.model].append(waiter)
        for waiters in waiters_by_model.values():
            batch = Batch([waiter.job for waiter in waiters])
            try:
                batch.prepare_inputs()
                if batch.on_gpu:
                    self._submit_to_gpu(batch, partial(self._finish_batch, batch, waiters))
                else:
                    batch.run_forward()
                    self._finish_batch(batch, waiters)
            except Exception as error:  # otherwise they would wait forever
                for waiter in waiters:
                    waiter.throw(error)
        return bool(self._light_jobs.waiters)

    def shed_requests(self) -> None:
        for queue in self._light_jobs, self._gpu_jobs, self._long_jobs, self._thread:
            queue.shed_waiters()

    def get_busy_seconds(self) -> float:
        """Return the age of the oldest call that is running on a thread."""
        now = monotonic()
        return now - min([now, *self._submit_times.values()])

    def _finish_batch(self, batch: Batch, waiters: Sequence[Waiter]) -> None:
        batch.make_predictions()
        self._record_batch(batch)
        for waiter in waiters:
            waiter.resume()

    def _run_slices(self, job: Job, waiter: Waiter, slice_seconds: float) -> None:
        """Release the thread after each slice, and during a GPU's forward pass."""
        batch = Batch([job])
        while job.indices and not job.error:
            if job.model.device == "cpu":
                self.offload_work(batch.run_stages)
            else:
                self.offload_work(batch.prepare_inputs)
                self._submit_to_gpu(batch, waiter.resume)
                waiter.wait()
                self.offload_work(batch.make_predictions)
            job.select_slice(job.indices.stop, slice_seconds)
        self._record_batch(batch)

    def _submit_to_gpu(self, batch: Batch, callback: Callable[[], object]) -> None:
        self._gpu_batches.append(batch)
        self._submit_call(self._gpu_executor, self._run_gpu_batches, callback)

    def _run_gpu_batches(self) -> None:
        """Merge all waiting batches. The calls submitted for the later ones then find none."""
        groups = defaultdict(list)
        for _ in range(len(self._gpu_batches)):
            batch = self._gpu_batches.popleft()
            groups[batch.model, batch.on_gpu].append(batch)
        for first, *others in groups.values():
            first.run_forward(*others)

    def _submit_call[Value](
        self, executor: Executor, function: Callable[[], Value], callback: Callable[[], object]
    ) -> Future[Value]:
        """Call `function` on `executor`, and then `callback` on the loop."""
        future = executor.submit(function)
        self._submit_times[future] = monotonic()
        future.add_done_callback(self._submit_times.pop)
        future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(callback))
        return future
