"""The backward pass of the portable engine, written once over NumPy or CuPy arrays.

The forward pass keeps the state after every step. The gates are computed again from those, for all steps at once.
With a prime for the state after a step, d for a gradient of the loss, and du = dh' (or projection.T dh'), an LSTM has

    dc' += du * o * (1 - tanh(c')^2)              dz_o = du * tanh(c') * o * (1 - o)
    dz_i = dc' * g * i * (1 - i)                  dz_f = dc' * c * f * (1 - f)
    dz_g = dc' * i * (1 - g^2)                    dc = dc' * f,  dh = R.T dz

A GRU's candidate n reads W_n x + b_n directly, but m = R_n h + rb_n through the reset gate, so the sums with x and
those with h have different gradients in that block:

    dz_n = dh' * (1 - z) * (1 - n^2)              dz_z = dh' * (h - n) * z * (1 - z)
    dz_r = dz_n * m * r * (1 - r)                 dm = dz_n * r,  dh = dh' * z + R.T (dz_r, dz_z, dm)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pylstm.cell import Cell
from pylstm.engines.base import DifferentiableLayer, LayerWeights, State, get_arrays_by_field
from pylstm.kind import Kind
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array, Device

type Recurrence = Callable[[Array, SequencePlan, State], list[Array]]  # as `PortableRunner.compute_all_states`


class StepWeights(NamedTuple):
    """One cell's weights on the device, with the biases combined as in `Cell.total_bias` and `Cell.inner_bias`."""

    W: Array
    R: Array
    bias: Array
    inner_bias: Array | None
    projection: Array | None


class PortableLayer(DifferentiableLayer):
    """Runs the directions one after the other. `create_recurrence` returns a direction's forward pass."""

    def __init__(
        self,
        cells: Sequence[Cell],
        create_recurrence: Callable[[Cell, StepWeights], Recurrence],
        device: Device,
        dtype: np.dtype,
    ) -> None:
        self._cells, self._create_recurrence = cells, create_recurrence
        self._device, self._xp, self._dtype = device, device.xp, dtype

    def forward(self, weights: LayerWeights, x: Array, plan: SequencePlan, state: State, y: Array) -> Any:
        tape = []
        for k, directed_plan, columns in self._iterate_directions(plan):
            initial_state = [part[k][directed_plan.get_table("order", x)[: plan.nonempty_count]] for part in state]
            recurrence = self._create_recurrence(self._cells[k], self._combine_biases(k, weights))
            states = recurrence(x, directed_plan, tuple(part[k : k + 1] for part in state))
            y[:, columns][directed_plan.get_table("index", x)] = states[0]
            tape.append([self._xp.concatenate(pair) for pair in zip(initial_state, states, strict=True)])
        return tape

    def backward(
        self,
        weights: LayerWeights,
        x: Array,
        plan: SequencePlan,
        tape: Any,
        dy: Array | None,
        dstate: State,
        dx: Array | None,
        gradients: LayerWeights,
    ) -> None:
        for k, directed_plan, columns in self._iterate_directions(plan):
            index, active_indices = (
                directed_plan.get_table("index", x),
                directed_plan.get_table("order", x)[: plan.nonempty_count],
            )
            state_gradients = [part[k][active_indices] for part in dstate]
            with np.errstate(all="ignore"):
                dy_rows = None if dy is None else dy[:, columns][index]
                outputs = get_arrays_by_field(gradients[k])
                requested_fields = [*outputs] + ["x"] * (dx is not None)
                cell_backward = _CellBackward(
                    self._cells[k], self._combine_biases(k, weights), self._device, self._dtype
                )
                results = cell_backward.compute_gradients(
                    x[index], directed_plan, tape[k], dy_rows, state_gradients, requested_fields
                )
                if dx is not None:
                    dx[index] = dx[index] + results.pop("x") if k else results.pop("x")
            for part, initial_state in zip(dstate, state_gradients, strict=True):
                part[k][active_indices] = initial_state
            for name, output in outputs.items():
                output[...] = results[name]

    def _combine_biases(self, cell_index: int, weights: LayerWeights) -> StepWeights:
        cell, (W, R, *biases, projection) = self._cells[cell_index], weights[cell_index]
        bias, recurrent_bias = (self._xp.zeros(len(cell.W), self._dtype) if b is None else b for b in biases)
        if cell.kind == Kind.LSTM:
            return StepWeights(W, R, bias + recurrent_bias, None, projection)
        total, gate_rows = bias.copy(), 2 * cell.hidden_size
        total[:gate_rows] += recurrent_bias[:gate_rows]
        return StepWeights(W, R, total, recurrent_bias[gate_rows:], None)

    def _iterate_directions(self, plan: SequencePlan) -> Iterator[tuple[int, SequencePlan, slice]]:
        """Each cell's index, its plan, and its columns of y."""
        for k, cell in enumerate(self._cells):
            start = k * self._cells[0].output_size
            yield k, plan.slice_steps(None, cell.reverse), slice(start, start + cell.output_size)


