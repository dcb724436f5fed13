"""The equations of `pylstm.cell`, written once over NumPy or CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pylstm.activations import Activation
from pylstm.cell import ACTIVATION_FIELDS, CLIP_FIELDS, Cell, Layer
from pylstm.engines.base import DifferentiableLayer, Engine, Group, State
from pylstm.engines.portable_gradients import PortableLayer, Recurrence, StepWeights
from pylstm.engines.runner import LayerRunner, RunnerGroup
from pylstm.kind import Kind
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array, Device

ACTIVATION_FUNCTIONS: dict[str, Callable[[Any, Array, float, float], Array]] = {
    "sigmoid": lambda xp, x, a, b: 1 / (1 + xp.exp(-x)),
    "tanh": lambda xp, x, a, b: xp.tanh(x),
    "identity": lambda xp, x, a, b: x,
    "relu": lambda xp, x, a, b: xp.maximum(x, 0),
    "relu6": lambda xp, x, a, b: xp.clip(x, 0, 6),
    "softsign": lambda xp, x, a, b: xp.where(xp.isinf(x), xp.sign(x), x / (1 + xp.abs(x))),
    "softplus": lambda xp, x, a, b: xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x))),
    "silu": lambda xp, x, a, b: xp.where(xp.isinf(x), xp.maximum(x, 0), x / (1 + xp.exp(-x))),
    "selu": lambda xp, x, a, b: 1.0507009873554805 * xp.where(x < 0, 1.6732632423543772 * xp.expm1(x), x),
    "exponential": lambda xp, x, a, b: xp.exp(x),
    "leaky_relu": lambda xp, x, a, b: xp.where(x < 0, a * x, x),
    "thresholded_relu": lambda xp, x, a, b: xp.where(x <= a, 0, x),
    "elu": lambda xp, x, a, b: xp.where(x < 0, a * xp.expm1(x), x),
    "affine": lambda xp, x, a, b: a * x + b,
    "scaled_tanh": lambda xp, x, a, b: a * xp.tanh(b * x),
    "hard_sigmoid": lambda xp, x, a, b: xp.clip(a * x + b, 0, 1),
}


def get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """The arithmetic dtype for results of `dtype`: the 16-bit types are only for storage."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


class PortableEngine(Engine):
    """Runs any cell, one layer at a time, with a few array operations a step."""

    kinds = frozenset({Kind.LSTM, Kind.GRU, Kind.RNN})
    options = frozenset(
        {
            *ACTIVATION_FIELDS,
            *CLIP_FIELDS,
            "peepholes",
            "projection",
            "forget_bias",
            "coupled",
            "reverse",
            "reset_after",
        }
    )

    def __init__(self, device: Device, dtype: np.dtype) -> None:
        self.device, self.dtype = device, dtype

    def can_fuse_layers(self, lower: Layer, upper: Layer) -> bool:
        return False

    def pack_layers(self, layers: Sequence[Layer], trace: bool) -> Group:
        return RunnerGroup(
            layers,
            lambda single_layer: PortableRunner(single_layer[0].cells[0], self.device, self.dtype),
            can_combine_directions=False,
        )

    def create_differentiable_layer(self, layer: Layer) -> DifferentiableLayer:
        def create_recurrence(cell: Cell, weights: StepWeights) -> Recurrence:
            return PortableRunner(cell, self.device, self.dtype, weights).compute_all_states

        return PortableLayer(layer.cells, create_recurrence, self.device, self.dtype)


