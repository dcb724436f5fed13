"""Starting up.

Each figure is from a fresh interpreter. The checkpoint holds an LSTM (1024 -> 1024, two layers) amid 1 GB of other
tensors, and is dropped from the page cache before `pylstm.load` reads and packs that LSTM.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measurement import run_isolated
from benchmarks.memory import measure_peak_increase
from benchmarks.report import ResultLine, format_megabytes
from benchmarks.workloads import Workload
from pylstm.bench.timing import format_duration
from pylstm.lstm import load

IMPORT = "import numpy, time; start = time.perf_counter(); import pylstm; print(time.perf_counter() - start)"


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    seconds = median(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3 * rounds))
    lines = [ResultLine("`import pylstm`, beyond NumPy", format_duration(seconds), {"seconds": seconds})]
    lstm = Workload("checkpoint", "", 1024, 1024, 2, 1, 1).create_weights(seed).export("torch")
    size = sum(array.nbytes for array in lstm.values())
    for path in _write_checkpoints({f"encoder.lstm.{name}": array for name, array in lstm.items()}):
        seconds, memory_increase = run_isolated(_measure_load, path)
        lines.append(
            ResultLine(
                f"Loading an LSTM of {format_megabytes(size)} from a 1 GB `{path.suffix}` file",
                f"{format_duration(seconds)}, and {memory_increase / size:.1f}x its size in memory",
                {"seconds": seconds, "bytes": memory_increase},
            )
        )
    return lines


def _write_checkpoints(lstm: dict[str, np.ndarray]) -> Iterator[Path]:
    from safetensors.numpy import save_file

    blocks = [(f"blocks.{k}.weight", np.full((2500, 2500), k, np.float32)) for k in range(40)]
    tensors = dict([*blocks[:20], *lstm.items(), *blocks[20:]])
    with TemporaryDirectory() as directory:
        save_file(tensors, path := Path(directory, "model.safetensors"))
        yield path
        path.unlink()
        if find_spec("torch"):
            import torch

            torch.save({"model": {k: torch.tensor(a) for k, a in tensors.items()}}, path := Path(directory, "model.pt"))
            yield path


def _measure_load(path: Path) -> tuple[float, int]:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    memory_increase = measure_peak_increase(lambda: load(path))
    return time.perf_counter() - start, memory_increase
