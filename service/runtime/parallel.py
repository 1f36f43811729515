"""An ordered, streaming parallel map, for the commands that score many items."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from itertools import islice
from time import perf_counter
from typing import Any

from loky import cpu_count  # respects the cgroup's CPU quota
from tqdm import tqdm

from service.errors import UnavailableError
from service.runtime.allocator import enable_buffer_reuse

SERIAL_SECONDS = 0.08  # an input that takes less starts no workers
PROCESS_CHUNK_SECONDS = 0.1  # hides the cost of dispatch, and leaves little idle time at the end
THREAD_CHUNK_SECONDS = 1.0  # above a network round trip, and below the server's queue timeout
MAX_CHUNK_SIZE = 512  # items: two full batches
CHUNK_GROWTH = 4  # limits how far the cost of a few cheap items is extrapolated
CHUNKS_PER_WORKER = 3  # queued chunks keep a worker busy while an earlier, slower one is awaited

_function: Callable[[list[Any]], Iterable[Any]]  # global, so that workers inherit it unpickled
tqdm.set_lock(threading.RLock())  # its default lock starts a resource tracker process


def _run_chunk(chunk: list[Any]) -> tuple[list[Any], float]:
    """Return the outputs, and the seconds per item."""
    start_time = perf_counter()
    return list(_function(chunk)), (perf_counter() - start_time) / len(chunk)


def _initialise_worker() -> None:
    def exit_with_parent() -> None:  # an orphaned worker would wait on its queue forever
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_chunks(
    chunks: Iterator[list[Any]], worker_count: int, threads: bool
) -> Iterator[tuple[list[Any], float]]:
    yield from map(_run_chunk, islice(chunks, 1))  # not timed: it pays for lazy initialisation
    deadline = perf_counter() + SERIAL_SECONDS
    for chunk in chunks:
        yield _run_chunk(chunk)
        if worker_count != 1 and perf_counter() >= deadline:
            break
    else:
        return
    executor: futures.Executor = futures.ThreadPoolExecutor(worker_count)
    if not threads:
        context = multiprocessing.get_context("fork")  # workers share the loaded model
        executor = futures.ProcessPoolExecutor(worker_count, context, _initialise_worker)
    submitted = (executor.submit(_run_chunk, chunk) for chunk in chunks)
    try:
        pending = deque(islice(submitted, CHUNKS_PER_WORKER * worker_count))
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(submitted, 1))
    except futures.BrokenExecutor as error:
        detail = "A worker process was killed, perhaps for lack of memory. Try fewer --workers."
        raise UnavailableError("engine_failed", detail) from error
    finally:
        executor.shutdown(cancel_futures=True)


def map_chunks[Item, Output](
    function: Callable[[list[Item]], Iterable[Output]],
    items: Iterable[Item],
    worker_count: int | None,
    *,
    threads: bool = False,
) -> Iterator[Output]:
    """Yield the outputs of `function` for consecutive chunks of `items`, in order.

    This forks, so it is only for a command that owns its process, one call at a time. `threads` is
    for a function that waits on I/O. The chunk size follows the measured cost of an item.
    """
    global _function
    _function = function
    enable_buffer_reuse()
    if "torch" not in sys.modules:  # whose extensions would report frozen objects as leaks
        gc.freeze()  # collections skip the loaded modules, in each worker and at exit
    iterator = iter(items)
    chunk_size = 1
    chunks = iter(lambda: list(islice(iterator, chunk_size)), [])
    target_seconds = THREAD_CHUNK_SECONDS if threads else PROCESS_CHUNK_SECONDS
    for outputs, item_seconds in _run_chunks(chunks, worker_count or cpu_count(), threads):
        target_size = 1 + int(target_seconds / item_seconds)
        chunk_size = min(target_size, CHUNK_GROWTH * chunk_size, MAX_CHUNK_SIZE)
        yield from outputs
