"""The format in which results are stored and printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from pylstm.bench.timing import format_duration


class ResultLine(NamedTuple):
    """One result as text, with the numbers behind it in `data`.

    In a comparison with another library, `data` has pylstm's cost (a time or a size) as "pylstm" and the other's as
    "peer". The page finds pylstm's losses by these.
    """

    label: str
    text: str
    data: Mapping[str, Any] = {}
    detail: bool = False  # printed, but on the page only if it is a loss, as another line summarizes it


def format_ratio(ratio: float) -> str:
    """Two significant digits, which is what timings support, and three below 2x, where they decide who is faster."""
    if ratio < 1.995:
        return f"{ratio:.2f}x"
    return f"{ratio:.1f}x" if ratio < 9.95 else f"{float(f'{ratio:.2g}'):,.0f}x"


def format_megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"


def report_speedup(label: str, pylstm_seconds: float, peer_seconds: float) -> ResultLine:
    times = f"{format_duration(pylstm_seconds)} against {format_duration(peer_seconds)}"
    text = f"{format_ratio(peer_seconds / pylstm_seconds)} ({times})"
    return ResultLine(label, text, {"pylstm": pylstm_seconds, "peer": peer_seconds})


def summarize_speedups(label: str, speedups: Sequence[ResultLine]) -> ResultLine:
    """One line for several from `report_speedup`."""
    return summarize_ratios(label, {line.label: line.data["peer"] / line.data["pylstm"] for line in speedups})


def summarize_ratios(label: str, ratios: Mapping[str, float]) -> ResultLine:
    """The geometric mean of some ratios, and their range."""
    values = ratios.values()
    text = format_ratio(geometric_mean(values))
    if len(values) > 1:
        text += f" (geometric mean of {len(values)}, from {format_ratio(min(values))} to {format_ratio(max(values))})"
    return ResultLine(label, text, dict(ratios))


def report_relative_times(label: str, times: Mapping[str, float]) -> ResultLine:
    """Several times, each as a multiple of the baseline that `label` names."""
    return ResultLine(label, ", ".join(f"{name} {format_ratio(time)}" for name, time in times.items()), dict(times))
