"""Timing a whole ONNX model in pylstm's session and in ONNX Runtime's own."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime

from pylstm.bench import machine, timing
from pylstm.bench.results import Timing, compute_max_difference
from pylstm.errors import FormatError
from pylstm.onnx import InferenceSession

type Model = bytes | Path
type Feed = Mapping[str, np.ndarray]

_RECURRENT = ("LSTM", "GRU", "DynamicQuantizeLSTM")
_CONTAINERS = ("If", "Loop", "Scan")  # a profile counts the time of their inner nodes twice
_ROUND_SECONDS = 0.1
_TRIAL_ROUNDS, _TRIAL_SECONDS = 3, 0.03  # for choosing a thread count
_PROFILED_SECONDS, _MAX_PROFILED_RUNS = 0.1, 50
_ERRORS_ONLY = 3  # a log level


@dataclass(frozen=True)
class WholeModelResult:
    share: float  # of the time in ONNX Runtime's own session that goes to LSTM and GRU nodes
    baseline: Timing  # ONNX Runtime's session. Its `changes` are between two runs.
    timings: dict[str | None, Timing]  # by precision
    calls: dict[str, int]  # how often each replaced node runs in one run of the model
    skipped: dict[str, str]


def compare_sessions(
    model: Model, feed: Feed, precisions: Sequence[str | None], rounds: int, threads: int | None = None
) -> WholeModelResult:
    """Time the sessions in `rounds` interleaved rounds, with at most `threads` threads each."""
    baseline_session = open_fastest_session(partial(open_baseline_session, model), feed, threads)
    pylstm_sessions = {
        precision: open_fastest_session(
            partial(open_session, InferenceSession, model, precision=precision), feed, threads
        )
        for precision in precisions
    }
    sessions = [baseline_session, *pylstm_sessions.values()]
    times = _measure_sessions(sessions, feed, rounds, _ROUND_SECONDS)
    names, expected = [output.name for output in baseline_session.get_outputs()], baseline_session.run(None, feed)
    initial_calls = sessions[1].calls
    baseline, *timings = (
        Timing(
            seconds,
            get_thread_count(session),
            dict(zip(names, map(compute_max_difference, session.run(None, feed), expected), strict=True)),
        )
        for session, seconds in zip(sessions, times, strict=True)
    )
    calls = {name: count - initial_calls[name] for name, count in sessions[1].calls.items()}
    share = _profile_recurrent_share(model, feed, baseline)
    return WholeModelResult(
        share, baseline, dict(zip(pylstm_sessions, timings, strict=True)), calls, sessions[1].skipped
    )


def open_session(
    session_class: Any, model: Model, threads: int = 1, profile: Path | None = None, **keywords: Any
) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ERRORS_ONLY
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return session_class(model, options, ["CPUExecutionProvider"], **keywords)


def open_baseline_session(model: Model, threads: int = 1) -> Any:
    try:
        return open_session(onnxruntime.InferenceSession, model, threads)
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise FormatError(f"Expected a Keras model, or an ONNX model that ONNX Runtime can open: {error}") from None


def get_thread_count(session: Any) -> int:
    return session.get_session_options().intra_op_num_threads


def open_fastest_session(open_with_threads: Callable[[int], Any], feed: Feed, max_threads: int | None) -> Any:
    """The session with the best thread count. No more than two are open at a time, as a model may be large."""

    def select_faster(*pair: Any) -> Any:
        first, second = _measure_sessions(pair, feed, _TRIAL_ROUNDS, _TRIAL_SECONDS)
        return pair[second < first]

    return reduce(select_faster, map(open_with_threads, machine.get_thread_counts(max_threads)))


def _measure_sessions(sessions: Sequence[Any], feed: Feed, rounds: int, seconds: float) -> list[float]:
    calls = {str(k): partial(session.run, None, feed) for k, session in enumerate(sessions)}
    return list(timing.measure_interleaved(calls, rounds, seconds).values())


def _profile_recurrent_share(model: Model, feed: Feed, baseline: Timing) -> float:
    """From ONNX Runtime's profile. Each node counts with its median time, which leaves out its slow first run."""
    with TemporaryDirectory() as directory:
        session = open_session(onnxruntime.InferenceSession, model, baseline.threads or 1, Path(directory, "profile"))
        for _ in range(2 + min(int(_PROFILED_SECONDS / baseline.seconds), _MAX_PROFILED_RUNS)):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    times: dict[tuple[str, str], list[int]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["args"]["op_name"] not in _CONTAINERS:
            times[event["args"]["op_name"], event["name"]].append(event["dur"])
    totals = [(operator, median_low(durations) * len(durations)) for (operator, _), durations in times.items()]
    recurrent = sum(total for operator, total in totals if operator in _RECURRENT)
    return recurrent / max(sum(total for _, total in totals), 1)