class _CellBackward:
    """One cell's backward pass, on batch rows."""

    def __init__(self, cell: Cell, weights: StepWeights, device: Device, dtype: np.dtype) -> None:
        self._kind, self._H, self._device, self._xp, self._dtype = cell.kind, cell.hidden_size, device, device.xp, dtype
        self._W, self._R, self._bias, self._inner_bias, self._projection = weights

    def compute_gradients(
        self,
        x: Array,
        plan: SequencePlan,
        states: list[Array],
        dy: Array | None,
        state_gradients: list[Array],
        requested_fields: list[str],
    ) -> dict[str, Array]:
        """The gradients named in `requested_fields`: fields of the cell, and "x".

        `states` has each part of the state before the first step and then after every step. `state_gradients` has the
        gradient of each part for the sequences that run, longest first, and is updated in place.
        """
        xp, H = self._xp, self._H
        # Counting the first state as a step, each row's state is as many rows back as the step before had sequences.
        row_distances = np.repeat(np.concatenate([[plan.nonempty_count], plan.batch_sizes[:-1]]), plan.batch_sizes)
        h, *c = (part[xp.asarray(np.arange(plan.total_steps) + plan.nonempty_count - row_distances)] for part in states)
        input_sums, recurrent_sums = (
            self._multiply_matrices(x, self._W.T) + self._bias,
            self._multiply_matrices(h, self._R.T),
        )
        dh = xp.zeros(h.shape, self._dtype) if dy is None else dy  # accumulates the total gradient of each step's h'
        # dz and `recurrent` start as the factors that need no gradient. The loop multiplies in the rest.
        if self._kind == Kind.LSTM:
            i, f, g, o = self._split_gates(input_sums + recurrent_sums)
            i, f, g, o = self._compute_sigmoid(i), self._compute_sigmoid(f), xp.tanh(g), self._compute_sigmoid(o)
            tanh_c = xp.tanh(states[1][plan.nonempty_count :])
            dz = xp.concatenate([g * i * (1 - i), c[0] * f * (1 - f), i * (1 - g * g), tanh_c * o * (1 - o)], axis=1)
            recurrent, c_factor = dz, o * (1 - tanh_c * tanh_c)
        else:
            r, z, _ = self._split_gates(self._compute_sigmoid(input_sums + recurrent_sums))
            m = recurrent_sums[:, 2 * H :] + self._inner_bias
            n = xp.tanh(input_sums[:, 2 * H :] + r * m)
            n_factor = (1 - z) * (1 - n * n)
            gates = [n_factor * m * r * (1 - r), (h - n) * z * (1 - z)]
            dz, recurrent = (
                xp.concatenate([*gates, candidate_factor], axis=1) for candidate_factor in (n_factor, n_factor * r)
            )

        for start, end in reversed(list(pairwise(plan.step_offsets.tolist()))):
            rows, running = slice(start, end), slice(end - start)
            dh[rows] += state_gradients[0][running]
            if self._kind == Kind.LSTM:
                du = dh[rows] if self._projection is None else self._multiply_matrices(dh[rows], self._projection)
                dc = state_gradients[1][running] + du * c_factor[rows]
                dz[rows] *= xp.concatenate([dc, dc, dc, du], axis=1)
                state_gradients[0][running], state_gradients[1][running] = (
                    self._multiply_matrices(dz[rows], self._R),
                    dc * f[rows],
                )
            else:
                repeated_dh = xp.concatenate([dh[rows]] * 3, axis=1)
                dz[rows] *= repeated_dh
                recurrent[rows] *= repeated_dh
                state_gradients[0][running] = self._multiply_matrices(recurrent[rows], self._R) + dh[rows] * z[rows]

        formulas: dict[str, Callable[[], Array]] = {
            "x": lambda: self._multiply_matrices(dz, self._W),
            "W": lambda: self._multiply_matrices(dz.T, x),
            "R": lambda: self._multiply_matrices(recurrent.T, h),
            "bias": lambda: dz.sum(axis=0),
            "recurrent_bias": lambda: recurrent.sum(axis=0),
            "projection": lambda: self._multiply_matrices(dh.T, o * tanh_c),
        }
        return {name: formulas[name]() for name in requested_fields}

    def _split_gates(self, z: Array) -> list[Array]:
        return [z[:, start : start + self._H] for start in range(0, z.shape[1], self._H)]

    def _compute_sigmoid(self, z: Array) -> Array:
        return 1 / (1 + self._xp.exp(-z))

    def _multiply_matrices(self, a: Array, b: Array) -> Array:
        a, b = self._device.to_device(a, self._dtype), self._device.to_device(b, self._dtype)
        return self._device.matmul(a, b, self._xp.empty((len(a), b.shape[1]), self._dtype))
