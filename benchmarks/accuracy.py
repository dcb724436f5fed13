"""Errors on trained models.

Each figure is the largest error in y against float64, with trained weights and the inputs that the rest of the model
gives them. Each peer counts with its most accurate form. Silero VAD (Silero Team) and pyannote's segmentation model
(Hervé Bredin and CNRS) process the demo's synthetic speech, and Kokoro (hexgrad) synthesizes the same sentences with a
random style vector. A model's figure is that of its worst layer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks import published
from benchmarks.layer import PRECISIONS
from benchmarks.report import ResultLine
from pylstm.bench import worker
from pylstm.bench.backends import Backend, get_installed_peers
from pylstm.bench.case import BenchmarkCase, FlatResult
from pylstm.weights import Weights, read


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    models: dict[str, Callable[[], list[BenchmarkCase]]] = {
        "Silero VAD": lambda: _create_cases(*published.load_silero_clip()),
        # Its nodes feed one another, so each of them reads as the whole stack.
        "pyannote segmentation": lambda: _create_prefix_cases(_create_cases(*published.load_pyannote("model"))[0]),
        "Kokoro": lambda: _create_cases(*published.load_kokoro(seed)),
    }
    backends = [backend for p in PRECISIONS for backend in (Backend("pylstm", p), *get_installed_peers(p))]
    lines = []
    for model, create_cases in models.items():
        try:
            cases = [(case, case.compute_expected()) for case in create_cases()]
        except (OSError, ImportError) as error:  # it is not installed, or cannot be downloaded
            lines.append(ResultLine(model, f"not measured: {type(error).__name__}"))
            continue
        errors = {
            backend.name: float(np.max([_measure_error(backend, *case) for case in cases])) for backend in backends
        }
        lines.append(ResultLine(model, ", ".join(f"{name} {error:.1e}" for name, error in errors.items()), errors))
    return lines


def _create_cases(path: Path, feed: Mapping[str, np.ndarray]) -> list[BenchmarkCase]:
    """Each LSTM node, with the input that it gets in the model."""
    model = onnx.load(path)
    nodes = published.find_lstm_nodes(model)
    names = [node.input[0] for node in nodes]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    inputs = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed)
    weights = [read(path, name=node.name) for node in nodes]
    return [BenchmarkCase(w, x[:, 0], np.array([len(x)])) for w, x in zip(weights, inputs, strict=True)]


def _create_prefix_cases(case: BenchmarkCase) -> list[BenchmarkCase]:
    """One case for each prefix of the stack."""
    layers = case.weights.layers
    return [replace(case, weights=Weights(layers[: k + 1])) for k in range(len(layers))]


def _measure_error(backend: Backend, case: BenchmarkCase, expected: FlatResult) -> float:
    errors = []
    for variant in worker.create_variants(backend, case, threads=[1]):
        with variant.enter_context():
            errors.append(variant.to_result(variant.call()).compute_errors(expected)[0])
    return min(errors)
