"""The scheduler's GPU path, with the CPU engine in place of a GPU's."""

import asyncio
import threading
from functools import partial

import pytest

from service.inference.job import Job
from service.inference.model import Model
from service.inference.scheduler import Scheduler, spawn_waiter
from service.preprocessing.limits import Limits
from service.schemas import Options
from service.store.catalog import Store


def test_offloaded_jobs_share_a_gpu_batch(monkeypatch):
    model = Model(Store().locate_version("sentiment"))
    scheduler = Scheduler(queue_seconds=60)
    texts = [word * 1500 for word in ("good ", "dull ", "fine ", "poor ")]
    jobs = [Job(model, [text], Options(), Limits()) for text in texts]
    expected = [scheduler.run_job(Job(model, [text], Options(), Limits()))[0] for text in texts]
    all_prepared = threading.Barrier(2)
    model.device = "cuda:0"
    model._gpu_engine = model.engine
    monkeypatch.setattr(model.task, "estimate_seconds", lambda _: 0.05)
    scheduler._gpu_executor.submit(all_prepared.wait, 30)  # the GPU is busy meanwhile

    async def run_jobs():
        scheduler.attach_loop(asyncio.get_running_loop(), lambda: None)
        for job in jobs:
            spawn_waiter(partial(scheduler.run_job, job), lambda: False)
        while len(scheduler._gpu_batches) < len(jobs):
            await asyncio.sleep(0.001)
        all_prepared.wait()
        while any(job.indices for job in jobs):  # empty after the last slice
            await asyncio.sleep(0.001)

    asyncio.run(asyncio.wait_for(run_jobs(), 30))
    assert [job.batch_size for job in jobs] == [4] * 4
    for job, prediction in zip(jobs, expected, strict=True):
        assert job.results[0]["probabilities"] == pytest.approx(prediction["probabilities"], 1e-4)
