"""What a model's calls of a recurrent layer add to it: a constant initial state, or assumptions to confirm."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common.entries import Assumption, ParsedLayers
from pylstm.formats.keras import calls, recurrent
from pylstm.formats.keras.calls import Call, LayerOutput
from pylstm.formats.keras.tree import LayerNode

_RUNTIME_ARGUMENTS = ("mask", "training")  # a recurrent layer's only other argument is its initial state


class CallContext(NamedTuple):
    """How a layer, or any of its ancestors, is called."""

    is_training: bool = False
    has_constant_mask: bool = False
    is_chained: bool = False  # one call's input is the output sequence of an earlier call
    wrapper: str | None = None  # the class of a custom wrapper, which may replace the wrapped layer's weights

    def add_calls(self, layer_calls: list[Call]) -> CallContext:
        masks = [call.arguments["mask"] for call in layer_calls if "mask" in call.arguments]
        return self._replace(
            is_training=self.is_training or any("training" in call.arguments for call in layer_calls),
            has_constant_mask=self.has_constant_mask or any(not any(calls.iter_layer_outputs(m)) for m in masks),
        )


def parse_called_layer(node: LayerNode, model: LayerNode | None, context: CallContext) -> ParsedLayers:
    parsed = recurrent.parse_layers(node)
    layers, assumptions = list(parsed.layers), {**parsed.assumed, **_get_context_assumptions(node, context)}
    states = [_get_initial_state(call) for call in node.calls]
    if any(not isinstance(tensor, LayerOutput) for state in states for tensor in state):
        if any(state != states[0] for state in states) or any(calls.iter_layer_outputs(states[0])):
            raise FormatError(
                f"initial_state of layer {node.name!r} is constant only in some tensors or in some calls."
            )
        dtype = layers[0].cells[0].R.dtype
        layers = recurrent.apply_initial_state(layers, [np.array(tensor, dtype) for tensor in states[0]])
    elif producers := _get_state_producers(model, {tensor.layer_name for state in states for tensor in state}):
        statement = f"the initial state, which the layer {producers[0]!r} computes, is passed to each call"
        assumptions["initial_state"] = Assumption(statement)
    return parsed._replace(layers=layers, assumed=assumptions)


def _get_context_assumptions(node: LayerNode, context: CallContext) -> dict[str, Assumption]:
    statements = {}
    rates = [
        cell.config.get(key) for cell in recurrent.get_cell_nodes(node) for key in ("dropout", "recurrent_dropout")
    ]
    if context.is_training and any(rates):
        statements["training"] = "dropout is disabled, although the model calls the layer with training=True"
    if context.has_constant_mask:
        statements["mask"] = "the constant mask, with which the model calls the layer, is passed as mask= to each call"
    if context.is_chained:
        statements["repeats"] = (
            "each layer is to run once, although the model applies it again to its own output (repeat the entry's "
            "name in name=[...] to stack it)"
        )
    if context.wrapper:
        statements["wrapper"] = f"the wrapper {context.wrapper!r} does not change the layer's weights or output"
    return {key: Assumption(statement) for key, statement in statements.items()}


def _get_initial_state(call: Call) -> list[Any]:
    """Return the state tensors, each a `LayerOutput` or a (B, H) nested list. Keras 2 lists them after the input."""
    state_arguments = [value for key, value in call.arguments.items() if key not in _RUNTIME_ARGUMENTS]
    return [*call.inputs[1:], *_iter_state_tensors(state_arguments)]


def _iter_state_tensors(value: Any) -> Iterator[Any]:
    is_list = isinstance(value, list)
    if not is_list or (value and isinstance(value[0], list) and value[0] and isinstance(value[0][0], int | float)):
        yield value
    else:
        for item in value:
            yield from _iter_state_tensors(item)


def _get_state_producers(model: LayerNode | None, names: set[str]) -> list[str]:
    """Any layer other than an input or a recurrent layer may hold a learned state, which the caller could omit."""
    producers = [layer for layer in model.layers if layer.name in names] if model and names else []
    return [layer.name for layer in producers if layer.class_name != "InputLayer" and not recurrent.is_recurrent(layer)]
