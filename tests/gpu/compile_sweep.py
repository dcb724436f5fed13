"""`python -m tests.gpu.compile_sweep`: compile each layout that the rule selects with NVRTC, and report spills."""

import os
import re
import site
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from pylstm.engines.gpu.kernels import nvrtc
from pylstm.engines.gpu.kernels.launch import GpuProperties
from pylstm.engines.gpu.kernels.source import CellConfig
from pylstm.engines.gpu.persistent.tiling import Pass, choose_tiling
from pylstm.kind import Kind
from tests.gpu import nvidia

GPUS = [
    GpuProperties((7, 5), 40, 64 << 10),  # T4
    GpuProperties((8, 0), 108, 163 << 10),  # A100
    GpuProperties((8, 6), 84, 99 << 10),  # A40
    GpuProperties((9, 0), 132, 227 << 10),  # H100 and H200
]
MODES = [("float32", kernel_pass) for kernel_pass in Pass] + [("float16", Pass.INFERENCE)]


def use_downloaded_nvrtc():
    """Let cuda-pathfinder, from CuPy's directory, find the wheel that nvidia.py downloaded. It changes the process."""
    sys.path.append(str(nvidia.get_directory("cupy")))
    directories = [*site.getsitepackages(), str(nvidia.get_directory("cuda"))]
    site.getsitepackages = lambda *prefixes: directories


def find_problems(source, capability):
    """Return the compiler's warnings and nonzero spill counts."""
    log = nvrtc.compile_source(source, capability, "--ptxas-options=-v", "--no-cache").log
    assert "spill stores" in log
    return re.findall(r"warning.*|[1-9]\d* bytes (?:stack frame|spill stores)", log)


def list_tilings(gpu):
    """Return the tiling with the largest H, and so the most registers, for each layout of the threads."""
    tilings = {}
    for hidden_size, kind, (dtype, kernel_pass) in product(range(16, 1300, 16), (Kind.LSTM, Kind.GRU), MODES):
        for batch in (1 << exponent for exponent in range(13)):
            if tiling := choose_tiling(gpu, CellConfig(kind, hidden_size, dtype), kernel_pass, batch, 1):
                layout = tiling.exchange, tiling.slices, tiling.batch, tiling.tensor_cores
                tilings[kind, dtype, kernel_pass, *layout] = tiling
    return list(tilings.values())


def main():
    use_downloaded_nvrtc()
    jobs = [(gpu, tiling) for gpu in GPUS for tiling in list_tilings(gpu)]
    failure_count = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda job: find_problems(job[1].build_source(packed=False), job[0].capability), jobs)
        for (gpu, tiling), problems in zip(jobs, results, strict=True):
            if problems:
                failure_count += 1
                print(gpu.capability, *tiling.config[:3], *tiling[1:], problems, flush=True)
    print(f"{len(jobs) - failure_count} of {len(jobs)} tilings compile without spills or warnings")
    return failure_count > 0


if __name__ == "__main__":
    sys.exit(main())
