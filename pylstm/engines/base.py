"""The one interface between the driver and the engines."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from pylstm.cell import Layer, get_cells
from pylstm.errors import InputError
from pylstm.kind import Kind
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array, Device

# One part of the state, such as h, indexed by cell: a (cells, B, width) array, or a list of (B, width) arrays where
# the widths differ.
type StatePart = Any
type State = tuple[StatePart, ...]  # the parts that the cells' kind names: (h, c) or (h,)

DIFFERENTIABLE_FIELDS = (
    "W",
    "R",
    "bias",
    "recurrent_bias",
    "projection",
)  # the fields of `Cell` that engines differentiate
type LayerWeights = Sequence[Sequence[Array | None]]  # for each cell, an array or None for each of those fields


def get_arrays_by_field(cell_weights: Sequence[Array | None]) -> dict[str, Array]:
    """One cell's entry of `LayerWeights`, keyed by field name, without the absent fields."""
    return {name: array for name, array in zip(DIFFERENTIABLE_FIELDS, cell_weights, strict=True) if array is not None}


class Group(ABC):
    """Packed layers that run in one call: all forward, all reverse or all bidirectional. Threads may share it."""

    name: str  # what `lstm.engine` says
    max_steps: int  # the longest chunk that one call may take
    max_rows: int  # the most steps, over all sequences, that one call may take

    @abstractmethod
    def run_chunk(
        self,
        x: Array,
        plan: SequencePlan,
        steps: range | None,
        state: State,
        y: Array | None,
        cell_states: Array | None,
    ) -> None:
        """Run one chunk, which has at least one step. x and y are contiguous, and all is in the engine's dtype.

        x:      (plan.row_count, I). Rows outside the chunk may hold anything.
        plan:   a forward plan. A reverse cell runs it backwards.
        steps:  the steps to run, in each cell's processing order (`SequencePlan.slice_steps`), or None for all.
                A group of several bidirectional layers is never cut in time.
        state:  this group's entries, in the plan's own sequence order. They are updated in place.
        y:      (plan.row_count, width) for the last layer, directions side by side, or None to skip it.
                Only the chunk's rows are written.
        cell_states: like y, for c at every step. None unless the group was packed with `trace`.
        """

    def try_call(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        offsets: Any,
        time_major: bool,
        output: bool,
        mask: Any = None,
        reset: Any = None,
    ) -> tuple[Any, Any] | None:
        """The fast path of a call, where this group is the whole model. The arguments are the caller's, unvalidated.

        It returns `y, state`, or None, having changed nothing, for arguments that it does not recognize. The general
        path then runs. If `output` is False, y may be None.
        """
        return None

    def try_step(self, frame: Any, state: Any, out: Any, slots: Any = None) -> tuple[Any, Any] | None:
        """The same for a step. With `slots`, a list of distinct indices, it steps those rows of `state` in place."""
        return None


class DifferentiableLayer(ABC):
    """The forward and backward pass of one layer, in all its directions. Threads may share it.

    It holds only shapes: each call passes the weights, so `vjp` and torch's autograd function share it. The cells are
    standard LSTMs, with or without a projection, or `reset_after` GRUs. All arrays are contiguous, on the engine's
    device and in its dtype, and shaped as for `Group.run_chunk`. The plan is never split, and has at least one step.
    """

    @abstractmethod
    def forward(self, weights: LayerWeights, x: Array, plan: SequencePlan, state: State, y: Array) -> Any:
        """Run as `Group.run_chunk` does, and return the tape: what `backward` needs besides the weights and x.

        The caller may modify the state and y afterwards, so the tape must not refer to them.
        """

    @abstractmethod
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
        """Compute the gradients. It may be called again with the same tape.

        weights, x, plan:  as passed to `forward`.
        dy:         like y, or None for zeros. Rows outside the plan may hold anything.
        dstate:     the gradient of the final state, updated in place to that of the initial state.
        dx:         like x, or None to skip it. Only the plan's rows are written.
        gradients:  like weights. Each array is overwritten, and None skips that gradient.
        """


class Engine(ABC):
    """Packs layers for one device and precision."""

    device: Device
    dtype: np.dtype  # of the input that groups read, and of their results
    kinds: ClassVar[frozenset[Kind]]  # the cells that it runs
    options: ClassVar[frozenset[str]]  # the keys of `Cell.options` that it supports

    def validate_layers(self, layers: Sequence[Layer]) -> None:
        """Refuse a kind or an option that this engine has not declared, which it would otherwise ignore."""
        for cell in get_cells(layers):
            unknown = [name for name in cell.options if name != "kind" and name not in self.options]
            if cell.kind not in self.kinds or unknown:
                feature = f"the option {unknown[0]}" if cell.kind in self.kinds else f"cells of kind {cell.kind!r}"
                raise InputError(f"The engine for {self.device.name} does not support {feature}.")

    @abstractmethod
    def can_fuse_layers(self, lower: Layer, upper: Layer) -> bool:
        """Whether two layers with the same directions, one feeding the other unchanged, can share a group."""

    @abstractmethod
    def pack_layers(self, layers: Sequence[Layer], trace: bool) -> Group:
        """Pack layers that `can_fuse_layers` accepted. With `trace` there is one, and it returns c at each step."""

    def allocate_output(self, shape: tuple[int, ...]) -> Array:
        """An uninitialized array on the engine's device, in its dtype and with the alignment that it prefers."""
        return self.device.xp.empty(shape, self.dtype)

    def create_differentiable_layer(self, layer: Layer) -> DifferentiableLayer:
        """Create the passes for any weights of `layer`'s shapes. The caller applies its merge and its output flip."""
        raise InputError(f"The engine for {self.device.name} does not support gradients.")
