"""Converts a plan and a state to the argument types of the native module."""

from __future__ import annotations

from typing import Any

import numpy as np

from pylstm import _cpu
from pylstm.engines.base import State
from pylstm.sequence import SequencePlan


def to_native_plan(plan: SequencePlan) -> _cpu.Plan:
    return plan.get_cached(
        "cpu", lambda: _cpu.Plan(plan.lengths, plan.starts, plan.kept_rows, plan.stride, plan.row_count)
    )


def to_native_state(state: State) -> Any:
    """(h, c) or h, where each part is one contiguous array or a tuple with one array per cell."""
    parts = [part if type(part) is np.ndarray and part.flags.c_contiguous else tuple(part) for part in state]
    return tuple(parts) if len(parts) > 1 else parts[0]
