"""Compares the entries of an exported model with what its framework computed in each call of a recurrent layer."""

from collections import Counter
from typing import NamedTuple

import numpy as np

import pylstm

TOLERANCE = 2e-5  # below the rounding error of float16


class LayerCall(NamedTuple):
    """One call, including the time reversals that belong to it. Sequences are (B, T, width)."""

    matrices: list  # the R of each cell, with its elements in any order
    x: np.ndarray
    state: list | None  # if it is an input of the model: each state tensor as (cells, B, H)
    y: np.ndarray
    flips_x: bool = False
    flips_y: bool = False


def count_outcomes(path, calls):
    """The numbers of entries that match, require confirmation, are rejected, or are WRONG."""
    try:
        entries = pylstm.inspect(path)
    except pylstm.FormatError as error:
        return Counter({"MISSED" if "Its tensors are" in str(error) else "files rejected": 1})
    return Counter(_classify_entry(path, entry, calls) for entry in entries)


def _classify_entry(path, entry, calls):
    if entry.problem or entry.unconfirmed:
        return "rejected" if entry.problem else "unconfirmed"
    weights = pylstm.read(path, name=entry.name)
    chains = ([calls[index] for index in indices] for indices in _find_chains(weights, calls))
    return "matched" if any(_matches_chain(weights, entry, chain, calls) for chain in chains) else "WRONG"


def _have_same_elements(a, b):
    return a.size == b.size and np.array_equal(np.sort(a, None), np.sort(b, None))


def _find_chains(weights, calls, indices=(), cell_count=0):
    """Yield each increasing sequence of call indices whose cells are those of `weights`."""
    if cell_count == len(weights.cells):
        yield indices
    for index in range(indices[-1] + 1 if indices else 0, len(calls)):
        expected = calls[index].matrices
        actual = [cell.R for cell in weights.cells[cell_count : cell_count + len(expected)]]
        if len(actual) == len(expected) and all(map(_have_same_elements, actual, expected)):
            yield from _find_chains(weights, calls, (*indices, index), cell_count + len(actual))


def _matches_chain(weights, entry, chain, calls):
    """A reversal between two recurrent layers may belong to either entry. Any other omitted one must be listed."""
    first, last = chain[0], chain[-1]
    may_flip_x = any(np.array_equal(call.y, first.x) and (call.flips_y or first.flips_x) for call in calls)
    may_flip_y = any(np.array_equal(call.x, last.y) and (call.flips_x or last.flips_y) for call in calls)
    is_listed = last.flips_y and any(op in name for name in entry.outside for op in ("Slice", "Gather", "Reverse"))
    layer, state = pylstm.load(weights), _build_state(weights, chain)
    return any(
        weights.output_size == y.shape[-1]
        and np.allclose(layer(x, state, time_major=False)[0], y, TOLERANCE, TOLERANCE)
        for x in [first.x, first.x[:, ::-1]][: 1 + may_flip_x]
        for y in [last.y, last.y[:, ::-1]][: 1 + (may_flip_y or is_listed)]
    )


def _build_state(weights, chain):
    """The model's input for the cells that take one, and the entry's stored initial state for the others."""
    if not any(call.state for call in chain):
        return None
    inputs = [call.state and [tensor[k] for tensor in call.state] for call in chain for k in range(len(call.matrices))]

    def get_cell_state(cell, cell_input, index, name):
        stored = cell.tensors.get(f"initial_{name}", 0.0)
        return cell_input[index] if cell_input else np.broadcast_to(stored, (len(chain[0].x), cell.hidden_size))

    state = [
        [get_cell_state(cell, cell_input, index, name) for cell, cell_input in zip(weights.cells, inputs, strict=True)]
        for index, name in enumerate(weights.kind.state_names)
    ]
    return tuple(state) if len(state) > 1 else state[0]
