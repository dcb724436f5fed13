"""Time a model in each precision, beside the peers that are installed.

The peers are PyTorch, ONNX Runtime and OpenVINO, each in its fastest configuration and thread count. The error is the
maximum in y, against float64. With --steps 1, a forward model is timed as one streaming step.

With --whole, an entire ONNX or Keras model runs, in pylstm and in ONNX Runtime.
"""

from __future__ import annotations

import argparse
import json
import math
from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

import pylstm
from pylstm.cli import _formatting
from pylstm.cli._options import add_model_options, get_model_options, parse_positive_int
from pylstm.cli._terminal import print_message, print_table
from pylstm.cli._whole_model import add_whole_model_options
from pylstm.engines import PRECISIONS

if TYPE_CHECKING:
    from pylstm.bench.case import BenchmarkCase
    from pylstm.bench.comparison import Times

# A trained model can amplify rounding error, and the quantization error is part of the report. So only a large error in
# a floating-point precision disqualifies a result.
TOLERANCES = defaultdict(lambda: math.inf, float32=0.05, float64=0.05)
_DEFAULT_BATCH_SIZE, _DEFAULT_STEP_COUNT = 1, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file, directory or checkpoint prefix")
    add("--batch", type=parse_positive_int, metavar="B", help=f"sequences in a call (default: {_DEFAULT_BATCH_SIZE})")
    add(
        "--steps", type=parse_positive_int, metavar="T", help=f"steps in each sequence (default: {_DEFAULT_STEP_COUNT})"
    )
    add("--ragged", action="store_true", help="draw log-normal lengths, of which the longest is T")
    add("--input", metavar="FILE", help="real input: a .npy of (T, I) or (B, T, I), or with --whole a .npz by name")
    add("--precision", action="append", choices=PRECISIONS["cpu"], help="only this one; repeat it for several")
    add("--threads", type=parse_positive_int, metavar="N", help="maximum threads per library (default: all cores)")
    add("--rounds", type=parse_positive_int, default=3, help="timing rounds per library (default: 3)")
    add("--seed", type=int, default=0, help="for the random input")
    add("--json", action="store_true", help="print one JSON object")
    add_whole_model_options(parser)
    add_model_options(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.input and (arguments.batch or arguments.steps or arguments.ragged):
        raise pylstm.InputError("--input determines the shape, so it excludes --batch, --steps and --ragged.")
    if arguments.whole:
        from pylstm.cli import _bench_whole

        return _bench_whole.main(
            arguments, arguments.batch or _DEFAULT_BATCH_SIZE, arguments.steps or _DEFAULT_STEP_COUNT
        )
    if arguments.carry_masks is not None:
        raise pylstm.InputError("--carry-masks and --no-carry-masks require --whole.")
    return _bench_layers(arguments)


def _bench_layers(arguments: argparse.Namespace) -> int:
    from pylstm.bench.backends import Backend, get_installed_peers
    from pylstm.bench.comparison import Comparison

    weights = pylstm.read(arguments.model, **get_model_options(arguments))
    case = _create_random_case(weights, arguments) if arguments.input is None else _load_case(weights, arguments)
    precisions = list(dict.fromkeys(arguments.precision or PRECISIONS["cpu"]))
    threads = arguments.threads
    peers = get_installed_peers("float32", threads) + (
        get_installed_peers("int8", threads) if "int8" in precisions else []
    )
    B, T = case.valid_mask.shape
    if not arguments.json:
        layers = _formatting.format_layers(weights.layers)
        print_message(f"{weights.name}: {layers}; B = {B}, T = {T}{', ragged' * case.is_ragged}\n")
    with Comparison([Backend("pylstm", precision, threads=threads) for precision in precisions] + peers) as comparison:
        times = comparison.run_case(case, arguments.rounds, tolerances=TOLERANCES)
    if arguments.json:
        print(json.dumps({"name": weights.name, "batch": B, "steps": T, "times": times}, indent=2))
    else:
        _print_times(times, is_random_input=arguments.input is None)
    return 0


def _create_random_case(weights: pylstm.Weights, arguments: argparse.Namespace) -> BenchmarkCase:
    from pylstm.bench.case import BenchmarkCase, sample_ragged_lengths

    B, T, rng = (
        arguments.batch or _DEFAULT_BATCH_SIZE,
        arguments.steps or _DEFAULT_STEP_COUNT,
        np.random.default_rng(abs(arguments.seed)),
    )
    lengths = sample_ragged_lengths(B, T, rng) if arguments.ragged else np.full(B, T)
    return BenchmarkCase.create_random(
        weights, lengths, rng, step=T == 1 and not any(cell.reverse for cell in weights.cells)
    )


def _load_case(weights: pylstm.Weights, arguments: argparse.Namespace) -> BenchmarkCase:
    from pylstm.bench.case import BenchmarkCase

    path, I = arguments.input, weights.input_size
    try:
        x = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise pylstm.FormatError(f"{path} is not a numeric .npy file: {error}") from None
    if x.ndim not in (2, 3) or x.shape[-1] != I or not x.size or x.dtype.kind not in "fiub":
        raise pylstm.InputError(f"{path} must be (T, {I}) or (B, T, {I}) real numbers, got {x.shape} {x.dtype}.")
    x = x.swapaxes(0, 1) if arguments.time_major and x.ndim == 3 else x
    if not np.isfinite(x).all():
        raise pylstm.InputError(f"{path} contains NaN or infinity, but comparing results requires finite input.")
    return BenchmarkCase(
        weights, np.array(x, np.float32, order="C").reshape(-1, I), np.full(math.prod(x.shape[:-2]), x.shape[-2])
    )


def _print_times(times: Times, is_random_input: bool) -> None:
    from pylstm.bench.backends import PEERS
    from pylstm.bench.comparison import find_fastest_peer
    from pylstm.bench.timing import format_duration

    peer = find_fastest_peer({name: entry for name, entry in times.items() if name in PEERS.values()})
    timed = {name: entry for name, entry in times.items() if "seconds" in entry}
    baseline = peer or next(iter(timed), "")
    rows = [
        (
            name + " float32" * (name in ("pylstm", *PEERS.values())),
            format_duration(entry["seconds"]),
            f"{times[baseline]['seconds'] / entry['seconds']:.2f}x",
            "" if name == "pylstm float64" else f"{entry['error']:.1e}",  # it is the reference
            entry["form"] + (f", threads={entry['threads']}" if entry["threads"] else ""),
        )
        for name, entry in timed.items()
    ]
    print_table(("", "time", "speed", "error", "how"), rows)
    print_message(
        f"\nSpeed is against {baseline}" + (", the fastest peer in float32." if peer else ", as no peer ran.")
    )
    for name in [name for name in times if name not in timed]:
        print_message(f"{name} was skipped: {times[name]['skipped']}")
    if missing := [library for library, name in PEERS.items() if name not in times]:
        print_message(f"Not installed: {', '.join(missing)}.")
    if is_random_input:
        print_message("The input was random. Evaluate int16 and int8 by their error on real input (--input).")
