"""The input of a comparison, and the difference between two models' outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pylstm.errors import InputError
from pylstm.lstm import Recurrent
from pylstm.weights import Weights

LENGTHS = (7, 12, 1, 4)  # unsorted, and long enough for a missing forget bias to affect y

# One sequence's state: (h, c) for an LSTM and (h,) for a GRU. Each part has a vector for every cell.
type State = tuple[Sequence[np.ndarray], ...]


class SequenceOutput(NamedTuple):
    """The output for one sequence."""

    y: np.ndarray  # (T, width), or (width,) from a model that returns only its last step
    state: State | None = None


# Runs one (T, I) float32 sequence from a state, or from the model's initial state.
type Runtime = Callable[[np.ndarray, State | None], SequenceOutput]


class RuntimeUnavailableError(Exception):
    """A framework cannot run this model in this environment. The message gives the reason."""


def chain_runtimes(runtimes: Sequence[Runtime], cell_counts: Sequence[int]) -> Runtime:
    """Compose runtimes in sequence. `cell_counts` has the number of state entries of each."""

    def run_chain(x: np.ndarray, state: State | None) -> SequenceOutput:
        finals: list[State] = []
        for runtime, count, end in zip(runtimes, cell_counts, accumulate(cell_counts), strict=True):
            x, final = runtime(x, state and tuple(part[end - count : end] for part in state))
            assert final is not None
            finals.append(final)
        return SequenceOutput(
            x,
            tuple([vector for layer_vectors in part for vector in layer_vectors] for part in zip(*finals, strict=True)),
        )

    return run_chain


@dataclass(frozen=True)
class ComparisonInput:
    sequences: Sequence[np.ndarray]
    states: Sequence[State | None]

    @classmethod
    def create_ragged(cls, weights: Weights, sequences: Sequence[np.ndarray] | None = None) -> ComparisonInput:
        """Seeded sequences, unless `sequences` is given, each with an initial state that has no zero element."""
        rng = np.random.default_rng(0)
        if sequences is None:
            sequences = [rng.standard_normal((T, weights.input_size), np.float32) for T in LENGTHS]

        def sample_vectors(sizes: Iterable[int]) -> list[np.ndarray]:
            return [(rng.uniform(0.1, 0.6, n) * rng.choice([-1, 1], n)).astype(np.float32) for n in sizes]

        parts = list(zip(*(cell.state_sizes for cell in weights.cells), strict=True))
        return cls(sequences, [tuple(map(sample_vectors, parts)) for _ in sequences])

    def run_reference(self, runtime: Runtime) -> list[SequenceOutput]:
        return [runtime(x, state) for x, state in zip(self.sequences, self.states, strict=True)]

    def run_pylstm(self, model: Recurrent) -> list[SequenceOutput]:
        """All the sequences as one ragged batch."""
        initial_states = [state for state in self.states if state is not None]
        batched = [[np.stack(cell) for cell in zip(*part, strict=True)] for part in zip(*initial_states, strict=True)]
        has_single_part = len(model.weights.kind.state_names) == 1  # a GRU takes and returns h alone, not in a tuple
        ys, final = model(
            list(self.sequences), (batched[0] if has_single_part else tuple(batched)) if initial_states else None
        )
        parts = [final] if has_single_part else final
        return [SequenceOutput(y, tuple([cell[b] for cell in part] for part in parts)) for b, y in enumerate(ys)]


@dataclass(frozen=True)
class Difference:
    """How two runs differ. Errors are absolute up to 1 and relative above it. NaN on either side is infinite."""

    y: float
    state: float | None  # None where a side gives no state
    first_mismatch: tuple[int, int, int] | None  # the (sequence, step, column) of y that first exceeds the tolerance

    @property
    def maximum(self) -> float:
        return max(self.y, self.state or 0.0)

    def __str__(self) -> str:
        return f"{self.y:.1e} in y" + ("" if self.state is None else f" and {self.state:.1e} in the final state")


def compare_outputs(
    actual: Sequence[SequenceOutput], expected: Sequence[SequenceOutput], tolerance: float, backwards: bool
) -> Difference:
    """With `backwards`, a sequence's last step is the one that is computed first."""
    y, states, first_mismatches = 0.0, [], []
    for b, (actual_output, expected_output) in enumerate(zip(actual, expected, strict=True)):
        errors = _compute_errors(actual_output.y, expected_output.y, "y")
        y = max(y, errors.max(initial=0))
        if len(mismatches := np.argwhere((errors[::-1] if backwards else errors) > tolerance)):
            k, column = map(int, mismatches[0])
            first_mismatches.append((k, (b, len(errors) - 1 - k if backwards else k, column)))
        if actual_output.state is not None and expected_output.state is not None:
            states.append(
                _compute_errors(
                    _flatten_state(actual_output.state), _flatten_state(expected_output.state), "the state"
                ).max()
            )
    return Difference(
        float(y), float(max(states)) if states else None, min(first_mismatches)[1] if first_mismatches else None
    )


def _flatten_state(state: State) -> np.ndarray:
    return np.concatenate([np.asarray(vector, np.float64) for part in state for vector in part])


def _compute_errors(actual: Any, expected: Any, name: str) -> np.ndarray:
    a, b = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if a.shape != b.shape:
        raise InputError(f"The two models give {name} different shapes for one sequence: {a.shape} and {b.shape}.")
    with np.errstate(invalid="ignore"):
        errors = np.abs(a - b) / np.maximum(np.abs(b), 1)
    return np.where(np.isnan(errors), np.inf, errors)
