"""Whole ONNX models.

`pylstm.onnx.InferenceSession` runs against ONNX Runtime's own session, as in `pylstm bench --whole`: each side has its
best thread count, and the two alternate in one process. Beside each model are ONNX Runtime's time and the part of it
that goes to LSTM and GRU nodes. The change is the largest in any output. Kokoro's waveform changes with any rounding,
so it has none. The predictor and the forecasters are exported from torch, with random weights. Load time and peak
memory are those of a fresh process, from the end of its imports.
"""

from __future__ import annotations

import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime

from benchmarks.measurement import run_isolated
from benchmarks.report import ResultLine, format_megabytes, format_ratio
from pylstm.bench import whole_model
from pylstm.bench.timing import format_duration
from pylstm.onnx import InferenceSession

_LOAD_REPEATS = 3  # of each model, of which the fastest counts


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    from benchmarks.onnx_models import MODELS  # it imports torch, which the processes that load models must not

    lines = []
    for label, model in MODELS.items():
        with TemporaryDirectory() as directory:
            try:
                path, feed = model.create(Path(directory, "model.onnx"), seed)
            except (OSError, ImportError) as error:
                lines.append(ResultLine(label, f"not measured: {type(error).__name__}"))
                continue
            lines.append(
                _report_speed(label, whole_model.compare_sessions(path, feed, model.precisions, 2 * rounds + 1))
            )
            lines += _report_load_cost(label.partition(",")[0], path, feed) if model.large else []
    return lines


def _report_speed(label: str, result: whole_model.WholeModelResult) -> ResultLine:
    texts = []
    for precision, timing in result.timings.items():
        changes = [change for name, change in timing.changes.items() if change is not None and name != "waveform"]
        text = format_ratio(result.baseline.seconds / timing.seconds) + (f" in {precision}" if precision else "")
        texts.append(text + (f" (change {max(changes):.0e})" if changes else ""))
    label += f" ({format_duration(result.baseline.seconds)}, {result.share:.0%} recurrent)"
    costs: dict[str, object] = {"pylstm": result.timings[None].seconds, "peer": result.baseline.seconds}
    return ResultLine(label, "; ".join(texts), costs | {"timings": list(map(asdict, result.timings.values()))})


def _report_load_cost(label: str, path: Path, feed: dict[str, np.ndarray]) -> list[ResultLine]:
    loads = [
        [run_isolated(_measure_load, path, feed, pylstm_value) for pylstm_value in (True, False)]
        for _ in range(_LOAD_REPEATS)
    ]
    seconds, size = np.min(loads, axis=0).T.tolist()
    details = [
        ResultLine(
            f"{label}, {title}",
            f"{format_value(pylstm_value)} against {format_value(peer_value)}",
            {"pylstm": pylstm_value, "peer": peer_value},
            detail=True,
        )
        for title, (pylstm_value, peer_value), format_value in (
            ("load time", seconds, format_duration),
            ("peak memory", size, format_megabytes),
        )
    ]
    return [*details, ResultLine(f"{label}: load time; peak memory", "; ".join(line.text for line in details))]


def _measure_load(path: Path, feed: dict[str, np.ndarray], use_pylstm: bool) -> tuple[float, int]:
    """The time to open a session, and how far opening and one run raise the process's peak memory."""
    before, start = _read_peak_bytes(), time.perf_counter()
    session = (InferenceSession if use_pylstm else onnxruntime.InferenceSession)(path)
    seconds = time.perf_counter() - start
    session.run(None, feed)
    return seconds, _read_peak_bytes() - before


def _read_peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
