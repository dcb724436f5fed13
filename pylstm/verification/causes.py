"""Common causes of a mismatch between two models with the same weights, each as a transformation of the layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, permutations
from typing import Any, NamedTuple

from pylstm import activations
from pylstm.cell import MERGE_MODES, Cell, Layer, reorder_gates
from pylstm.errors import InputError
from pylstm.weights import Weights

# The gate orders that frameworks store (ONNX, TensorFlow 1, fluid, Caffe), and their inverses. Only these are also
# tried in pairs with other causes.
STORED_ORDERS = ("iofg", "igfo", "gifo", "ifog", "igof", "fgio")
STORED_GRU_ORDER = "zrn"  # of ONNX and Keras. The permutation is its own inverse.


class Cause(NamedTuple):
    topic: str
    description: str
    transform: Callable[[Layer], Layer]
    is_common: bool = True


def find_cause(weights: Weights, agrees: Callable[[Weights], bool]) -> str | None:
    """The first cause, or else pair of causes, whose transformation gives weights that `agrees` accepts."""
    causes = [
        cause
        for list_causes in (
            _list_direction_causes,
            _list_forget_bias_causes,
            _list_reset_gate_causes,
            _list_activation_causes,
            _list_peephole_causes,
            _list_gate_order_causes,
        )
        for cause in list_causes(weights)
    ]
    pairs = [(a, b) for a, b in combinations((cause for cause in causes if cause.is_common), 2) if a.topic != b.topic]
    for chosen in [*zip(causes), *pairs]:
        try:
            layers = weights.layers
            for cause in chosen:
                layers = tuple(map(cause.transform, layers))
            if agrees(Weights(layers)):
                return "; and ".join(f"{cause.topic}: {cause.description}" for cause in chosen)
        except InputError:  # the transformation does not apply to this model
            continue
    return None


def _map_cells(changes: Callable[[Cell], dict[str, Any]]) -> Callable[[Layer], Layer]:
    return lambda layer: replace(layer, cells=tuple(replace(cell, **changes(cell)) for cell in layer.cells))


def _create_option_cause(topic: str, description: str, **options: Any) -> Cause:
    return Cause(topic, description, _map_cells(lambda cell: options))


def _list_gate_order_causes(weights: Weights) -> Iterator[Cause]:
    gates = weights.kind.gates

    def reorder_tensors(order: str, cell: Cell) -> dict[str, Any]:
        fused = {name: t for name, t in cell.tensors.items() if name in ("W", "R", "bias", "recurrent_bias")}
        return {name: reorder_gates(tensor, order, gates) for name, tensor in fused.items()}

    for order in list(map("".join, permutations(gates)))[1:]:
        description = f"the blocks that were read as {', '.join(gates)} are {', '.join(order)} (gates={order!r})"
        yield Cause(
            "gate order",
            description,
            _map_cells(partial(reorder_tensors, order)),
            order in (*STORED_ORDERS, STORED_GRU_ORDER),
        )


def _list_forget_bias_causes(weights: Weights) -> Iterator[Cause]:
    current = weights.cells[0].forget_bias
    for value in (
        dict.fromkeys((current + 1, current - 1, 0.0, 1.0)) if "forget_bias" in weights.kind.field_names else ()
    ):
        if value != current:
            yield _create_option_cause(
                "forget bias", f"expected {value:g}, got {current:g} (forget_bias={value:g})", forget_bias=value
            )


def _list_reset_gate_causes(weights: Weights) -> Iterator[Cause]:
    if "reset_after" in weights.kind.field_names:
        after = not weights.cells[0].reset_after
        description = f"expected {'after' if after else 'before'} the product with R (reset_after={after})"
        yield _create_option_cause("reset gate", description, reset_after=after)


def _list_activation_causes(weights: Weights) -> Iterator[Cause]:
    gate, candidate = weights.cells[0].gate_activation, weights.cells[0].activation
    for name in ("hard_sigmoid_0.2", "hard_sigmoid_1/6", "sigmoid"):
        if activations.parse_activation(name, "") != gate:
            topic = "hard-sigmoid slope" if gate.name == "hard_sigmoid" and name != "sigmoid" else "gate activation"
            yield _create_option_cause(
                topic, f"expected {name}, got {gate} (gate_activation={name!r})", gate_activation=name
            )
    for name in ("tanh", "relu"):
        if name != candidate.name:
            description = f"expected {name}, got {candidate} (activation={name!r})"
            yield _create_option_cause(
                "activation",
                description,
                **dict.fromkeys({"activation", "output_activation"} & weights.kind.field_names, name),
            )


def _list_peephole_causes(weights: Weights) -> Iterator[Cause]:
    def swap_peepholes(cell: Cell) -> dict[str, Any]:
        return {} if cell.peepholes is None else {"peepholes": cell.peepholes[[0, 2, 1]]}

    if any(cell.peepholes is not None for cell in weights.cells):
        yield Cause("peepholes", "stored as i, o, f, but read as i, f, o", _map_cells(swap_peepholes))
        yield _create_option_cause("peepholes", "the reference model has none", peepholes=None)


def _list_direction_causes(weights: Weights) -> Iterator[Cause]:
    def set_direction(reverse: bool, flip: bool, layer: Layer) -> Layer:
        return layer if layer.bidirectional else Layer((replace(layer.cells[0], reverse=reverse),), flip_output=flip)

    def swap_directions(layer: Layer) -> Layer:
        cells = [replace(cell, reverse=bool(k)) for k, cell in enumerate(layer.cells[::-1])]
        return replace(layer, cells=tuple(cells)) if layer.bidirectional else layer

    def set_merge(merge: str, layer: Layer) -> Layer:
        return replace(layer, merge=merge) if layer.merge != "concat" else layer

    unidirectional = {
        (layer.cells[0].reverse, layer.flip_output) for layer in weights.layers if not layer.bidirectional
    }
    for direction, description in {
        (False, False): "expected forward (reverse=False)",
        (True, False): "expected reverse, with y in the order of x (reverse=True)",
        (True, True): "expected reverse, with y in processing order, as with Keras's go_backwards",
    }.items():
        if unidirectional - {direction}:
            yield Cause("direction", description, partial(set_direction, *direction))
    if any(layer.bidirectional for layer in weights.layers):
        yield Cause("direction", "the forward and the reverse weights are swapped", swap_directions)
    for merge in MERGE_MODES[1:] if any(layer.merge != "concat" for layer in weights.layers) else ():
        yield Cause("merge", f"expected {merge} (merge={merge!r})", partial(set_merge, merge))
