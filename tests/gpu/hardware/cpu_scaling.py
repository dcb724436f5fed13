"""`python -m tests.gpu.hardware.cpu_scaling`: the CPU engine at 1 to 16 threads, since a GPU host has many cores."""

import os
from functools import partial

import numpy as np

from benchmarks.workloads import WORKLOADS
from pylstm.lstm import Recurrent
from tests.gpu.hardware.timing import time_calls

THREAD_COUNTS = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]


def main():
    print(f"{'CPU engine, us at threads':26}", *(f"{count:8}" for count in THREAD_COUNTS))
    for name in ("forecast", "tts", "speaker", "tagger", "db-1024", "bulk"):
        workload = WORKLOADS[name]
        weights, lengths = workload.create_weights(0), workload.create_lengths(0)
        x = np.random.default_rng(0).standard_normal((workload.B, workload.T, workload.I), np.float32)
        models = [Recurrent.from_weights(weights, threads=count) for count in THREAD_COUNTS]
        calls = [partial(model, x, lengths=lengths, time_major=False) for model in models]
        for call in calls:
            assert np.array_equal(call()[0], calls[0]()[0]), f"{name} depends on the thread count"
        print(f"{name:26}", *(f"{1e6 * time_calls(call, synchronize=False)[0]:8.0f}" for call in calls))


if __name__ == "__main__":
    main()
