import os
import threading
from itertools import count, islice

import pytest

from service.errors import UnavailableError
from service.runtime import parallel
from service.runtime.parallel import map_chunks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _start_workers_at_once(monkeypatch):
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", 0)


def tag_with_process_id(chunk):
    return [(item, os.getpid()) for item in chunk]


def test_workers_keep_the_order_and_read_a_bounded_number_of_items_ahead():
    items = count()
    outputs = map_chunks(tag_with_process_id, items, 2)
    values, process_ids = zip(*islice(outputs, 20_000), strict=True)
    outputs.close()
    assert values == tuple(range(20_000))
    assert set(process_ids) - {os.getpid()}
    assert next(items) <= 20_000 + 2 * parallel.CHUNKS_PER_WORKER * parallel.MAX_CHUNK_SIZE


def test_a_small_input_starts_no_worker():
    outputs = map_chunks(tag_with_process_id, range(2), None)
    assert list(outputs) == [(0, os.getpid()), (1, os.getpid())]


def test_threads_run_concurrently():
    barrier = threading.Barrier(3, timeout=30)
    call_indices = count()

    def wait_for_other_threads(chunk):
        if 2 <= next(call_indices) <= 4:  # the first two chunks run alone
            barrier.wait()
        return chunk

    assert list(map_chunks(wait_for_other_threads, range(999), 3, threads=True)) == list(range(999))


def test_a_killed_worker_is_reported():
    with pytest.raises(UnavailableError, match="worker process was killed"):
        list(map_chunks(lambda chunk: os._exit(1) if 50 in chunk else chunk, range(99), 2))
