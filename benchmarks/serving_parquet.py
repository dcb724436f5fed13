"""Parquet.

The file holds 2 GB of float32, 256 a step, in ragged rows, as pyarrow writes it by default. `pylstm run` is timed once,
from the page cache until its output is on the disk, against the library call on the same rows in memory. Decoding,
encoding and the model share the same cores.
"""

from __future__ import annotations

import os
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.report import ResultLine
from pylstm import datasets
from pylstm.bench.timing import format_duration, measure_median
from pylstm.lstm import LSTM
from pylstm.weights import Weights, from_arrays, stack

WIDTH = 256
GROUP_STEPS = 1 << 16


def create_case(seed: int) -> tuple[LSTM, LSTM, np.ndarray, np.ndarray]:
    """A model of one layer and one of two, and a row group's steps and offsets."""
    rng = np.random.default_rng(seed)

    def create_cell(I: int, H: int) -> Weights:
        W, R = (rng.uniform(-(H**-0.5), H**-0.5, (4 * H, n)).astype(np.float32) for n in (I, H))
        return from_arrays(W, R)

    x = rng.standard_normal((GROUP_STEPS, WIDTH), np.float32)
    ends = np.cumsum(rng.lognormal(np.log(60), 0.6, GROUP_STEPS).astype(np.int32) + 1)
    offsets = np.concatenate([[0], ends[ends < GROUP_STEPS], [GROUP_STEPS]]).astype(np.int32)
    return LSTM(create_cell(WIDTH, 256)), LSTM(stack(create_cell(WIDTH, 256), create_cell(256, 256))), x, offsets


def run_benchmark(rounds: int, seed: int, size: float = 2e9) -> list[ResultLine]:
    one_layer, two_layers, x, offsets = create_case(seed)
    groups, lines = max(1, round(size / x.nbytes)), []
    with TemporaryDirectory() as directory:
        source, target = Path(directory, "in.parquet"), Path(directory, "out.parquet")
        write_part(source, x, offsets, groups)
        for name, lstm, final in (
            ("two layers", two_layers, False),
            ("one layer", one_layer, False),
            ("one layer", one_layer, True),
        ):
            library_seconds = groups * measure_median(partial(lstm.final if final else lstm, x, offsets=offsets), 1)
            start = time.perf_counter()
            datasets.run(lstm, source, target, final=final)
            elapsed_seconds = time.perf_counter() - start
            target.unlink()
            label = f"`pylstm run{' --final' * final}`, {name} of 256: share of the library's throughput"
            text, share = (
                f"({format_duration(elapsed_seconds)} against {format_duration(library_seconds)})",
                library_seconds / elapsed_seconds,
            )
            lines.append(ResultLine(label, f"{share:.0%} {text}", data={"share": share}))
    return lines


def write_part(path: Path, x: np.ndarray, offsets: np.ndarray, groups: int) -> None:
    steps = pa.FixedSizeListArray.from_arrays(x.reshape(-1), x.shape[1])
    table = pa.table({"id": np.arange(len(offsets) - 1), "x": pa.ListArray.from_arrays(offsets, steps)})
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(groups):
            writer.write_table(table)
    os.sync()
