"""The caller's options for what a source does not record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pylstm import activations
from pylstm.cell import ACTIVATION_FIELDS, CLIP_FIELDS, MERGE_MODES, Cell, Layer, get_cells
from pylstm.errors import FormatError, InputError
from pylstm.formats.common.entries import Assumption, ParsedLayers, RequiredOption
from pylstm.kind import Kind

CELL_OPTIONS = (*ACTIVATION_FIELDS, "forget_bias", *CLIP_FIELDS, "coupled", "reverse", "reset_after")
OPTIONS = (*CELL_OPTIONS, "merge")
SIZES = ("kind", "input_size", "hidden_size", "num_layers", "bidirectional", "proj_size", "peepholes", "bias", "dtype")
_GENERAL_OPTIONS = ("format", "assume_defaults", "time_major")


class ReadOptions(NamedTuple):
    """The validated keywords of `read`, grouped by purpose."""

    format: str | None
    sizes: dict[str, Any]
    overrides: dict[str, Any]
    assume_defaults: bool
    time_major: bool | None


def parse_read_options(keywords: Mapping[str, Any]) -> ReadOptions:
    for key in keywords:
        if key not in (*_GENERAL_OPTIONS, *SIZES, *OPTIONS):
            raise InputError(
                f"{key!r} is not an option. The choices are {', '.join(_GENERAL_OPTIONS + OPTIONS + SIZES)}."
            )
    specified = {key: value for key, value in keywords.items() if value is not None or key in CLIP_FIELDS}
    if (assume_defaults := specified.get("assume_defaults", False)) not in (True, False):
        raise InputError(f"assume_defaults must be True or False, got {assume_defaults!r}.")
    if (time_major := specified.get("time_major")) not in (True, False, None):
        raise InputError(f"time_major must be True, False or None, got {time_major!r}.")
    overrides = {key: _validate_option(key, value) for key, value in _select_keys(specified, OPTIONS).items()}
    format, sizes = specified.get("format"), _select_keys(specified, SIZES)
    if sizes.keys() == {"bidirectional"} and sizes["bidirectional"] in (True, False):  # see `_apply_bidirectional`
        overrides["bidirectional"] = bool(sizes.pop("bidirectional"))
    return ReadOptions(
        format, sizes, overrides, bool(assume_defaults), None if time_major is None else bool(time_major)
    )


def get_unconfirmed(assumed: Mapping[str, Any], options: ReadOptions) -> dict[str, Any]:
    """The items of `assumed` that affect the output and that the caller has not confirmed."""
    needs_confirmation = {
        key: value for key, value in assumed.items() if key in OPTIONS or isinstance(value, Assumption | RequiredOption)
    }
    accepted = options.assume_defaults or options.sizes or needs_confirmation.keys() & options.overrides.keys()
    return {
        key: value
        for key, value in needs_confirmation.items()
        if key not in options.overrides and (isinstance(value, RequiredOption) or not accepted)
    }


def require_confirmation(entry_assumptions: Sequence[Mapping[str, Any]], options: ReadOptions) -> None:
    """Raise if any assumption is unconfirmed. `entry_assumptions` has one mapping for each entry of a stack."""
    items = [item for assumed in entry_assumptions for item in assumed.items()]
    # Required options go last, so that another entry's default does not replace one in the dictionary.
    items.sort(key=lambda item: isinstance(item[1], RequiredOption))
    pending = get_unconfirmed(dict(items), options)
    if not pending:
        return
    facts = [f"that {value.statement}" for value in pending.values() if isinstance(value, Assumption)]
    defaults = {key: value for key, value in pending.items() if not isinstance(value, Assumption | RequiredOption)}
    summary = "; ".join([*(f"{key} (by default {_to_json_value(value)!r})" for key, value in defaults.items()), *facts])
    if reasons := [value.message for value in pending.values() if isinstance(value, RequiredOption)]:
        raise FormatError(" ".join(reasons) + f" The source also does not record: {summary}." * bool(summary))
    override_hint = f", or name each option that differs, such as {next(iter(defaults))}=" if defaults else ""
    raise FormatError(
        f"The source does not record the following, which affects the output: {summary}. "
        f"If {'the defaults apply' if defaults else 'that holds'}, pass assume_defaults=True{override_hint}."
    )


def apply_overrides(parsed: ParsedLayers, overrides: Mapping[str, Any], keras_layer_count: int = 0) -> ParsedLayers:
    """`parsed` with the caller's overrides applied.

    If `keras_layer_count` is not 0, `reverse` means `go_backwards`, which flips the output of each Keras layer. One
    Keras layer may be a stack of cells.
    """
    if "bidirectional" in overrides:
        parsed = _apply_bidirectional(parsed, overrides["bidirectional"])
    next_layers = [*parsed.layers[1:], None]
    layers = [
        _override_layer(
            layer,
            next_layer,
            overrides,
            reverse_flips_output=keras_layer_count > 1 or (keras_layer_count == 1 and next_layer is None),
        )
        for layer, next_layer in zip(parsed.layers, next_layers, strict=True)
    ]
    return parsed._replace(
        layers=layers, assumed={k: _to_json_value(v) for k, v in {**parsed.assumed, **overrides}.items()}
    )


def _apply_bidirectional(parsed: ParsedLayers, bidirectional: bool) -> ParsedLayers:
    """Two quantized cells may be layers or directions. The reader returns them as layers."""
    if "bidirectional" in parsed.assumed and bidirectional:
        forward, backward = get_cells(parsed.layers)
        return parsed._replace(layers=[Layer((forward, replace(backward, reverse=True)))])
    if any(layer.bidirectional != bidirectional for layer in parsed.layers):
        raise FormatError(f"bidirectional is {bidirectional}, but the source shows otherwise.")
    return parsed


def _validate_option(key: str, value: Any) -> Any:
    """The option's normalized value. A dummy cell validates it before any file is opened."""
    if key == "merge":
        if value not in MERGE_MODES:
            raise InputError(f"merge is {value!r}, but must be one of {', '.join(MERGE_MODES)}.")
        return value
    kind = Kind.LSTM if key in Kind.LSTM.field_names else Kind.GRU
    matrix = np.ones((len(kind.gates), 1))
    projection = np.ones((1, 1)) if "projection" in kind.field_names else None
    return getattr(Cell(matrix, matrix, projection=projection, kind=kind, **{key: value}), key)


