"""Convert an LSTM, a GRU or a whole Keras model to another format, and verify that the outputs match.

Source and target both run several ragged sequences from a non-zero state, each in its own framework if that is
installed. DST is created only if they agree. A whole model is written as ONNX, and verified in ONNX Runtime.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pylstm import formats
from pylstm.cli import _formatting
from pylstm.cli._options import add_model_options, get_model_options, get_read_options
from pylstm.cli._terminal import print_message, print_table
from pylstm.cli._whole_model import add_whole_model_options, should_use_whole_model
from pylstm.errors import Error, FormatError, InputError
from pylstm.formats import EntryInfo
from pylstm.formats.common.read_options import OPTIONS
from pylstm.formats.writing import WRITERS, get_target_format
from pylstm.support.files import atomic_write, matches_any_file
from pylstm.verification import conversion
from pylstm.verification.comparison import ComparisonInput, compare_outputs
from pylstm.verification.live import TOLERANCE
from pylstm.weights import Weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a model file, directory or checkpoint prefix")
    add("target", metavar="DST", help="the file to write")
    add("--to", choices=WRITERS, help="the format of DST, if its suffix does not determine it")
    add("--force", action="store_true", help="replace DST if it exists")
    add("--lengths", action="store_true", help="ONNX: add the input 'lengths'")
    add("--state", action="store_true", help="ONNX: add inputs for the initial state")
    add("--tolerance", type=float, default=TOLERANCE, metavar="X", help="maximum difference (default: %(default)g)")
    add_whole_model_options(parser)
    add_model_options(parser)


def main(arguments: argparse.Namespace) -> int:
    format = get_target_format(arguments.target, arguments.to)
    _check_target(arguments, [Path(arguments.source)])
    if arguments.time_major is not None and format != "pylstm":
        raise InputError(
            f"Only a native file stores the axis order, so omit its flag: the {format} format has its own."
        )
    if should_use_whole_model(arguments, arguments.source):
        _convert_whole(arguments, format)
    else:
        _convert_entry(arguments, format)
    return 0


def _convert_entry(arguments: argparse.Namespace, format: str) -> None:
    entry = formats.read(arguments.source, **get_model_options(arguments))
    weights = Weights.from_stack(entry)
    with _write_target(arguments, entry.files, format) as temporary_path:
        weights.save(
            temporary_path, format, **{option: True for option in ("lengths", "state") if getattr(arguments, option)}
        )
        report_fields = {
            entry.kind.name: f"{entry.name}: {_formatting.format_layers(weights.layers)}",
            "options": _formatting.format_options(weights.options),
            "assumed": _formatting.format_options(weights.assumptions),
            "left out": _formatting.format_list(entry.outside),
        }
        _verify_conversion(
            arguments, _read_stacked_entries(arguments, entry), weights, temporary_path, format, report_fields
        )
    if required_options := conversion.get_required_read_options(format, weights):
        print_message(
            f"The {format} format stores no shapes. Read it with: {_formatting.format_flags(required_options)}"
        )


def _convert_whole(arguments: argparse.Namespace, format: str) -> None:
    from pylstm.models import Model
    from pylstm.models.keras import read_graph
    from pylstm.verification import onnx_runtime, whole_model

    if arguments.lengths:
        raise InputError("--lengths cannot be combined with --whole: the exported model has the Keras model's inputs.")
    graph, files = read_graph(arguments.source, arguments.carry_masks)
    model = Model(graph, precision="float64")
    with _write_target(arguments, files, format) as temporary_path:
        model.save(temporary_path, format, state=arguments.state)
        with _wrap_framework_errors(format):
            session = onnx_runtime.open_session(temporary_path)
            difference = whole_model.verify_export(model, session, arguments.state, arguments.tolerance)
        report_fields = {
            "inputs": _format_onnx_values(session.get_inputs()),
            "outputs": _format_onnx_values(session.get_outputs()),
            "layers": _formatting.format_list([layer.kind for layer in model.layers]),
            "source ran in": "pylstm",
            "target ran in": onnx_runtime.NAME,
            "difference": f"{difference} ({whole_model.SAMPLE_COUNT} random samples)",
        }
        print_table((), report_fields.items())
        _require_agreement(difference.maximum, None, arguments.tolerance)


def _format_onnx_values(values: Sequence[Any]) -> str:
    return ", ".join(f"{value.name} ({', '.join(str(size or 'any') for size in value.shape)})" for value in values)


@contextmanager
def _write_target(arguments: argparse.Namespace, sources: Sequence[Path], format: str) -> Iterator[Path]:
    """A temporary path, which becomes the target if the block succeeds."""
    _check_target(arguments, sources)
    with atomic_write(arguments.target) as temporary_path:
        yield temporary_path
        _check_target(arguments, sources)  # the target may have been created during verification
    print_message(f"Wrote {arguments.target} ({format}).")


def _check_target(arguments: argparse.Namespace, sources: Sequence[Path]) -> None:
    target = Path(arguments.target)
    if matches_any_file(target, sources):
        raise InputError(f"{target} is a source file, which is never overwritten, even with --force.")
    if os.path.lexists(target) and not arguments.force:
        raise InputError(f"{target} exists. Pass --force to replace it.")


def _read_stacked_entries(arguments: argparse.Namespace, entry: EntryInfo) -> list[EntryInfo]:
    """Each of the entries that `entry` stacks."""
    if len(arguments.name or ()) < 2:
        return [entry]
    read_options = get_read_options(arguments) | {"assume_defaults": True}
    return [formats.read(arguments.source, name=name, **read_options) for name in arguments.name]


@contextmanager
def _wrap_framework_errors(format: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # frameworks have no common exception class
        raise FormatError(f"The {format} file fails in its own framework, so nothing was written: {error}") from None


def _verify_conversion(
    arguments: argparse.Namespace,
    entries: list[EntryInfo],
    weights: Weights,
    temporary_path: Path,
    format: str,
    report_fields: dict[str, str],
) -> None:
    """Print `report_fields` and the comparison. Raises `FormatError` if the difference exceeds the tolerance."""
    comparison_input = ComparisonInput.create_ragged(weights)
    if get_read_options(arguments).keys() & set(OPTIONS) and _flags_override_source(arguments, entries):
        source = conversion.run_in_pylstm(weights, comparison_input, "flags override the stored options")
    else:
        source = conversion.run_source(Path(arguments.source), entries, weights, comparison_input)
    with _wrap_framework_errors(format):
        target = conversion.run_target(temporary_path, format, weights, comparison_input)
    difference = compare_outputs(source.outputs, target.outputs, arguments.tolerance, backwards=False)
    steps = ", ".join(str(len(x)) for x in comparison_input.sequences)
    report_fields |= {"source ran in": source.runtime, "target ran in": target.runtime}
    print_table(
        (),
        (report_fields | {"difference": f"{difference} (sequences of {steps} steps, from a non-zero state)"}).items(),
    )
    _require_agreement(difference.maximum, difference.first_mismatch, arguments.tolerance)
    if not (source.is_independent or target.is_independent) and {entries[0].format, format} != {"pylstm"}:
        print_message("Both ran in pylstm, so a bug shared by its reader and its writer would go undetected.")


def _flags_override_source(arguments: argparse.Namespace, entries: list[EntryInfo]) -> bool:
    """Whether the flags describe a different model than the source's framework would run."""
    sizes = {key: value for key, value in get_read_options(arguments).items() if key not in OPTIONS}
    sizes["assume_defaults"] = True
    try:
        return any(formats.read(arguments.source, name=p.name, **sizes).options != p.options for p in entries)
    except FormatError:  # the file cannot be read without them
        return True


def _require_agreement(difference: float, first: tuple[int, int, int] | None, tolerance: float) -> None:
    if difference == float("inf"):
        raise FormatError("The output contains NaN or infinity, so it cannot be verified. Nothing was written.")
    if not difference <= tolerance:
        where = f", first at step {first[1]} of sequence {first[0]}" if first else ""
        raise FormatError(
            f"Source and target differ by {difference:.1e}{where}, beyond --tolerance {tolerance:g}. "
            "Nothing was written."
        )
