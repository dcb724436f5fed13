"""The persistent kernels give identical bits on every repeat, while other streams compete for the multiprocessors."""

import numpy as np
import pytest

import pylstm
from pylstm.engines.gpu.persistent.dispatch import choose_kernels
from pylstm.support import cuda
from tests import models
from tests.gpu import harness
from tests.gpu.checks import load_on_gpu

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # from a failed first-use check

REPEAT_COUNT = 300


@pytest.mark.parametrize("disable_clusters", [False, True], ids=["default", "global exchange"])
@pytest.mark.parametrize(
    ("kind", "H", "direction", "batch"),
    [("lstm", 50, "both", 300), ("lstm", 256, "both", 32), ("gru", 128, "forward", 256), ("lstm", 650, "forward", 20)],
)
def test_gradients_repeat_on_gpu(force_engine, monkeypatch, kind, H, direction, batch, disable_clusters):
    with harness.use_real_gpu():
        if harness.IS_DRY_RUN:
            pytest.skip("needs a real GPU")
        force_engine("persistent")
        if disable_clusters:
            monkeypatch.setattr("pylstm.engines.gpu.persistent.tiling._CLUSTER_CAPABILITY", (99, 0))
        choose_kernels.cache_clear()
        cupy, model = cuda.get_cupy(), load_on_gpu(models.make_model(8, H, 1, direction, kind=kind))
        plan = pylstm.SequencePlan.from_lengths(np.random.default_rng(0).integers(1, 60, batch))
        x, matrix = cupy.asarray(models.random_normal(plan.row_count, 8)), cupy.ones((2048, 2048), "f4")

        def run_both_passes():
            y, _, backward = model.vjp(x, plan=plan)
            gradients = backward(y, x=False, weights=False).state
            return y, gradients[0]

        expected, mismatches = run_both_passes(), []
        cupy.cuda.runtime.deviceSynchronize()
        *streams, competing_stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
        for repeat in range(REPEAT_COUNT):
            with streams[repeat % 2]:
                mismatches += [(a != b).any() for a, b in zip(run_both_passes(), expected, strict=True)]
            with competing_stream:
                cupy.tanh(matrix) if repeat % 8 else matrix @ matrix
        cupy.cuda.runtime.deviceSynchronize()
        choose_kernels.cache_clear()
        assert not any(mismatches)
