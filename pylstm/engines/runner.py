"""For engines that run a whole plan at a time: the group that passes them each direction and each time window."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from pylstm.cell import Layer
from pylstm.engines.base import Group, State, StatePart
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array, get_namespace


class LayerRunner(ABC):
    """Packed layers. If they are bidirectional, the second direction runs the plan backwards."""

    name: str
    max_steps: int
    max_rows: int

    @abstractmethod
    def run_plan(self, x: Array, plan: SequencePlan, state: State, y: Array | None, cell_states: Array | None) -> None:
        """As `Group.run_chunk`, for all steps of a plan that may be reversed. The outputs may be column slices."""


class RunnerGroup(Group):
    """Runs both directions of a layer in one runner where it can, and else one after the other.

    `create_runner` packs layers. `can_combine_directions` says whether it accepts both directions at once.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        create_runner: Callable[[Sequence[Layer]], LayerRunner],
        can_combine_directions: bool,
    ) -> None:
        self._last_layer, self._create_runner = layers[-1], create_runner
        self._combined_runner = (
            create_runner(layers) if can_combine_directions or not self._last_layer.bidirectional else None
        )
        runners = [self._combined_runner] if self._combined_runner else self._per_direction_runners
        self.name = " + ".join(dict.fromkeys(runner.name for runner in runners))
        self.max_steps = min(runner.max_steps for runner in runners)
        self.max_rows = min(runner.max_rows for runner in runners)

    @cached_property
    def _per_direction_runners(self) -> list[LayerRunner]:
        return [self._create_runner([Layer((cell,))]) for cell in self._last_layer.cells]

    def run_chunk(
        self,
        x: Array,
        plan: SequencePlan,
        steps: range | None,
        state: State,
        y: Array | None,
        cell_states: Array | None,
    ) -> None:
        if steps is not None and len(steps) == plan.max_length:
            steps = None
        # In a time window, the two directions work on opposite ends of each sequence, so they cannot share a call.
        if self._combined_runner and (steps is None or not self._last_layer.bidirectional):
            self._combined_runner.run_plan(
                x, plan.slice_steps(steps, self._last_layer.cells[0].reverse), state, y, cell_states
            )
            return
        first_cell = self._last_layer.cells[0]
        for k, runner in enumerate(self._per_direction_runners):
            y_columns, cell_state_columns = (
                get_direction_columns(y, first_cell.output_size, k),
                get_direction_columns(cell_states, first_cell.hidden_size, k),
            )
            runner.run_plan(
                x,
                plan.slice_steps(steps, reverse=k == 1),
                tuple(part[k : k + 1] for part in state),
                y_columns,
                cell_state_columns,
            )


@contextmanager
def use_contiguous_state(state: State) -> Iterator[State]:
    """Each part of the state as one contiguous (cells, B, width) array. Changes to a copy are copied back."""
    contiguous_parts = tuple([_make_contiguous(part) for part in state])
    yield contiguous_parts
    for part, contiguous_part in zip(state, contiguous_parts, strict=True):
        if contiguous_part is not part:
            for k in range(len(part)):
                part[k][...] = contiguous_part[k]


def _make_contiguous(part: StatePart) -> Array:
    if isinstance(part, list):
        return get_namespace(part[0]).stack(part)
    return part if part.flags.c_contiguous else part.copy()


def get_direction_columns(rows: Array | None, forward_width: int, direction: int) -> Array | None:
    """One direction's columns of a bidirectional result, whose first direction has `forward_width` columns."""
    return None if rows is None else rows[:, forward_width:] if direction else rows[:, :forward_width]
