"""The choice that `run` and `convert` share: a whole Keras model, or only its recurrent layers."""

from __future__ import annotations

import argparse
import shlex
from typing import Any

from pylstm import formats
from pylstm.cli import _formatting
from pylstm.cli._options import get_read_options
from pylstm.errors import FormatError, InputError


def add_whole_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a whole model")
    group.add_argument("--whole", action="store_true", help="use all of its layers, not only the recurrent ones")
    group.add_argument(
        "--carry-masks",
        action=argparse.BooleanOptionalAction,
        help="propagate masks through recurrent layers (default: as in the Keras that saved the model)",
    )


def should_use_whole_model(arguments: argparse.Namespace, source: str) -> bool:
    """Whether `--whole` was passed. Without it or `--name`, raises if Keras layers would be dropped."""
    read_options = get_read_options(arguments)
    if arguments.whole:
        if conflicts := ["name"] * bool(arguments.name) + [name for name in read_options if name != "assume_defaults"]:
            flag = _formatting.format_flags({conflicts[0]: True})
            raise InputError(f"{flag} cannot be combined with --whole, which uses the stored configuration.")
        return True
    if arguments.carry_masks is not None:
        raise InputError("--carry-masks and --no-carry-masks require --whole.")
    if not arguments.name:
        _check_no_layers_dropped(source, read_options)
    return False


def can_run_whole_model(source: str) -> bool:
    from pylstm.models.keras import read_graph

    try:
        read_graph(source)
    except FormatError:
        return False
    return True


def _check_no_layers_dropped(source: str, read_options: dict[str, Any]) -> None:
    try:
        entries = formats.inspect(source, **read_options)
    except FormatError:
        if can_run_whole_model(source):
            raise InputError(f"{source} has no LSTM or GRU layer. Pass --whole to use the whole model.") from None
        raise
    entries = [entry for entry in entries if entry.format == "keras" and not entry.problem]
    if entries and entries[0].outside:
        raise InputError(_format_choices(source, entries))


def _format_choices(source: str, entries: list[formats.EntryInfo]) -> str:
    from pylstm.models.keras import read_graph

    try:
        read_graph(source)
        whole_description = "the whole model, which gives Keras's predictions"
    except FormatError as error:
        whole_description = f"unavailable for this model. {error}"
    lines = [f"  --name {shlex.quote(entry.name)}: only that {entry.kind.name}'s hidden states" for entry in entries]
    summary = f"{source} has layers besides {entries[0].name!r}: {_formatting.format_list(entries[0].outside)}."
    return "\n".join([f"{summary} Choose one of:", f"  --whole: {whole_description}", *lines])
