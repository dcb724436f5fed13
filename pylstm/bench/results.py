"""The result of timing a whole model in one runtime."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Timing:
    """One runtime, at its fastest thread count."""

    seconds: float
    threads: int | None  # None is pylstm's default
    changes: dict[str, float | None]  # by output name, see `compute_max_difference`


def compute_max_difference(actual: Any, expected: Any) -> float | None:
    """The largest absolute difference between two outputs. None if they differ in another way, such as in shape."""
    if isinstance(expected, dict):
        return (
            compute_max_difference([*actual.values()], [*expected.values()])
            if actual.keys() == expected.keys()
            else None
        )
    if isinstance(expected, list):
        changes: list[Any] = list(map(compute_max_difference, actual, expected))
        return None if len(actual) != len(expected) or None in changes else max(changes, default=0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or expected.dtype.kind not in "fiub":
        return 0.0 if np.array_equal(actual, expected) else None
    differing = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    change = float(np.abs(actual[differing].astype(float) - expected[differing]).max(initial=0))
    return change if np.isfinite(change) else None
