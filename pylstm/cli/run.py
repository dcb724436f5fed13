"""Run a model over a data set: .npy, .npz, or Parquet (a file or a directory).

In Parquet, a list column contains one sequence per row. The output keeps the other columns and the row order, and adds
y: the output at every step or, with --whole, a Keras model's prediction. A directory gives one output file per input
file, and an identical rerun skips the completed files.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pylstm
from pylstm import formats
from pylstm.cli._formatting import format_list
from pylstm.cli._options import add_model_options, get_model_options, parse_positive_int
from pylstm.cli._terminal import create_console, print_error, print_message
from pylstm.cli._whole_model import add_whole_model_options, should_use_whole_model
from pylstm.engines import PRECISIONS
from pylstm.support.files import matches_any_file
from pylstm.weights import Weights

_LOG_SECONDS = 10
_ROLES = {
    "lengths": "each sequence's length",
    "offsets": "the boundaries of concatenated sequences",
    "mask": "true at each valid step",
    "reset": "true where the state is reset",
}
_RUN_KEYWORDS = (
    *_ROLES,
    "flat",
    "time_major",
    "final",
    "prefix",
    "force",
    "scheduler",
    "device",
    "threads",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, precisions = parser.add_argument, dict.fromkeys(name for names in PRECISIONS.values() for name in names)
    add("model", metavar="MODEL", help="a model file, directory or checkpoint prefix")
    add("source", metavar="IN", help="the input file or directory")
    add("target", metavar="OUT", help="the output file or directory")
    add("--final", action="store_true", help="write the final state (h, and c) instead of y")
    add("--prefix", default="", metavar="TEXT", help="is prepended to the names y, h and c")
    add("--scheduler", metavar="ADDRESS", help="run the Parquet files on this Dask cluster")
    add("--device", help="cpu (the default), cuda or cuda:N")
    add("--precision", choices=precisions, help="default: float32, or float64 for a float64 Keras model")
    add("--threads", type=parse_positive_int, metavar="N", help="default: all cores, or 1 per Dask task")
    add("--force", action="store_true", help="replace existing outputs, and skip no completed file")
    add("--quiet", action="store_true", help="print only errors")
    _add_layout_options(parser)
    add_whole_model_options(parser)
    add_model_options(parser)


def _add_layout_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the layout of the input")
    group.add_argument(
        "--column",
        action="append",
        metavar="[INPUT=]NAME",
        help="the column or array to read (default: the only one that matches). Repeat for each feature or input.",
    )
    group.add_argument("--flat", action="store_true", help="each row's flat list is a sequence of concatenated steps")
    for role, description in _ROLES.items():
        flags = group.add_mutually_exclusive_group()
        flags.add_argument(
            f"--{role}", metavar="NAME", help=f"the column or array with {description} (default: {role})"
        )
        flags.add_argument(f"--no-{role}", dest=role, action="store_const", const=False, help=f"use no {role}")


def main(arguments: argparse.Namespace) -> int:
    from pylstm import datasets

    start = time.monotonic()
    model, precision, notes = _read_model(arguments)
    options = {name: value for name in _RUN_KEYWORDS if (value := getattr(arguments, name)) is not None}
    options["precision"] = arguments.precision or precision
    options["column"] = _parse_columns(arguments.column or [], model)
    if arguments.quiet:
        datasets.run(model, arguments.source, arguments.target, **options)
        return 0
    for note in notes:
        print_error(note)
    with _show_progress() as progress:
        summary = datasets.run(model, arguments.source, arguments.target, progress=progress, **options)
    if summary.ignored:
        print_error(f"Ignored as hidden or not data: {format_list(list(map(str, summary.ignored)))}.")
    skipped = f" Skipped {summary.skipped} of {summary.parts} parts as completed." if summary.skipped else ""
    print_message(f"{arguments.target}: {summary.rows:,} sequences in {time.monotonic() - start:.1f} s.{skipped}")
    return 0


def _parse_columns(values: list[str], model: Any) -> list[str] | dict[str, list[str]]:
    """Only a model with several inputs takes INPUT=NAME, because a column's own name may contain "="."""
    input_names = getattr(model, "input_names", ())
    if len(input_names) < 2 or not any("=" in value for value in values):
        return values
    columns: dict[str, list[str]] = {}
    for input_name, equals, name in (value.partition("=") for value in values):
        if not equals:
            raise pylstm.InputError(f"Either every --column or none must be INPUT=NAME, got {input_name!r}.")
        columns.setdefault(input_name, []).append(name)
    return columns


def _read_model(arguments: argparse.Namespace) -> tuple[Any, str, list[str]]:
    """The model, its default precision, and notes to print. Raises if the output is one of its files."""
    notes = []
    if should_use_whole_model(arguments, arguments.model):
        from pylstm.models import Model
        from pylstm.models.keras import read_graph

        graph, files = read_graph(arguments.model, arguments.carry_masks)
        model: Any = Model(graph)
        precision = model.precision
        if len(graph.outputs) > 1:
            names = [f"{arguments.prefix}y_{k} is {output.name}" for k, output in enumerate(graph.outputs)]
            notes.append(f"Outputs: {format_list(names)}.")
    else:
        entry = formats.read(arguments.model, **get_model_options(arguments))
        model, files, precision = Weights.from_stack(entry), list(entry.files), entry.default_precision
        notes += [f"Assumed {name}={value}." for name, value in model.assumptions.items()]
        if entry.outside:
            notes.append(f"Only the {entry.kind.name} runs. Left out: {format_list(entry.outside)}.")
    if matches_any_file(Path(arguments.target), files):
        raise pylstm.InputError(f"The output {arguments.target} would overwrite the model.")
    return model, precision, notes


@contextmanager
def _show_progress() -> Iterator[Callable[[int, int], None]]:
    """A progress bar on a terminal, and otherwise a log line every `_LOG_SECONDS`."""
    from rich.progress import MofNCompleteColumn, Progress

    stderr_console, last_log_time = create_console(stderr=True), time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=stderr_console, transient=True, refresh_per_second=2, disable=not stderr_console.is_terminal
    ) as bar:
        task = bar.add_task("rows", total=None)

        def report_progress(done: int, total: int) -> None:
            nonlocal last_log_time
            bar.update(task, completed=done, total=total)
            if not stderr_console.is_terminal and time.monotonic() - last_log_time >= _LOG_SECONDS:
                last_log_time = time.monotonic()
                print_error(f"{done:,} of {total:,} rows")

        yield report_progress
