"""Timing a whole Keras model in each of pylstm's precisions, and in ONNX Runtime after conversion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from pylstm.bench import timing
from pylstm.bench.results import Timing, compute_max_difference
from pylstm.datasets.prediction_job import get_result_names
from pylstm.errors import FormatError
from pylstm.models import Model
from pylstm.verification.example_inputs import predict_from_zero_state

BASELINE = "ONNX Runtime"

type Predictor = tuple[Callable[[], list[Any]], int | None]  # a bound call, and its thread count


@dataclass(frozen=True)
class KerasModelResult:
    baseline: Timing | None  # ONNX Runtime's session. All `changes` are against pylstm in float64.
    timings: dict[str, Timing]  # by precision
    skipped: dict[str, str]  # why there is no baseline


def compare_runtimes(
    reference: Model, inputs: Sequence[np.ndarray], precisions: Sequence[str], rounds: int, threads: int | None
) -> KerasModelResult:
    """`reference` is the model in float64. Keras is not timed, because loading a file in Keras can execute code."""
    expected = predict_from_zero_state(reference, inputs)
    predictors: dict[str, Predictor] = {
        precision: (partial(predict_from_zero_state, reference.with_settings(precision=precision), inputs), threads)
        for precision in precisions
    }
    skipped = {}
    try:
        predictors[BASELINE] = _bind_session(reference, inputs, threads)
    except FormatError as error:
        skipped[BASELINE] = str(error)
    seconds = timing.measure_interleaved({name: call for name, (call, _) in predictors.items()}, rounds)
    names = get_result_names(len(expected))
    timings = {
        name: Timing(seconds[name], count, dict(zip(names, map(compute_max_difference, call(), expected), strict=True)))
        for name, (call, count) in predictors.items()
    }
    return KerasModelResult(timings.pop(BASELINE, None), timings, skipped)


def _bind_session(model: Model, inputs: Sequence[np.ndarray], max_threads: int | None) -> Predictor:
    """Raises `FormatError` if ONNX Runtime is missing or cannot run the model on `inputs`."""
    if not find_spec("onnxruntime"):
        raise FormatError("onnxruntime is not installed.")
    from pylstm.bench import whole_model

    if model.graph.stateful_layer:
        raise FormatError("the model is stateful.")
    with TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.onnx"))
        serialized = path.read_bytes()
    open_with_threads = partial(whole_model.open_baseline_session, serialized)
    try:
        arrays = zip(open_with_threads().get_inputs(), model.graph.inputs, inputs, strict=True)
        feed = {onnx_input.name: np.asarray(x, spec.dtype) for onnx_input, spec, x in arrays}
        session = whole_model.open_fastest_session(open_with_threads, feed, max_threads)
        session.run(None, feed)
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise FormatError(str(error).strip()) from None
    return partial(session.run, None, feed), whole_model.get_thread_count(session)
