"""The benchmark's sections, and how one is run."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from benchmarks.layer import LAYER_SECTIONS, Row
from benchmarks.measurement import is_busy, run_isolated
from benchmarks.workloads import Workload

# Modules here with `run_benchmark(rounds, seed) -> list[ResultLine]`. Each docstring is a title, and then the method.
WHOLE_MODELS = ("whole_keras", "serving_onnx", "serving_torch", "training")
OTHER_SECTIONS = (
    "small_calls",
    "options",
    "streams",
    "idle",
    "serving_parquet",
    "serving_dask",
    "shared_cores",
    "memory",
    "startup",
)
SECTIONS = (*WHOLE_MODELS, *LAYER_SECTIONS, "accuracy", *OTHER_SECTIONS)


@dataclass(frozen=True)
class Settings:
    rounds: int = 3
    seed: int = 0
    shape_count: int = 20  # of random shapes
    workloads: Sequence[str] = ("*",)  # patterns for the names of those to time

    def select_workloads(self, workloads: Sequence[Workload]) -> list[Workload]:
        return [w for w in workloads if any(fnmatchcase(w.name, pattern) for pattern in self.workloads)]


def run_section(name: str, settings: Settings, print_row: Callable[[Row], None]) -> dict[str, Any]:
    """A section's results: its "lines", and for the layer its "rows", each shown as soon as it is known."""
    start, rows = time.perf_counter(), []
    if layer := LAYER_SECTIONS.get(name):
        workloads = settings.select_workloads(layer.create_workloads(settings.shape_count, settings.seed))
        for row in layer.run_workloads(workloads, settings.rounds, settings.seed):
            print_row(row)
            rows.append(row)
        title, method, lines = layer.title, "", list(layer.summarize_rows(rows))
    else:
        title, method, lines = run_isolated(_run_section_module, name, settings.rounds, settings.seed)
    return {
        "title": title,
        "method": method,
        "rounds": settings.rounds,
        "seed": settings.seed,
        "rows": rows,
        "lines": [line._asdict() for line in lines],
        "disturbed": is_busy() or any(row["disturbed"] for row in rows),
        "elapsed_seconds": time.perf_counter() - start,
    }


def _run_section_module(name: str, rounds: int, seed: int) -> tuple[str, str, list[Any]]:
    section = import_section(name)
    title, _, method = section.__doc__.partition("\n")
    return title.rstrip("."), method.strip(), section.run_benchmark(rounds, seed)


def import_section(name: str) -> Any:
    """Only this one is imported, so that no section's process holds another's libraries, threads and memory."""
    section: Any
    match name:
        case "whole_keras":
            from benchmarks import whole_keras as section
        case "serving_onnx":
            from benchmarks import serving_onnx as section
        case "serving_torch":
            from benchmarks import serving_torch as section
        case "training":
            from benchmarks import training as section
        case "accuracy":
            from benchmarks import accuracy as section
        case "small_calls":
            from benchmarks import small_calls as section
        case "options":
            from benchmarks import options as section
        case "streams":
            from benchmarks import streams as section
        case "idle":
            from benchmarks import idle as section
        case "serving_parquet":
            from benchmarks import serving_parquet as section
        case "serving_dask":
            from benchmarks import serving_dask as section
        case "shared_cores":
            from benchmarks import shared_cores as section
        case "memory":
            from benchmarks import memory as section
        case "startup":
            from benchmarks import startup as section
    return section
