"""Running one explicit tiling of the persistent kernels against the float64 reference."""

from contextlib import contextmanager

import pytest

from pylstm.engines.gpu.kernels.source import CellConfig
from pylstm.engines.gpu.persistent import dispatch
from pylstm.engines.gpu.persistent.tiling import Pass, make_tiling
from pylstm.kind import Kind
from pylstm.support import cuda
from tests import models
from tests.gpu import harness
from tests.gpu.checks import check_call, check_gradients, load_on_gpu

# kind, H, slices, threads, sequences per tile, whether clusters are allowed, dtype. The exchange follows from them.
CASES = {
    "block": ("lstm", 13, 4, 64, 2, True, "float32"),
    "cluster": ("gru", 21, 8, 64, 4, True, "float32"),
    "cluster-of-9": ("lstm", 34, 16, 64, 1, True, "float32"),
    "global": ("lstm", 20, 8, 64, 8, False, "float32"),
    "global-32-slices": ("gru", 11, 32, 128, 2, False, "float32"),
    "block-tensor-cores": ("gru", 8, 8, 64, 8, True, "float16"),
    "cluster-tensor-cores": ("lstm", 19, 8, 64, 8, True, "float16"),
    "global-tensor-cores": ("lstm", 40, 8, 128, 8, False, "float16"),
}


@contextmanager
def force_tiling(kind, hidden_size, slices, threads, batch, allow_cluster, dtype):
    """Replace the selection rule. Yield a bidirectional model, whose every call uses this tiling."""

    def choose_kernels(gpu, shape, forced_engine):
        passes = (Pass.TRAINING, Pass.BACKWARD) if shape.training else (Pass.INFERENCE,)
        options = slices, threads, batch, allow_cluster, dtype == "float16"
        tilings = [make_tiling(gpu, shape.config, kernel_pass, *options) for kernel_pass in passes]
        assert all(tilings) and shape.config == CellConfig(Kind(kind), hidden_size, dtype)
        return dispatch.KernelChoice(shape.config, *tilings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "choose_kernels", choose_kernels)
        yield load_on_gpu(models.make_model(3, hidden_size, direction="both", kind=kind), dtype)


def check_tiling(case):
    """Run ragged input over several tiles, with an empty sequence and a partial tile, forward and backward."""
    with force_tiling(*case) as model:
        batch = case[4] + 3
        lengths = [(5 * index + 4) % 7 for index in range(batch)]
        lengths[1] = 0
        check_call(model, models.random_normal(batch, 6, 3), models.random_state(model.weights, batch), lengths=lengths)
        assert model.engine == "persistent"
        if model.precision == "float32":
            check_gradients(model, batch, 6, lengths)


def check_all_tilings():
    """For a sanitizer to watch. CuPy's pool would hide the ends of arrays."""
    with harness.use_real_gpu(), cuda.get_cupy().cuda.using_allocator(None), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYLSTM_GPU_ENGINE", "")
        for case in CASES.values():
            check_tiling(case)
        for options in ({"kind": "gru"}, {"peepholes": True, "P": 2}):  # the step kernel, then the fused gates
            check_call(load_on_gpu(models.make_model(3, 5, **options)), models.random_normal(7, 1, 3))
    return len(CASES)


if __name__ == "__main__":
    print(f"{check_all_tilings()} tilings match the reference")
