"""cuDNN and the portable engine, on the doubles and on a real GPU. tests/core covers the interface in float32."""

import numpy as np
import pytest

import pylstm
from pylstm.engines.gpu.cudnn import splitting
from pylstm.engines.gpu.cudnn.network import Network
from tests import models, oracle
from tests.compare import assert_close, to_numpy
from tests.gpu import harness
from tests.gpu.checks import TOLERANCES, check_call, check_forms, load_on_gpu, pop_forward_calls

MODELS = {
    "stacked": lambda: models.make_model(3, 5, 3),
    "both": lambda: models.make_model(3, 5, 3, "both"),
    "reverse": lambda: models.make_model(3, 5, 2, "reverse"),
    "mixed": lambda: models.make_model(
        3, [5, 5, 4, 4], direction=["both", "reverse", "forward", "forward"], merge="ave"
    ),
    "projected": lambda: models.make_model(3, 7, 2, "both", P=3, forget_bias=1),
    "no biases": lambda: models.make_model(3, 5, 2, biases=0),
    "wide": lambda: models.make_model(3, 200),
    "unlike directions": lambda: pylstm.bidirectional(models.make_cell(3, 5), models.make_cell(3, 4, peepholes=True)),
    "gru": lambda: models.make_model(3, 5, 2, "both", kind="gru"),
    "mixed gru": lambda: models.make_model(
        3, [5, 5, 4], direction=["reverse", "reverse", "forward"], kind="gru", biases=1
    ),
    "portable gru": lambda: models.make_model(3, 5, kind="gru", reset_after=False),
    "portable": lambda: models.make_model(3, 5, 1, "both", P=6, cell_clip=0.7, gate_activation="hard_sigmoid_0.2"),
}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", MODELS)
def test_each_precision(cupy, name, precision):
    check_forms(load_on_gpu(MODELS[name](), precision))


@pytest.mark.parametrize("options", [{}, {"peepholes": True}], ids=["cudnn", "portable"])
def test_tf32_is_opt_in(cupy, monkeypatch, options):
    monkeypatch.setenv("CUPY_TF32", "1")
    weights, x = models.make_model(256, 256, **options), models.random_normal(16, 3, 256)
    exact = oracle.run_reference(weights, x)[0]
    errors = {
        precision: np.abs(load_on_gpu(weights, precision)(x)[0] - exact).max() for precision in ("float32", "tf32")
    }
    assert errors["float32"] < 1e-5 < errors["tf32"] < 5e-3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("dtype", ["f8", "f2", "i1", "?", "bfloat16"])
def test_gpu_input_of_any_type_and_strides(cupy, dtype, precision):
    lstm = load_on_gpu(models.make_model(3, 5), precision)
    x = (models.random_normal(3, 8, 2) * 2).astype(dtype)
    y, _ = lstm(cupy.asarray(x).transpose(2, 1, 0)[:, ::-2])
    assert_close(y, oracle.run_reference(lstm.weights, x.T[:, ::-2])[0], TOLERANCES[precision])


def test_unaligned_input(cupy):
    lstm, x = (
        load_on_gpu(models.make_model(1, 3, direction=["forward", "reverse"]), "float16"),
        models.random_normal(9, 1).astype("f2"),
    )
    for start in range(1, 4):
        assert_close(
            lstm(cupy.asarray(x)[start:]), oracle.run_reference(lstm.weights, x[start:]), TOLERANCES["float16"]
        )


def test_large_host_array_is_not_pinned(cupy, monkeypatch):
    lstm, x = load_on_gpu(models.make_model(3, 5)), models.random_normal(4, 6, 3)
    monkeypatch.setattr("pylstm.engines.gpu.device._PINNED_BYTES", 64)
    monkeypatch.delattr(cupy, "array")
    assert_close(lstm(x.astype(">f8")), oracle.run_reference(lstm.weights, x))


@pytest.mark.parametrize("name", ["stacked", "both", "reverse", "unlike directions", "gru"])
@pytest.mark.parametrize(("limit", "value"), [("MAX_STEPS", 4), ("MAX_BATCH", 3), ("MAX_ELEMENTS", 600)])
def test_splitting_at_reduced_limits(cupy, monkeypatch, name, limit, value):
    monkeypatch.setattr(splitting, limit, value)
    check_forms(load_on_gpu(MODELS[name]()), B=7)


