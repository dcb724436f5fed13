"""Whole Keras models.

The forecaster is LSTM(50), LSTM(50), Dense(1) on 60 steps of 1 feature. The other models take 60 steps of 8 features:
an LSTM(64) encoder with an LSTM(64) decoder of 12 steps; LSTM(64), Attention and average pooling; and Conv1D(64, 3),
max pooling and LSTM(50). ONNX Runtime runs the file that `model.save` writes, at the better of one thread and its
default count. Keras runs on TensorFlow in the interpreter that PYLSTM_KERAS_PYTHON names, with the whole batch in one
call. The time to a first prediction includes starting Python, with files in the page cache.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.measurement import run_isolated
from benchmarks.memory import measure_peak_increase
from benchmarks.report import ResultLine, format_megabytes, format_ratio
from pylstm.bench.timing import format_duration, measure_interleaved
from pylstm.models import load_model

FORECASTER = Path(__file__).with_name("forecaster.keras")
OTHER_MODELS = {"Encoder-decoder": "encoder_decoder", "Attention": "attention", "Convolutional": "convolutional"}
STEP_COUNT, BATCH_SIZES, WINDOW_COUNT = 60, (1, 256), 1_000_000
FIRST_PREDICTION = f"""
import sys, time, numpy, pylstm
pylstm.load_model(sys.argv[1]).predict(numpy.ones((1, {STEP_COUNT}, 1)))
print(time.time())
"""


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    keras_results = _measure_keras(_create_inputs([(STEP_COUNT, 1)], seed)[0], 0.1 * rounds)
    lines = compare_model("Forecaster", FORECASTER, keras_results, rounds, seed)
    for label, stem in OTHER_MODELS.items():
        lines += compare_model(label, FORECASTER.with_stem(stem), {}, rounds, seed)
    seconds, peak_bytes = run_isolated(_measure_sliding_windows, seed)
    copy_size = format_megabytes(WINDOW_COUNT * STEP_COUNT * 4)
    text = f"{format_duration(seconds)} and {format_megabytes(peak_bytes)}, where a copy would take {copy_size}"
    windows_line = ResultLine("A million sliding windows", text, {"seconds": seconds, "bytes": peak_bytes})
    return [*lines, _compare_startup(keras_results, rounds), windows_line]


def compare_model(label: str, path: Path, keras_results: dict[str, Any], rounds: int, seed: int) -> list[ResultLine]:
    model, lines = load_model(path), []
    with TemporaryDirectory() as directory:
        model.save(onnx_path := Path(directory, "model.onnx"))
        sessions = [_create_session(onnx_path, thread_count) for thread_count in (1, 0)]
    for B in BATCH_SIZES:
        inputs = [x[:B] for x in _create_inputs([spec.shape for spec in model.graph.inputs], seed)]
        feed = {value.name: x for value, x in zip(sessions[0].get_inputs(), inputs, strict=True)}
        predict = partial(model.predict, inputs if len(inputs) > 1 else inputs[0])
        calls = {f"session {index}": partial(session.run, None, feed) for index, session in enumerate(sessions)}
        keras_keys = {"Keras's `predict`": f"predict {B}", "XLA": f"XLA {B}"} if keras_results else {}
        for expected in [
            *(call()[0] for call in calls.values()),
            *(keras_results[f"{key} y"] for key in keras_keys.values()),
        ]:
            np.testing.assert_allclose(predict(), expected, rtol=0, atol=2e-5)
        times = measure_interleaved({"pylstm": predict, **calls}, 4 * rounds, 0.05)
        seconds = times.pop("pylstm")
        peers = {"ONNX Runtime": min(times.values())} | {
            name: float(keras_results[key]) for name, key in keras_keys.items()
        }
        ratios = [f"{format_ratio(peer / seconds)} {name} ({format_duration(peer)})" for name, peer in peers.items()]
        data = {"pylstm": seconds, "peer": min(peers.values()), **peers}
        lines.append(ResultLine(f"{label}, batch {B}", f"{format_duration(seconds)}: {', '.join(ratios)}", data))
    return lines


def _create_inputs(shapes: list[tuple[int, ...]], seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((max(BATCH_SIZES), *shape), np.float32) for shape in shapes]


def _create_session(path: Path, thread_count: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    return onnxruntime.InferenceSession(path, options)


def _measure_keras(x: np.ndarray, seconds: float) -> dict[str, Any]:
    if not (python := shutil.which(os.environ.get("PYLSTM_KERAS_PYTHON", ""))):
        return {}
    with TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "x.npy"), Path(directory, "keras.npz")
        np.save(input_path, x)
        _run_process(python, "-c", "import tensorflow, keras")  # fills the page cache
        start = time.time()
        _run_process(python, "-m", "benchmarks.keras_peer", FORECASTER, input_path, output_path, str(seconds))
        results = dict(np.load(output_path))
    return results | {"startup": float(results["first prediction at"]) - start}


def _compare_startup(keras_results: dict[str, Any], rounds: int) -> ResultLine:
    data = {"pylstm": median([_measure_startup() for _ in range(rounds + 2)][1:])}  # the first run compiles bytecode
    data |= {"peer": keras_results["startup"]} if keras_results else {}
    keras_text = format_duration(data["peer"]) if keras_results else "was not measured"
    text = f"pylstm {format_duration(data['pylstm'])}, Keras {keras_text}"
    return ResultLine("From starting Python to the first prediction", text, data)


def _measure_startup() -> float:
    start = time.time()
    return float(_run_process(sys.executable, "-c", FIRST_PREDICTION, FORECASTER)) - start


def _run_process(*command: str | Path) -> bytes:
    """Bytecode caching is enabled, as for an installed package."""
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, env=environment, cwd=FORECASTER.parents[1], check=True, capture_output=True).stdout


def _measure_sliding_windows(seed: int) -> tuple[float, int]:
    model = load_model(FORECASTER)
    series = np.random.default_rng(seed).standard_normal(WINDOW_COUNT + STEP_COUNT - 1, np.float32)
    start = time.perf_counter()
    peak_bytes = measure_peak_increase(lambda: model.predict(sliding_window_view(series, STEP_COUNT)))
    return time.perf_counter() - start, peak_bytes