def _to_json_value(value: Any) -> Any:
    """Convert an assumed value to a JSON-serializable one."""
    if isinstance(value, Assumption):
        return value.statement
    if isinstance(value, RequiredOption):
        return "unknown"
    return str(value) if isinstance(value, activations.Activation) else value


def _override_layer(
    layer: Layer, next_layer: Layer | None, overrides: Mapping[str, Any], reverse_flips_output: bool
) -> Layer:
    changes = _select_keys(overrides, CELL_OPTIONS)
    # As in Keras and TensorFlow, `activation` applies to the candidate and to the cell output.
    if "activation" in changes and "output_activation" in layer.kind.field_names:
        changes.setdefault("output_activation", changes["activation"])
    merge, flip = layer.merge, layer.flip_output
    if layer.bidirectional:
        if changes.pop("reverse", False):
            raise FormatError("reverse=True requires layers of one direction, but a layer is bidirectional.")
        requested_merge = overrides.get("merge", merge)
        if next_layer is None or (requested_merge == "concat") == (merge == "concat"):  # lower layers keep their width
            merge = requested_merge
    elif changes.get("reverse", layer.cells[0].reverse) != layer.cells[0].reverse:
        flip = reverse_flips_output and changes["reverse"]
    return Layer(tuple(_override_cell(cell, changes) for cell in layer.cells), merge, flip)


def _override_cell(cell: Cell, changes: Mapping[str, Any]) -> Cell:
    if cell.projection is None:
        changes = {key: value for key, value in changes.items() if not key.startswith("proj_")}
    return replace(cell, **changes) if changes else cell


def _select_keys(values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}