def test_long_sequence_is_split_from_short_ones(machine, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_ELEMENTS", 40 * 80)
    lstm = load_on_gpu(models.make_model(3, 5, 2, "both"))
    check_call(
        lstm,
        models.random_normal(12, 20, 3),
        models.random_state(lstm.weights, 12),
        lengths=[1] * 5 + [20, 0, 2] + [1] * 4,
    )
    assert pop_forward_calls(machine, "steps", "batch", "layers") == [(20, 2, 2), (1, 9, 2)]


def test_batch_above_cudnn_limit(cupy):
    y, _ = load_on_gpu(models.make_cell_k())(cupy.asarray(np.tile(models.K_X, (70_000, 1, 1))))
    assert_close(to_numpy(y)[..., 0], np.tile(models.K_Y, (70_000, 1)))


def test_chunks_fit_32_bit_indices(machine, monkeypatch):
    """The gates of this batch have 2^33 elements. Only the arithmetic is left out."""
    shapes = []
    monkeypatch.setattr(
        Network, "run_inference", lambda self, weights, operands: shapes.append(operands.x.shape[:2]) or (0, 0)
    )
    load_on_gpu(models.make_model(1, 1024)).final(np.zeros((64, 1 << 15, 1), np.float32))
    assert sum(T * B for T, B in shapes) == 1 << 21
    assert max(T * B for T, B in shapes) * 4 * 1024 < 1 << 31


def test_batch_beyond_32_bit_indices_on_gpu():
    with harness.use_real_gpu():
        cupy = pylstm.support.cuda.get_cupy()
        if harness.IS_DRY_RUN or cupy.cuda.Device().mem_info[0] < 24 << 30:
            pytest.skip("needs 24 GiB on a real GPU")
        lstm, (B, T) = load_on_gpu(models.make_model(64, 64), "float16"), (1 << 14, 2100)
        rows = models.random_normal(2, T, 64).astype(np.float16)
        x = cupy.empty((B, T, 64), np.float16)
        x[:-1], x[-1] = cupy.asarray(rows[0]), cupy.asarray(rows[1])
        for lengths in (None, [T - 1] + [T] * (B - 1)):
            y, _ = lstm(x, lengths=lengths)
            assert y.size > 1 << 31
            assert_close(y[-2:], oracle.run_reference(lstm.weights, rows)[0], 2 * TOLERANCES["float16"])
        del x, y
        cupy.get_default_memory_pool().free_all_blocks()


def test_second_gpu(machine):
    cupy, x = pylstm.support.cuda.get_cupy(), models.random_normal(2, 4, 3)
    first, second = (load_on_gpu(MODELS["unlike directions"](), device=device) for device in ("cuda", "cuda:1"))
    assert (first.device, second.device) == ("cuda:0", "cuda:1")
    for lstm in (first, second):
        assert_close(lstm(x), oracle.run_reference(lstm.weights, x))
    assert cupy.cuda.runtime.getDevice() == 0
    with pytest.raises(pylstm.InputError, match="x is on cuda:0, but this model runs on cuda:1"):
        second(cupy.asarray(x))
    with cupy.cuda.Device(1):
        assert load_on_gpu(models.make_cell_k()).device == "cuda:1"
        check_call(second, x)


def test_rejects_unexpected_block_size(machine, monkeypatch):
    regions = pylstm._cudnn.Rnn.get_weight_blocks
    monkeypatch.setattr(
        pylstm._cudnn.Rnn, "get_weight_blocks", lambda *arguments: [(*r[:4], r[4] + 1) for r in regions(*arguments)]
    )
    with pytest.raises(pylstm.DeviceError, match=r"cuDNN reports 16 values .* but the block's shape is \(5, 3\)"):
        load_on_gpu(models.make_model(3, 5))


@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f8"])
def test_plan_moves_rows_of_any_float_dtype(cupy, dtype):
    plan = pylstm.SequencePlan.from_lengths(cupy.asarray([2.0, 0.0, 3.0]), reverse=True)
    flat = np.arange(10).reshape(5, 2).astype(dtype)
    batch = plan.to_batch(cupy.asarray(flat))
    assert batch.dtype == flat.dtype and (to_numpy(batch) == flat[[4, 1, 3, 0, 2]]).all()
    assert (to_numpy(plan.to_sequence(batch, cupy.asarray(flat), add=True)) == flat + flat).all()
    assert to_numpy(plan.last(batch)).astype(float).tolist() == [[0, 1], [0, 0], [4, 5]]


@pytest.mark.parametrize("inner_size", [0, 5])
def test_batched_matmul(cupy, inner_size):
    device = load_on_gpu(models.make_cell_k()).executor.device
    a, b = models.random_normal(2, 3, inner_size), models.random_normal(2, 4, inner_size)
    assert_close(device.batched_matmul(cupy.asarray(a), cupy.asarray(b).swapaxes(1, 2)), a @ b.swapaxes(1, 2))
