"""Masks and resets as plans: a mask removes rows, and a reset splits a sequence into segments."""

from __future__ import annotations

import numpy as np

from pylstm.sequence.plan import SequencePlan


class Segments:
    """Which segments belong to each of the caller's B sequences. A segment is a sequence of the plan that is run."""

    def __init__(self, sequence_offsets: np.ndarray, reset_offsets: np.ndarray, has_reset: np.ndarray) -> None:
        """`sequence_offsets` has B + 1 entries, and `reset_offsets` one for each reset after a sequence's first step.

        Both count only unmasked steps. `has_reset` is True for each sequence offset whose step has a reset.
        """
        self._sequence_offsets, self._reset_offsets, self._has_reset = sequence_offsets, reset_offsets, has_reset

    @property
    def first_indices(self) -> np.ndarray:
        """Each sequence's first segment."""
        return self._reset_offsets.searchsorted(self._sequence_offsets[:-1]) + np.arange(
            len(self._sequence_offsets) - 1
        )

    @property
    def last_indices(self) -> np.ndarray:
        """Each sequence's last segment."""
        return self._reset_offsets.searchsorted(self._sequence_offsets[1:]) + np.arange(len(self._sequence_offsets) - 1)

    @property
    def reset_at_start(self) -> np.ndarray:
        """The indices of the sequences with a reset on step 0. Their forward directions discard the initial state."""
        indices = self._has_reset[:-1].nonzero()[0]
        return (
            indices[self._sequence_offsets[indices + 1] > self._sequence_offsets[indices]] if len(indices) else indices
        )


def apply_mask_and_reset(
    plan: SequencePlan, mask: np.ndarray | None, reset: np.ndarray | None
) -> tuple[SequencePlan, Segments | None]:
    """Apply a mask and resets, each with one flag for every sequence row, to a forward plan."""
    if mask is None and (reset is None or not reset.any()):
        return plan, None
    segment_offsets, kept_rows, segments = split_into_segments(plan, mask, reset)
    return SequencePlan(
        segment_offsets[1:] - segment_offsets[:-1], segment_offsets[:-1], plan.row_count, kept_rows=kept_rows
    ), segments


def split_into_segments(
    plan: SequencePlan, mask: np.ndarray | None, reset: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None, Segments | None]:
    """The segments' offsets among the unmasked rows, those rows (None for all), and the `Segments` if any."""
    offsets, kept_rows = plan.sequence_offsets, None if plan.is_contiguous else plan.visited_rows
    resets = None if reset is None else (reset if kept_rows is None else reset[kept_rows]).nonzero()[0]
    if mask is not None:
        valid = (mask if kept_rows is None else mask[kept_rows]).nonzero()[0]
        kept_rows, unmasked_offsets, offsets = (
            valid if kept_rows is None else kept_rows[valid],
            offsets,
            valid.searchsorted(offsets),
        )
        if resets is not None:  # a reset moves to the next valid step, if its own sequence has one
            moved = valid.searchsorted(resets)
            resets = moved[moved < offsets[unmasked_offsets.searchsorted(resets, "right")]]
    if resets is None or not len(resets):
        return offsets, kept_rows, None

    is_start = np.zeros(offsets[-1] + 1, bool)
    is_start[resets] = True
    has_reset = is_start[offsets]
    is_start[offsets] = False
    reset_offsets = is_start.nonzero()[0]
    segment_offsets = np.concatenate((offsets, reset_offsets))
    segment_offsets.sort()
    return segment_offsets, kept_rows, Segments(offsets, reset_offsets, has_reset)
