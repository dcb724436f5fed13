"""`python -m tests.gpu.hardware.benchmark [--compile-only] [TABLE...]`: pylstm's public call against torch.

TF32 is off on both sides. PYLSTM_GPU_ENGINE forces an engine, which shows what the selection rule gains or loses.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.workloads import WORKLOADS, Workload
from tests.gpu import harness
from tests.gpu.hardware.comparison import Comparison
from tests.gpu.hardware.timing import print_table

LARGE = [
    Workload("pyannote", "speaker segmentation", 60, 128, 4, 32, 589, "both"),
    Workload("medaka", "genome polishing", 10, 128, 2, 100, 1000, "both"),
    Workload("windows", "sliding windows", 1, 50, 2, 4096, 60),
    Workload("hydrology", "rainfall and runoff", 32, 256, 1, 256, 365),
    Workload("basecall", "nanopore reads", 384, 384, 1, 256, 200),
    Workload("half-768", "cuDNN's static algorithm", 768, 768, 1, 16, 256),
    Workload("wide", "a wide layer at a large batch", 1024, 1024, 1, 128, 50),
    Workload("step-1024", "many streams", 256, 256, 1, 1024, 1, step=True),
]
TRAINING = [
    Workload("series", "time series", 1, 50, 2, 32, 60),
    Workload("forecast", "time series", 24, 128, 2, 64, 100),
    Workload("hydrology", "rainfall and runoff", 32, 256, 1, 64, 365),
    WORKLOADS["tagger"],
    WORKLOADS["events"],
    Workload("policy", "reinforcement learning", 64, 256, 1, 8, 128, kind="gru"),
    Workload("online", "online learning", 16, 64, 1, 1, 200),
    Workload("language", "language model", 650, 650, 2, 20, 35),
]


def draw_workloads(count, seed):
    """Log-uniform shapes, of both kinds."""
    rng, workloads = np.random.default_rng(seed), []
    for _ in range(count):
        I, H, B, T = map(round, np.exp(rng.uniform(np.log([4, 24, 4, 4]), np.log([600, 1100, 1024, 200]))).tolist())
        kind, direction = rng.choice(["lstm", "gru"]).item(), "both" if rng.random() < 0.3 else "forward"
        ragged = rng.random() < 0.3
        name = f"{kind} {I}x{H} B{B} T{T}" + " both" * (direction == "both") + " ragged" * ragged
        workloads.append(Workload(name, "", I, H, 1, B, T, direction, ragged, kind=kind))
    return workloads


TABLES = {
    "lstm": (WORKLOADS.values(), {}),
    "gru": ([replace(workload, kind="gru") for workload in WORKLOADS.values()], {}),
    "float16": ([*WORKLOADS.values(), *LARGE[3:6]], {"precision": "float16"}),
    "peepholes": ([WORKLOADS["forecast"], WORKLOADS["tts"]], {"peepholes": True}),
    "large": (LARGE, {}),
    "random": (draw_workloads(24, 0), {}),
    "training": (TRAINING, {"training": True}),
    "random-training": (draw_workloads(12, 1), {"training": True}),
}


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, and time nothing")
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    options = parser.parse_args(arguments)
    torch.backends.cudnn.allow_tf32 = False
    with harness.use_real_gpu(), ThreadPoolExecutor(1 if harness.IS_DRY_RUN else os.cpu_count()) as pool:
        pending = {name: pool.map(partial(Comparison, **TABLES[name][1]), TABLES[name][0]) for name in options.tables}
        tables = {name: list(comparisons) for name, comparisons in pending.items()}
        for name, comparisons in tables.items():
            if not options.compile_only:
                print_table(name, map(Comparison.measure_times, comparisons))


if __name__ == "__main__":
    main()
