"""Splits an int8 matrix into a dense part and a sparse residual, for cpp/cpu/kernel/merged_int8.h.

A lane is four consecutive weights of a row. That kernel adds four products in int16: the first two weights of two
consecutive lanes form one group, and their last two another. Inputs are at most 255, so the sum cannot overflow if the
group's positive weights add up to at most 128, and its negative weights to at least -128. A matrix with one scale for
all rows has few groups that exceed this. Their largest weights move to the residual, so the product stays exact.
"""

from typing import NamedTuple

import numpy as np

GROUP_SPAN = 8  # the depth of two lanes
_VECTOR_ROWS = 8  # int32 sums per AVX2 vector
_MAX_GROUP_SUM = 128


class Residual(NamedTuple):
    """Entries sorted by vector of rows. An entry is one lane of each row of that vector."""

    offsets: list[int]  # each vector's first entry, and then the entry count
    lanes: list[int]  # each entry's index along the depth
    weights: np.ndarray  # [entry][row of the vector][weight of the lane], flattened


def split_residual(integers: np.ndarray, max_density: float) -> tuple[np.ndarray, Residual] | None:
    """The dense part, with its depth padded to GROUP_SPAN, and the residual of an int8 (rows, depth) matrix.

    None if the residual has more than `max_density` entries per lane and vector.
    """
    dense = np.pad(integers, ((0, 0), (0, -integers.shape[1] % GROUP_SPAN)))
    terms = dense.reshape(len(dense), -1, 2, 2, 2)  # a view: [row][pair of lanes][lane][group][weight of the lane]
    rows, spans, groups = np.nonzero(_overflows([terms[:, :, lane, :, k] for lane in (0, 1) for k in (0, 1)]))
    keys, entries = [np.empty(0, np.int64)], [np.empty((0, _VECTOR_ROWS, 4), np.int8)]
    lane_count = dense.shape[1] // 4
    while len(rows):  # each round moves one weight per group, so an entry cannot overflow either
        lanes, positions = np.divmod(np.abs(terms[rows, spans, :, groups].reshape(-1, 4), dtype=np.int16).argmax(1), 2)
        moved = rows, spans, lanes, groups, positions
        round_keys, indices = np.unique(rows // _VECTOR_ROWS * lane_count + 2 * spans + lanes, return_inverse=True)
        keys.append(round_keys)
        if sum(map(len, keys)) > max_density * lane_count * len(dense) / _VECTOR_ROWS:
            return None
        entries.append(np.zeros((len(round_keys), _VECTOR_ROWS, 4), np.int8))
        entries[-1][indices, rows % _VECTOR_ROWS, 2 * groups + positions] = terms[moved]
        terms[moved] = 0
        remaining = _overflows(list(terms[rows, spans, :, groups].reshape(-1, 4).T))
        rows, spans, groups = rows[remaining], spans[remaining], groups[remaining]
    order = np.argsort(np.concatenate(keys), kind="stable")
    vectors, lanes = np.divmod(np.concatenate(keys)[order], lane_count)
    offsets = np.searchsorted(vectors, np.arange(len(dense) // _VECTOR_ROWS + 1))
    return dense, Residual(offsets.tolist(), lanes.tolist(), np.concatenate(entries)[order].ravel())


def _overflows(group_weights: list[np.ndarray]) -> np.ndarray:
    """Which groups could overflow, given the four arrays of their weights."""
    weights = np.array(group_weights, np.int16)
    # The sum of the magnitudes, plus the magnitude of the sum, is twice the larger of the two one-signed sums.
    return np.abs(weights).sum(0, np.int16) + np.abs(weights.sum(0, np.int16)) > 2 * _MAX_GROUP_SUM