class PortableRunner(LayerRunner):
    """One cell. `weights`, which are on the device already, replace the cell's own."""

    name = "portable"

    def __init__(self, cell: Cell, device: Device, dtype: np.dtype, weights: StepWeights | None = None) -> None:
        self._cell, self._device, self._dtype = cell, device, get_compute_dtype(dtype)
        transfer = device.upload_weights if weights is None else device.to_device
        W, R, bias, inner_bias, projection = weights or (
            cell.W,
            cell.R,
            cell.compute_total_bias(),
            cell.compute_inner_bias(),
            cell.projection,
        )
        self._W, self._R, self._bias, self._inner_bias, self._projection = (
            None if array is None else transfer(array.T, self._dtype) for array in (W, R, bias, inner_bias, projection)
        )
        self._peepholes = None if cell.peepholes is None else device.upload_weights(cell.peepholes, self._dtype)
        self.max_steps = self.max_rows = max(64, (1 << 24) // max(cell.W.shape))

    def run_plan(self, x: Array, plan: SequencePlan, state: State, y: Array | None, cell_states: Array | None) -> None:
        with np.errstate(all="ignore"):
            for result, out in zip(self.compute_all_states(x, plan, state), (y, cell_states), strict=False):
                if out is not None:
                    out[plan.get_table("index", x)] = result

    def compute_all_states(self, x: Array, plan: SequencePlan, state: State) -> list[Array]:
        """Update the state, and return each of its parts at every step, as batch rows."""
        to_device, index = self._device.to_device, plan.get_table("index", x)
        active_indices = plan.get_table("order", x)[: plan.nonempty_count]
        last_rows = plan.get_table("last_rows", x)[active_indices]
        with np.errstate(all="ignore"):
            results = self._run_recurrence(
                plan,
                to_device(x[index], self._dtype),
                [to_device(part[0][active_indices], self._dtype) for part in state],
            )
            for result, part in zip(results, state, strict=True):
                part[0][active_indices] = result[last_rows]
        return results

    def _run_recurrence(self, plan: SequencePlan, x: Array, previous_state: list[Array]) -> list[Array]:
        """Each part of the state at every step, from x, all as batch rows. A step reads the previous step's rows."""
        cell = self._cell
        z, *results = (
            self._device.xp.empty((plan.total_steps, n), self._dtype) for n in (len(cell.W), *cell.state_sizes)
        )
        self._device.matmul(x, self._W, z)
        step = {Kind.LSTM: self._run_lstm_step, Kind.GRU: self._run_gru_step, Kind.RNN: self._run_rnn_step}[cell.kind]
        for start, end in pairwise(plan.step_offsets.tolist()):
            next_state = [result[start:end] for result in results]
            step(z[start:end], [part[: end - start] for part in previous_state], next_state)
            previous_state = next_state
        return results

    def _run_lstm_step(self, z: Array, previous_state: list[Array], next_state: list[Array]) -> None:
        cell, matmul, (h, c) = self._cell, self._device.matmul, next_state
        sums = matmul(previous_state[0], self._R, z, add=True)
        if self._projection is None:
            self._apply_lstm_gates(sums, previous_state[1], h, c)
        else:
            unprojected = self._device.xp.empty(c.shape, self._dtype)
            self._apply_lstm_gates(sums, previous_state[1], unprojected, c)
            matmul(unprojected, self._projection, h)
            h[...] = self._clip_values(self._apply_activation(cell.proj_activation, h), cell.proj_clip)

    def _run_gru_step(self, z: Array, previous_state: list[Array], next_state: list[Array]) -> None:
        cell, H, (h,), z = self._cell, self._cell.hidden_size, previous_state, z + self._bias

        def multiply_recurrent(rows: Array) -> Array:
            return self._device.matmul(rows, self._R, self._device.xp.empty(z.shape, self._dtype))

        recurrent = multiply_recurrent(h)
        gates = self._apply_activation(
            cell.gate_activation, self._clip_values(z[:, : 2 * H] + recurrent[:, : 2 * H], cell.gate_clip)
        )
        reset, update = gates[:, :H], gates[:, H:]
        recurrent_term = (
            reset * (recurrent[:, 2 * H :] + self._inner_bias)
            if cell.reset_after
            else multiply_recurrent(reset * h)[:, 2 * H :]
        )
        n = self._apply_activation(cell.activation, self._clip_values(z[:, 2 * H :] + recurrent_term, cell.gate_clip))
        next_state[0][...] = (1 - update) * n + update * h

    def _run_rnn_step(self, z: Array, previous_state: list[Array], next_state: list[Array]) -> None:
        cell, sums = self._cell, self._device.matmul(previous_state[0], self._R, z, add=True) + self._bias
        next_state[0][...] = self._apply_activation(cell.activation, self._clip_values(sums, cell.gate_clip))

    def _apply_lstm_gates(self, sums: Array, previous_c: Array, h: Array, c: Array) -> None:
        """Write h, before any projection, and c, from W x + R h and the previous c."""
        cell, H, z = self._cell, self._cell.hidden_size, sums + self._bias

        def compute_gate(block: int, peephole: int, c: Array) -> Array:
            total = z[:, block * H : (block + 1) * H]
            if self._peepholes is not None:
                total = total + self._peepholes[peephole] * c
            return self._apply_activation(cell.gate_activation, self._clip_values(total, cell.gate_clip))

        i = compute_gate(0, 0, previous_c)
        f = 1 - i if cell.coupled else compute_gate(1, 1, previous_c)
        g = self._apply_activation(cell.activation, self._clip_values(z[:, 2 * H : 3 * H], cell.gate_clip))
        c[...] = self._clip_values(f * previous_c + i * g, cell.cell_clip)
        h[...] = compute_gate(3, 2, c) * self._apply_activation(cell.output_activation, c)

    def _apply_activation(self, function: Activation, x: Array) -> Array:
        return ACTIVATION_FUNCTIONS[function.name](self._device.xp, x, function.alpha, function.beta)

    def _clip_values(self, x: Array, bound: float | None) -> Array:
        return x if bound is None else self._device.xp.clip(x, -bound, bound)
