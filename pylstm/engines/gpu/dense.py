"""The shapes of a dense call, derived once for each shape of x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pylstm.cell import Layer, get_cells
from pylstm.engines.gpu.persistent import RowLayout
from pylstm.support.arrays import Array


class DenseShape(NamedTuple):
    rows: RowLayout
    y_shape: tuple[int, ...]
    state_shapes: list[tuple[int, ...]]
    has_time_axis: bool
    has_batch_axis: bool
    time_major: bool

    @classmethod
    def from_input(
        cls, layers: Sequence[Layer], x_shape: tuple[int, ...], has_time_axis: bool, time_major: bool
    ) -> DenseShape | None:
        """Return None if x is empty or does not fit the layers."""
        if len(x_shape) - has_time_axis not in (1, 2) or x_shape[-1] != layers[0].input_size or 0 in x_shape:
            return None
        has_batch_axis, cell = len(x_shape) - has_time_axis == 2, layers[0].cells[0]
        time_major = time_major or not (has_time_axis and has_batch_axis)
        axes = x_shape[:-1] if time_major else x_shape[1::-1]
        steps, batch = axes[0] if has_time_axis else 1, axes[-1] if has_batch_axis else 1
        state_shapes = [(len(get_cells(layers)), *[batch] * has_batch_axis, size) for size in cell.state_sizes]
        y_shape = *x_shape[:-1], len(layers[-1].cells) * cell.output_size
        rows = RowLayout.from_dense(steps, batch, time_major, cell.reverse)
        return cls(rows, y_shape, state_shapes, has_time_axis, has_batch_axis, time_major)

    def view_as_steps(self, array: Array) -> Array:
        """Return a (T, B, width) view of x or y, in processing order."""
        steps = array if self.has_time_axis else array[None]
        steps = steps[:, None] if not self.has_batch_axis else steps if self.time_major else steps.swapaxes(0, 1)
        return steps[::-1] if self.rows.reverse else steps
