"""Dask.

`pylstm run --scheduler` on a cluster within this machine, against the same run with no cluster. Each part is 67 MB of
ragged rows, 256 float32 a step, run through two layers of 256, on workers that have started without pylstm.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

from distributed import LocalCluster

from benchmarks.report import ResultLine, report_speedup
from benchmarks.serving_parquet import create_case, write_part
from pylstm import datasets
from pylstm.engines.cpu import get_default_thread_count

_LOCAL_SCHEDULER_OPTIONS = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    _, lstm, x, offsets = create_case(seed)
    workers = min(get_default_thread_count(), 8)
    with TemporaryDirectory() as directory:
        source = Path(directory, "in")
        source.mkdir()
        for part in range(4 * workers):
            write_part(source / f"{part}.parquet", x, offsets, 1)
        run = partial(datasets.run, lstm, source)
        local_seconds = timeit(partial(run, Path(directory, "alone"), threads=workers), number=1)
        with LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=_LOCAL_SCHEDULER_OPTIONS,
        ) as cluster:
            cluster_seconds = timeit(
                partial(run, Path(directory, "spread"), scheduler=cluster.scheduler_address), number=1
            )
    label = f"Speed of {4 * workers} parts on {workers} local workers, against {workers} threads and no cluster"
    return [report_speedup(label, cluster_seconds, local_seconds)]
