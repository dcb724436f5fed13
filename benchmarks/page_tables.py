"""The parts of docs/performance.md that are made from results. `sections` is that entry of the results file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from operator import itemgetter
from statistics import geometric_mean
from typing import Any

from benchmarks.layer import LAYER_SECTIONS, PRECISIONS, Row, compute_speedups, find_row_peer
from benchmarks.report import ResultLine, format_ratio
from benchmarks.suite import WHOLE_MODELS
from pylstm.bench.timing import format_duration

Sections = Mapping[str, Any]
KINDS = ("lstm", "gru")  # the sections of the layer that are shown in full


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """An empty string if there are no rows. Short rows are filled with empty cells."""
    if not (body := [[cell for cell, _ in zip_longest(row, header, fillvalue="")] for row in rows]):
        return ""
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *body])


def get_result_lines(section: Mapping[str, Any]) -> list[ResultLine]:
    return [ResultLine(**fields) for fields in section["lines"]]


def format_results(*sections: Mapping[str, Any]) -> str:
    shown = [line for section in sections for line in get_result_lines(section) if not line.detail]
    return format_table(("what", "measured"), [(line.label, line.text) for line in shown])


def format_layer_table(sections: Sections) -> str:
    """A row for each workload, with the kinds side by side."""
    kinds = {sections[name]["title"]: sections[name]["rows"] for name in KINDS if name in sections}
    workloads = {row["name"]: row for rows in kinds.values() for row in rows}
    header, means = ["workload", "shape"], ["**geometric mean**", ""]
    body = {name: [f"{name} ({row['example']})", row["shape"]] for name, row in workloads.items()}
    for kind, rows in kinds.items():
        header += [f"{kind}: pylstm's time", "fastest peer's", *PRECISIONS]
        speedups_by_key, by_name = (
            [compute_speedups(rows, precision) for precision in PRECISIONS],
            {row["name"]: row for row in rows},
        )
        for name, cells in body.items():
            cells += _format_times(by_name[name]) if name in by_name else ["", ""]
            cells += [format_ratio(speedups[name]) if name in speedups else "" for speedups in speedups_by_key]
        means += [
            "",
            "",
            *(
                f"**{format_ratio(geometric_mean(speedups.values()))}**" if speedups else ""
                for speedups in speedups_by_key
            ),
        ]
    return format_table(header, [*body.values(), means] if body else [])


def _format_times(row: Row) -> list[str]:
    times, peer = row["times"], find_row_peer(row, "float32")
    return [
        format_duration(times["pylstm"]["seconds"]),
        f"{format_duration(times[peer]['seconds'])} ({peer})" if peer else "",
    ]


def generate_layer_notes(sections: Sections) -> Iterator[str]:
    """The fraction of the processor's peak that the LSTMs reach, and which peers could not run."""
    rows = sections.get("lstm", {}).get("rows", [])
    if speedups_by_key := compute_speedups(rows, "float32"):
        peak_fractions = sorted(row["peak_fraction"] for row in rows)
        limit = geometric_mean(
            speedups_by_key[row["name"]] / row["peak_fraction"] for row in rows if row["name"] in speedups_by_key
        )
        yield (
            f"In float32 the LSTMs run at {peak_fractions[0]:.0%} to {peak_fractions[-1]:.0%} of a peak of "
            f"{rows[0]['peak'] / 1e9:,.0f} GFLOP/s. At 100%, their mean ratio would be {format_ratio(limit)}."
        )
    absent: dict[tuple[str, str], list[str]] = {}
    for row in (row for name in LAYER_SECTIONS if name in sections for row in sections[name]["rows"]):
        for peer, entry in row["times"].items():
            if "skipped" in entry:
                absent.setdefault((peer, entry["skipped"].rstrip(".")), []).append(row["name"])
    for (peer, reason), names in absent.items():
        yield f"{peer} does not count in {names[0] if len(names) == 1 else f'{len(names)} cases'}: {reason}."


def format_error_table(section: Mapping[str, Any]) -> str:
    models = get_result_lines(section)
    names = list(dict.fromkeys(name for line in models for name in line.data)) or ["error"]
    rows = [
        [line.label, *([f"{line.data[name]:.1e}" for name in names] if line.data else [line.text])] for line in models
    ]
    return format_table(["model", *names], rows)


def format_losses(sections: Sections) -> str:
    """Every comparison in which pylstm takes more time or memory than another library."""
    comparisons = list(_iterate_comparisons(sections))
    slower = [(title, f"{label}: **{format_ratio(cost)}**") for title, label, cost in comparisons if round(cost, 2) > 1]
    if not slower:
        return f"In none of the {len(comparisons)} comparisons with other libraries."
    introduction = f"In {len(slower)} of the {len(comparisons)} comparisons, pylstm takes more time or memory."
    items = [f"- {title}. {'; '.join(text for _, text in group)}." for title, group in groupby(slower, itemgetter(0))]
    return "\n".join([f"{introduction} Here a figure is its cost as a multiple of the other library's.", "", *items])


def _iterate_comparisons(sections: Sections) -> Iterator[tuple[str, str, float]]:
    """The section's title, what was compared, and pylstm's cost over the other library's."""
    for section in (sections[name] for name in WHOLE_MODELS if name in sections):
        for line in get_result_lines(section):
            if line.data.get("peer"):
                yield section["title"], line.label, line.data["pylstm"] / line.data["peer"]
    for name, layer in LAYER_SECTIONS.items():
        rows = {row["name"]: row for row in sections.get(name, {}).get("rows", [])}
        for precision in layer.precisions:
            for workload, speedup in compute_speedups(list(rows.values()), precision).items():
                shape, peer = rows[workload]["shape"], find_row_peer(rows[workload], precision)
                yield layer.title, f"{workload} ({shape}) in {precision}, against {peer}", 1 / speedup
