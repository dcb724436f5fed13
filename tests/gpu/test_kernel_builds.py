"""The kernels under NVIDIA's compiler. compile_sweep.py covers every tiling."""

from pathlib import Path

import numpy as np
import pytest

from pylstm.engines.gpu.fused import build_gates_source
from pylstm.engines.gpu.kernels import nvrtc
from pylstm.engines.gpu.kernels.source import CellConfig
from pylstm.engines.gpu.persistent.layer import build_step_source
from pylstm.engines.gpu.persistent.tiling import Pass, choose_tiling
from pylstm.kind import Kind
from tests import models
from tests.gpu import nvidia
from tests.gpu.checks import ALL_OPTIONS
from tests.gpu.compile_sweep import GPUS, find_problems, use_downloaded_nvrtc
from tests.process import run_isolated

pytestmark = [
    pytest.mark.double,
    pytest.mark.skipif(not nvidia.find_file("nvidia/cu13/lib/libnvrtc.so.13"), reason="run tests/gpu/nvidia.py"),
]


def compile_samples():
    """One kernel for each architecture, which together cover each exchange and pass; then the other kernels."""
    use_downloaded_nvrtc()
    cell = models.make_cell(3, 256, **ALL_OPTIONS).cells[0]
    samples = [
        (CellConfig(Kind.GRU, 128), Pass.BACKWARD),
        (CellConfig(Kind.LSTM, 512, "float16"), Pass.INFERENCE),
        (CellConfig(Kind.LSTM, 64), Pass.TRAINING),
        (CellConfig.from_cell(cell, np.dtype("f4")), Pass.INFERENCE),
    ]
    jobs = [
        (choose_tiling(gpu, *sample, 1, 1).build_source(packed=True), gpu.capability)
        for gpu, sample in zip(GPUS, samples, strict=True)
    ]
    jobs += [(build_step_source(samples[1][0]), (7, 5)), (build_gates_source(cell, np.dtype("f8")), (9, 0))]
    return [problem for job in jobs for problem in find_problems(*job)]


def test_kernels_compile_without_spills():
    assert run_isolated(compile_samples) == []


def count_compilations(cache_directory):
    use_downloaded_nvrtc()
    compile_source, calls = nvrtc.compile_source, []
    nvrtc.compile_source = lambda *arguments: calls.append(arguments) or compile_source(*arguments)
    source, counts = 'extern "C" __global__ void run_kernel() {}', []
    for damage_cache in (False, False, True):
        if damage_cache:
            (path,) = Path(cache_directory, "pylstm", "kernels").iterdir()
            path.write_bytes(path.read_bytes()[:-1])
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", cache_directory)
            assert nvrtc.get_cubin(source, (8, 0)).startswith(b"\x7fELF")
        counts.append(len(calls))
    return counts


def test_disk_cache_is_reused_unless_truncated(tmp_path):
    assert run_isolated(count_compilations, str(tmp_path)) == [1, 1, 2]
