"""Text representations of models, shapes and options."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pylstm.cell import Layer

_MAX_LISTED_ITEMS = 24


def format_direction(layer: Layer) -> str:
    return "both ways" if layer.bidirectional else "reverse" if layer.cells[0].reverse else "forward"


def join_unless_equal(values: Iterable[object], separator: str) -> str:
    """The common value if all are equal, and otherwise all values joined by `separator`."""
    texts = list(map(str, values))
    return texts[0] if len(set(texts)) == 1 else separator.join(texts)


def format_layers(layers: Sequence[Layer]) -> str:
    """Such as "40 -> 256, 3 layers, forward"."""
    hidden_sizes = join_unless_equal(
        (join_unless_equal((cell.hidden_size for cell in layer.cells), "+") for layer in layers), " -> "
    )
    layer_count = f"{len(layers)} layer" + "s" * (len(layers) > 1)
    directions = join_unless_equal(map(format_direction, layers), " then ")
    return f"{layers[0].input_size} -> {hidden_sizes}, {layer_count}, {directions}"


def format_batch_shape(shape: Sequence[int | None]) -> str:
    """Such as "(batch, any, 3)"."""
    return f"({', '.join(['batch', *(str(n or 'any') for n in shape)])})"


def format_list(items: Sequence[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return (", ".join(items[:_MAX_LISTED_ITEMS]) or "nothing") + f", and {omitted_count:,} more" * (omitted_count > 0)


def format_options(options: Mapping[str, Any], separator: str = ", ") -> str:
    """Such as "peepholes, cell_clip=3.0"."""
    return separator.join(name if value is True else f"{name}={value}" for name, value in options.items()) or "none"


def format_flags(options: Mapping[str, Any]) -> str:
    """Keywords of `read` as command-line flags, such as "--hidden-size 64 --peepholes"."""
    return " ".join(_format_flag(name.replace("_", "-"), value) for name, value in options.items())


def _format_flag(name: str, value: Any) -> str:
    if value is False:
        return "--batch-major" if name == "time-major" else f"--no-{name}"
    return f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}"
