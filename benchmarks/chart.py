"""The chart of the performance page and the README."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.report import format_ratio

COLOURS = ("#1f5fa8", "#e08a1e", "#4d9a5b")


def draw_chart(panels: Mapping[str, Mapping[str, Mapping[str, float]]], caption: str, path: Path) -> None:
    """`panels` has the ratios by kind of cell, precision and workload. Each workload gets a bar for each precision."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 0.6 + 2.9 * len(panels)), layout="constrained")
    figure.suptitle(caption, fontsize=10, x=0.01, ha="left")
    for (title, series), (axes,) in zip(panels.items(), figure.subplots(len(panels), squeeze=False), strict=True):
        names, width = list(next(iter(series.values()))), 0.87 / len(series)
        for k, (precision, ratios) in enumerate(series.items()):
            positions = np.arange(len(names)) + (k - (len(series) - 1) / 2) * width
            label = f"{precision}: geometric mean {format_ratio(geometric_mean(ratios.values()))}"
            heights = [ratios.get(name, np.nan) for name in names]
            bars = axes.bar(positions, heights, width, label=label, color=COLOURS[k])
            axes.bar_label(bars, fmt="%.1f", fontsize=7.5, padding=1)
        axes.axhline(1, color="#333333", linewidth=1, linestyle="--")
        axes.set_xticks(range(len(names)), names, fontsize=9)
        axes.set_ylabel("times as fast")
        axes.set_title(title, fontsize=11, fontweight="bold", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.01, y=0.08)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(series), frameon=False, fontsize=9)
    with rc_context({"svg.hashsalt": "pylstm", "svg.fonttype": "none"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
