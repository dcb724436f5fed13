"""`Weights`, a stack of layers that is independent of framework and device, and its constructors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from pylstm import formats
from pylstm.activations import Activation
from pylstm.cell import Cell, Layer, check_layer_stack, reorder_gates
from pylstm.errors import InputError
from pylstm.kind import Kind, parse_standalone_kind
from pylstm.layers import LayerStack
from pylstm.serialization import Serializable
from pylstm.support.arrays import to_host

_GATE_SYNONYMS = {Kind.LSTM: str.maketrans("cj", "gg"), Kind.GRU: str.maketrans("uhc", "znn")}


@dataclass(frozen=True, eq=False, repr=False)
class Weights(LayerStack, Serializable):
    """An immutable stack of layers, in the dtype that it was stored in."""

    @classmethod
    def from_stack(cls, stack: LayerStack) -> Weights:
        """The weights of an entry from `inspect`, with its assumptions."""
        return cls(*(getattr(stack, field.name) for field in fields(LayerStack)))

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        check_layer_stack(self.layers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle of version 0.1 or 0.2, where `from_time_major=True` stood for `time_major=None`."""
        self.__dict__.update(state, time_major=None if state.pop("from_time_major", False) else False)

    def __repr__(self) -> str:
        layers = " | ".join(" + ".join(map(repr, layer.cells)) for layer in self.layers)
        return f"Weights({layers})"

    def save(self, path: str | os.PathLike[str], format: str | None = None, **options: Any) -> None:
        """Write a file atomically, in `format` or else in the format that the suffix of `path` implies."""
        formats.save(self, path, format, **options)

    def export(self, format: str) -> Any:
        """The arrays in another framework's layout: by name, or one flat array for "cudnn"."""
        return formats.export(self.layers, format)


def read(source: Any, name: str | Sequence[str] | None = None, **assume: Any) -> Weights:
    """Read an LSTM or a GRU from a path, bytes, an open file, a mapping of named arrays, or a framework's live model.

    `name` selects an entry: its exact name, a unique substring of it, or a list of names to stack.
    `assume` supplies options that the source does not store. If such an option affects the output, reading raises
    FormatError unless the caller passes one of them or `assume_defaults=True`.
    `time_major=True` or `False` sets the axis order of 3-D input for the calls that omit it.
    """
    return Weights.from_stack(formats.read(source, name=name, **assume))


def from_arrays(
    W: Any,
    R: Any,
    b: Any = None,
    gates: str | None = None,
    forget_bias: float = 0,
    reverse: bool = False,
    *,
    kind: str = "lstm",
    reset_after: bool = True,
    recurrent_bias: Any = None,
    peepholes: Any = None,
    projection: Any = None,
    gate_activation: str | Activation = "sigmoid",
    activation: str | Activation = "tanh",
    output_activation: str | Activation | None = None,
    proj_activation: str | Activation = "identity",
    gate_clip: float | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
    coupled: bool = False,
    flip_output: bool = False,
    initial_h: Any = None,
    initial_c: Any = None,
) -> Weights:
    """One direction of one layer. `pylstm.cell` has the equations.

    W is (4H, I), R is (4H, P), and `b` and `recurrent_bias` are (4H,), with row blocks in the order `gates`
    (the candidate is "g", "c" or "j"). `peepholes` is (3, H) or (3H,), always in the order i, f, o.
    `projection` is (P, H). `output_activation` is applied to the cell, and defaults to `activation`.

    With `kind="gru"` there are 3H rows, by default in the order "rzn" (the update gate is "z" or "u", and the
    candidate "n", "h" or "c"). `reset_after` is the form of torch and cuDNN.
    """
    kind = parse_standalone_kind(kind)
    order = kind.gates if gates is None else str(gates).lower().translate(_GATE_SYNONYMS[kind])
    if sorted(order) != sorted(kind.gates):
        raise InputError(f"gates must name {', '.join(kind.gates)} once each, in any order, but it is {gates!r}.")
    if output_activation is None:
        output_activation = activation if "output_activation" in kind.field_names else "tanh"
    if peepholes is not None:
        peepholes = to_host(peepholes, "peepholes")
        peepholes = peepholes.reshape(3, -1) if peepholes.ndim == 1 and not len(peepholes) % 3 else peepholes
    options: dict[str, Any] = {
        "gate_activation": gate_activation,
        "activation": activation,
        "output_activation": output_activation,
        "proj_activation": proj_activation,
        "gate_clip": gate_clip,
        "cell_clip": cell_clip,
        "proj_clip": proj_clip,
        "coupled": coupled,
        "reverse": reverse,
        "kind": kind,
        "reset_after": reset_after,
    }
    cell = Cell(W, R, b, recurrent_bias, peepholes, projection, initial_h, initial_c, forget_bias, **options)
    gate_fields = ("W", "R", "bias", "recurrent_bias")
    reordered: dict[str, Any] = {
        k: reorder_gates(tensor, order, kind.gates) for k, tensor in cell.tensors.items() if k in gate_fields
    }
    return Weights((Layer((replace(cell, **reordered),), flip_output=flip_output),))


def bidirectional(fw: Weights, bw: Weights, merge: str = "concat") -> Weights:
    """A bidirectional layer from two single cells. `bw` runs in reverse, regardless of its `reverse` option."""
    for name, part in (("fw", fw), ("bw", bw)):
        if not isinstance(part, Weights) or len(part.cells) != 1:
            raise InputError(f"{name} must be the Weights of one direction of one layer, but it is {part!r}.")
    if fw.cells[0].reverse:
        raise InputError("fw must run forward, but it has reverse=True.")
    layer = Layer((fw.cells[0], replace(bw.cells[0], reverse=True)), merge)
    return Weights.from_stack(LayerStack.from_parts([fw, bw], (layer,)))


def stack(*parts: Weights) -> Weights:
    """Concatenate the layers of `parts`, in execution order."""
    for k, part in enumerate(parts):
        if not isinstance(part, Weights):
            raise InputError(f"Each argument of stack must be Weights, but argument {k} is a {type(part).__name__}.")
    return Weights.from_stack(LayerStack.from_parts(parts))
