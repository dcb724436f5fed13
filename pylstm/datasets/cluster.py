"""Parquet parts on a Dask cluster. Dask schedules the tasks, and retries those of a lost worker."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from distributed import Client, KilledWorker, as_completed

from pylstm.datasets.job import Job
from pylstm.datasets.parquet import run_part
from pylstm.datasets.parquet_output import Part
from pylstm.errors import Error


def run_parts(job: Job, parts: Sequence[Part], scheduler: str, advance: Callable[[int], object]) -> None:
    # Dask gives a task one thread, and keeps a worker's cores busy with as many tasks.
    job = replace(job, settings=job.settings | {"threads": job.settings.get("threads") or 1})
    with Client(scheduler, set_as_default=False) as client:
        # Send the job as a task's result: each worker keeps one copy of that, and so packs the model once.
        # `client.scatter` would be lighter on the scheduler, but its data is lost with the workers that hold it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            job_future = client.submit(pickle.loads, pickle.dumps(job), pure=False)
        tasks = {client.submit(run_part, job_future, part, pure=False, priority=part.row_count): part for part in parts}
        for task in as_completed(tasks, loop=client.loop):
            try:
                task.result()
            except KilledWorker as error:
                raise Error(f"Every worker that ran {tasks[task].source} died: {error}") from None
            advance(tasks.pop(task).row_count)
            task.release()  # or Dask would run it again if its worker were lost
