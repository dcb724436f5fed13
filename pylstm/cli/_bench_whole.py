"""`pylstm bench --whole`: a whole ONNX or Keras model, in pylstm and in ONNX Runtime."""

from __future__ import annotations

import argparse
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pylstm.bench import feed as feeds
from pylstm.bench.results import Timing
from pylstm.bench.timing import format_duration
from pylstm.cli._options import get_model_options
from pylstm.cli._terminal import print_message, print_table
from pylstm.engines import PRECISIONS
from pylstm.errors import InputError
from pylstm.models import Model
from pylstm.models.keras import is_keras_model, read_graph


def main(arguments: argparse.Namespace, batch: int, steps: int) -> int:
    if arguments.ragged or any(value is not None for value in get_model_options(arguments).values()):
        raise InputError("--whole cannot be combined with --ragged, --name, an axis order or read options.")
    path, rng = Path(arguments.model), np.random.default_rng(abs(arguments.seed))
    (_bench_keras if _is_keras_file(path) else _bench_onnx)(path, arguments, batch, steps, rng)
    if arguments.input is None and not arguments.json:
        print_message("The input was random. Evaluate int16 and int8 by their error on real input (--input).")
    return 0


def _is_keras_file(path: Path) -> bool:
    return path.suffix.lower() not in (".onnx", ".ort") and is_keras_model(path)


def _bench_keras(path: Path, arguments: argparse.Namespace, batch: int, steps: int, rng: np.random.Generator) -> None:
    from pylstm.bench.keras_model import compare_runtimes
    from pylstm.verification.example_inputs import create_example_inputs

    model = Model(read_graph(path, arguments.carry_masks)[0], precision="float64", threads=arguments.threads)
    names = model.input_names
    if arguments.input is None:
        feed = dict(zip(names, create_example_inputs(model, rng, batch, steps), strict=True))
    else:
        feed = feeds.read_feed(arguments.input, names)
    precisions = _get_precisions(arguments, PRECISIONS["cpu"])
    result = compare_runtimes(model, [feed[name] for name in names], precisions, arguments.rounds, arguments.threads)
    if _print_header(path, feed, result, arguments.json):
        _print_timings(result.baseline, result.timings, "largest difference from float64")
        for name, reason in result.skipped.items():
            print_message(f"\n{name} was skipped: {reason}")


def _bench_onnx(path: Path, arguments: argparse.Namespace, batch: int, steps: int, rng: np.random.Generator) -> None:
    from pylstm import onnx
    from pylstm.bench import whole_model

    if arguments.carry_masks is not None:
        raise InputError("--carry-masks and --no-carry-masks require a Keras model.")
    precisions = _get_precisions(arguments, onnx.PRECISIONS)
    session = whole_model.open_baseline_session(path)
    inputs = session.get_inputs()
    if arguments.input is None:
        feed = feeds.create_random_feed(inputs, batch, steps, rng)
    else:
        feed = feeds.read_feed(arguments.input, [value.name for value in inputs if "optional" not in value.type])
    try:
        session.run(None, feed)
    except Exception as error:  # ONNX Runtime's errors have no common base class
        shapes = {name: array.shape for name, array in feed.items()}
        reason = f"{str(error).strip()}\n{feeds.INPUT_ADVICE}"
        raise InputError(f"ONNX Runtime rejects the inputs {shapes}: {reason}") from None
    del session  # a model may be large
    result = whole_model.compare_sessions(path, feed, precisions, arguments.rounds, arguments.threads)
    if _print_header(path, feed, result, arguments.json):
        _print_onnx_result(result)


def _get_precisions(arguments: argparse.Namespace, supported: Collection[str]) -> list[str]:
    precisions = list(dict.fromkeys(arguments.precision or supported))
    if not set(precisions).issubset(supported):
        raise InputError(f"For this model, --precision must be one of {', '.join(supported)}.")
    return precisions


def _print_header(path: Path, feed: Mapping[str, np.ndarray], result: Any, as_json: bool) -> bool:
    """Print the input shapes, and with `as_json` the result too. Returns whether the result remains to be printed."""
    shapes = {name: array.shape for name, array in feed.items()}
    if as_json:
        print(json.dumps({"inputs": shapes} | asdict(result), indent=2))
    else:
        print_message(f"{path.name}: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}")
    return not as_json


def _print_onnx_result(result: Any) -> None:
    print_message(f"LSTM and GRU nodes take {result.share:.0%} of ONNX Runtime's time.\n")
    _print_timings(result.baseline, result.timings, "largest change in each output")
    executed_count = sum(map(bool, result.calls.values()))
    print_message(f"\nNodes replaced: {len(result.calls)}, of which {executed_count} ran on this input.")
    for name, reason in result.skipped.items():
        print_message(f"{name} was left to ONNX Runtime: {reason}")
    if any(change != 0 for change in result.baseline.changes.values()):
        print_message("The model is nondeterministic: ONNX Runtime's outputs differ between runs.")


def _print_timings(baseline: Timing | None, timings: Mapping[str, Timing], difference_title: str) -> None:
    """Speed is relative to the first row."""
    named = ({"ONNX Runtime": baseline} if baseline else {}) | {f"pylstm {key}": item for key, item in timings.items()}
    baseline_seconds = next(iter(named.values())).seconds
    rows = [
        (
            name,
            format_duration(timing.seconds),
            f"{baseline_seconds / timing.seconds:.2f}x",
            timing.threads or "default",
            _format_changes(timing),
        )
        for name, timing in named.items()
    ]
    print_table(("", "time", "speed", "threads", difference_title), rows)


def _format_changes(timing: Timing) -> str:
    formatted = {
        name: "differs" if difference is None else f"{difference:.1e}" if difference else "0"
        for name, difference in timing.changes.items()
    }
    return ", ".join(f"{name} {text}" for name, text in formatted.items())
