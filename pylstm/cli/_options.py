"""The flags that several commands share."""

from __future__ import annotations

import argparse
import re
from functools import partial
from typing import Any

from pylstm.cell import MERGE_MODES
from pylstm.cli._formatting import format_flags
from pylstm.kind import STANDALONE_KINDS

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_NAME: dict[str, Any] = {"metavar": "NAME"}
_NUMBER: dict[str, Any] = {"type": float, "metavar": "X"}
_SIZE: dict[str, Any] = {"type": int, "metavar": "N"}

# The keywords of `pylstm.read`, with the argparse settings and help text of each flag.
_READ_OPTIONS: dict[str, dict[str, tuple[dict[str, Any], str | None]]] = {
    "options that the model file does not store": {
        "assume_defaults": ({"action": "store_const", "const": True}, "accept the framework's default for each"),
        "gate_activation": (_NAME, "such as sigmoid, hard_sigmoid_0.2 or hard_sigmoid_1/6"),
        "activation": (_NAME, "of the candidate and the cell, such as tanh or relu"),
        "output_activation": (_NAME, "of the cell state only"),
        "proj_activation": (_NAME, "of the projection"),
        "forget_bias": (_NUMBER, "added to the forget gate at run time"),
        "gate_clip": (_NUMBER, "the bound on the pre-activations"),
        "cell_clip": (_NUMBER, "the bound on the cell state"),
        "proj_clip": (_NUMBER, "the bound on the projection"),
        "coupled": (_SWITCH, "the forget gate is 1 minus the input gate"),
        "reverse": (_SWITCH, "process time steps in reverse order"),
        "reset_after": (_SWITCH, "a GRU's reset gate acts after the recurrent product, as in torch"),
        "merge": ({"choices": MERGE_MODES}, "how the outputs of two directions are merged"),
    },
    "for a file that stores no shapes": {
        "format": (_NAME, "the model's format, such as anakin or cudnn"),
        "kind": ({"choices": list(map(str, STANDALONE_KINDS))}, "the kind of cell (default: lstm)"),
        "input_size": (_SIZE, None),
        "hidden_size": (_SIZE, None),
        "num_layers": (_SIZE, None),
        "proj_size": (_SIZE, None),
        "bidirectional": (_SWITCH, None),
        "peepholes": (_SWITCH, None),
        "bias": (_SWITCH, None),
        "dtype": (_NAME, "the element type of the weights"),
    },
}
_KEYWORDS = [name for keywords in _READ_OPTIONS.values() for name in keywords]
_ADVICE = re.compile(r"\b[Pp]ass .*?(?:\.(?= |$)|$)")  # to the end of its sentence
_FLAG_KEYWORDS = [*_KEYWORDS, *"name carry_masks state force time_major lengths offsets mask reset".split()]
_KEYWORD = re.compile(
    rf"\b(?P<name>{'|'.join(_FLAG_KEYWORDS)})="
    r"(?:(?P<switch>True|False)|'(?P<text>[^'\\]*)'|(?P<number>\d+(?:\.\d+)?)|(?![\w\['\"]))"
)


def add_read_options(parser: argparse.ArgumentParser) -> None:
    for title, keywords in _READ_OPTIONS.items():
        group = parser.add_argument_group(title)
        for name, (flag_settings, help_text) in keywords.items():
            group.add_argument("--" + name.replace("_", "-"), dest=f"assume_{name}", help=help_text, **flag_settings)


def get_read_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `pylstm.inspect` from the flags of `add_read_options`."""
    values = {name: getattr(arguments, f"assume_{name}") for name in _KEYWORDS}
    return {name: value for name, value in values.items() if value is not None}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add `--name`, the axis order and the read options."""
    parser.add_argument(
        "--name",
        action="append",
        help="the entry's name, or a unique substring. Repeat to stack several entries.",
    )
    _add_axis_order_options(parser)
    add_read_options(parser)


def _add_axis_order_options(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_mutually_exclusive_group().add_argument, dest="time_major", action="store_const")
    add("--time-major", const=True, help="3-D input is (T, B, I)")
    add("--batch-major", "--no-time-major", const=False, help="3-D input is (B, T, I)")


def get_model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `pylstm.read` or `pylstm.load` from the flags of `add_model_options`."""
    names = arguments.name
    return {
        "name": names[0] if names and len(names) == 1 else names,
        "time_major": arguments.time_major,
        **get_read_options(arguments),
    }


def replace_keywords_with_flags(message: str) -> str:
    """Rewrite advice to pass a keyword ("Pass reverse=True") as advice to pass the flag."""

    def format_flag(match: re.Match[str]) -> str:
        value = match["switch"] == "True" if match["switch"] else match["text"] or match["number"] or True
        return format_flags({match["name"]: value})

    return _ADVICE.sub(lambda advice: _KEYWORD.sub(format_flag, advice[0]), message)


def parse_positive_int(text: str) -> int:
    """An argparse type for positive integers."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
