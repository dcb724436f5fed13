"""The first-use check of a compiled kernel: a few steps on random weights, against the portable engine in float64."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pylstm.cell import Cell, Layer
from pylstm.engines.gpu.kernels.source import CellConfig
from pylstm.engines.gpu.persistent.backend import ArrayBackend
from pylstm.engines.gpu.persistent.layer import KernelLayer, PersistentLayer
from pylstm.engines.gpu.persistent.operands import CellWeights, RowLayout, StatePair
from pylstm.engines.portable import PortableEngine
from pylstm.errors import DeviceError
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import HOST

_STEPS, _INPUT_SIZE = 5, 4  # five steps reuse both exchange buffers and both phases of their barriers
# Of the largest expected value. The backend may compute the gradient of R in TF32.
_TOLERANCES, _PRODUCT_TOLERANCE = {"float32": 1e-4, "float16": 1e-2}, 1e-2


def check_layer(backend: ArrayBackend, layer: KernelLayer, tile_batch: int, packed: bool) -> None:
    """Raise DeviceError on a mismatch. The batch fills one tile of `tile_batch` sequences and starts another."""
    for name, actual, expected in _run_comparison(backend, layer, tile_batch + 1, packed):
        tolerance = _PRODUCT_TOLERANCE if name == "dR" else _TOLERANCES[layer.config.dtype]
        is_finite = np.abs(expected) < np.finfo(actual.dtype).max  # an unbounded activation may overflow
        error = np.abs(actual[is_finite] - expected[is_finite]).max(initial=0)
        if not error <= tolerance * np.abs(expected[is_finite]).max(initial=1):
            raise DeviceError(f"{name} differs from the portable engine's by {error:.1e}.")


def _run_comparison(
    backend: ArrayBackend, layer: KernelLayer, batch: int, packed: bool
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name of each result, the kernel's value and the reference value."""
    config, rng = layer.config, np.random.default_rng(0)
    steps = _STEPS if isinstance(layer, PersistentLayer) else 1
    plan, rows = _make_layouts(backend, np.array([steps] * (batch - 1) + [min(steps, 2)]), packed)
    cell, engine = _draw_cell(rng, config), PortableEngine(HOST, np.dtype(np.float64))
    state_shape = len(config.kind.state_names), 1, batch, config.hidden_size
    y_shape = plan.row_count, config.hidden_size
    shapes = (plan.row_count, _INPUT_SIZE), y_shape, state_shape, state_shape
    x, dy, state, dstate = host_arrays = [_draw_values(rng, *shape) for shape in shapes]
    device_x, device_dy, first, d_last = (backend.upload_array(array.astype(config.dtype)) for array in host_arrays)
    tensors = cell.W, cell.R, cell.bias, cell.recurrent_bias, cell.peepholes
    weights = [CellWeights(*(None if t is None else backend.upload_array(t.astype(config.dtype)) for t in tensors))]

    device_y, last = backend.allocate_zeros(y_shape, config.dtype), backend.allocate_zeros(state_shape, config.dtype)
    tape = layer.forward(backend, weights, device_x, rows, StatePair(tuple(first), tuple(last)), device_y)
    y = np.zeros(y_shape)
    if tape is None:
        engine.pack_layers([Layer((cell,))], False).run_chunk(x, plan, None, tuple(state), y, None)
    else:
        reference, host_weights = engine.create_differentiable_layer(Layer((cell,))), [(*tensors[:4], None)]
        reference_tape = reference.forward(host_weights, x, plan, tuple(state), y)
    yield "y", backend.download_array(device_y), y
    yield "The final state", backend.download_array(last), state
    if tape is None or not isinstance(layer, PersistentLayer):
        return

    d_first, dR, d_bias = (backend.allocate_zeros(a.shape, config.dtype) for a in (state, cell.R, cell.R[:, 0]))
    gradients, state_gradients = [CellWeights(None, dR, d_bias)], StatePair(tuple(d_last), tuple(d_first))
    layer.backward(backend, weights, device_x, rows, tape, device_dy, state_gradients, None, gradients)
    expected = None, np.empty(cell.R.shape), np.empty(len(cell.R)), None, None
    reference.backward(host_weights, x, plan, reference_tape, dy, tuple(dstate), None, [expected])
    results = map(backend.download_array, (d_first, dR, d_bias))
    yield from zip(("dstate", "dR", "d_bias"), results, (dstate, *expected[1:3]), strict=True)


def _make_layouts(backend: ArrayBackend, lengths: np.ndarray, packed: bool) -> tuple[SequencePlan, RowLayout]:
    """Describe the same rows for both engines. `lengths` is sorted, longest first."""
    plan = SequencePlan.from_lengths(lengths)
    if not packed:
        return plan, RowLayout.from_plan(backend, plan)
    packed_plan = SequencePlan(plan.lengths, plan.starts, plan.row_count, kept_rows=np.argsort(plan.index))
    return packed_plan, RowLayout.from_batch_sizes(backend, plan.batch_sizes)


def _draw_cell(rng: np.random.Generator, config: CellConfig) -> Cell:
    hidden_size, gate_width = config.hidden_size, config.gate_count * config.hidden_size
    W, R, bias, recurrent_bias = (
        _draw_values(rng, gate_width, *columns) for columns in ((_INPUT_SIZE,), (hidden_size,), (), ())
    )
    R /= 1 << hidden_size.bit_length() // 2
    peepholes = _draw_values(rng, 3, hidden_size) if config.peepholes else None
    return Cell(W, R, bias, recurrent_bias, peepholes, kind=config.kind, **config.get_options())


def _draw_values(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Multiples of 1/16, which are exact in float16 and TF32."""
    return rng.integers(-8, 9, shape, np.int8) / 16
