"""The calls of a Functional model, in the order in which Keras executes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pylstm.errors import FormatError
from pylstm.formats.keras.calls import Call, LayerOutput, decode_value, iter_layer_outputs
from pylstm.formats.keras.tree import LayerNode
from pylstm.models.keras import versions

type CallKey = tuple[str, int]  # a layer's name, and an index into its `calls`


class Connectivity:
    def __init__(self, model: LayerNode) -> None:
        if not model.outputs:
            raise FormatError(f"Model {model.name!r} does not record how its layers are connected.")
        self.layers = {layer.name: layer for layer in model.layers}
        self.input_structure = decode_value(model.config["input_layers"])
        outputs = decode_value(model.config["output_layers"])
        self.output_structure = map_structure(self._renumber_output, LayerOutput, outputs)
        self._call_numbers: dict[str, set[int]] = defaultdict(set)
        references = [item for layer in model.layers for call in layer.calls for item in _get_references(call)]
        for reference in (*references, *flatten_structure(self.output_structure)):
            self._call_numbers[reference.layer_name].add(reference.call_index)
        self._first_numbers = {name: min(numbers) for name, numbers in self._call_numbers.items()}

    def resolve_call(self, reference: LayerOutput) -> CallKey:
        """Keras 2 numbers the calls of most nested models from 1. Every recorded call is referenced at least once."""
        name = reference.layer_name
        if name not in self.layers:
            raise FormatError(f"The configuration refers to layer {name!r}, which it does not define.")
        if (call_count := len(self.layers[name].calls)) <= 1:
            return name, 0
        numbers, first = self._call_numbers[name], self._first_numbers[name]
        if len(numbers) != call_count or not 0 <= reference.call_index - first < call_count:
            raise FormatError(f"Layer {name!r} has {call_count} calls, but is referenced as calls {sorted(numbers)}.")
        return name, reference.call_index - first

    def sort_calls(self) -> list[CallKey]:
        """Return the calls by decreasing depth, with Keras's order of ties, since a call may clear a tensor's mask."""
        depths: dict[CallKey, int] = {}
        layer_depths: dict[str, int] = defaultdict(int)
        for key in reversed(self._get_postorder()):
            depths[key] = layer_depths[key[0]] = max(depths.get(key, 0), layer_depths[key[0]])
            for parent in self._get_parents(key):
                depths[parent] = max(depths.get(parent, 0), depths[key] + 1)
        return sorted((key for key in depths if self.layers[key[0]].calls), key=lambda key: -depths[key])

    def _get_postorder(self) -> list[CallKey]:
        is_finished: dict[CallKey, bool] = {}
        order, stack = [], [(self.resolve_call(item), False) for item in flatten_structure(self.output_structure)][::-1]
        while stack:
            key, is_expanded = stack.pop()
            if is_expanded:
                is_finished[key] = True
                order.append(key)
            elif key not in is_finished:
                is_finished[key] = False
                stack += [(key, True), *((parent, False) for parent in reversed(self._get_parents(key)))]
            elif not is_finished[key]:
                raise FormatError(f"Layer {key[0]!r} depends on its own output.")
        return order

    def _get_parents(self, key: CallKey) -> list[CallKey]:
        calls = self.layers[key[0]].calls
        return [self.resolve_call(reference) for reference in _get_references(calls[key[1]])] if calls else []

    def _renumber_output(self, reference: LayerOutput) -> LayerOutput:
        """Keras 3 numbers a nested Functional model's calls from 1 in "output_layers", and from 0 elsewhere."""
        layer = self.layers.get(reference.layer_name)
        if layer and layer.class_name == "Functional" and layer.version >= versions.KERAS_3:
            return reference._replace(call_index=reference.call_index - 1)
        return reference


def map_structure[T](function: Callable[[T], Any], leaf_type: type[T], value: Any) -> Any:
    """Apply `function` to each leaf of `leaf_type` in nested lists and dicts."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, dict):
        return {key: map_structure(function, leaf_type, item) for key, item in value.items()}
    return [map_structure(function, leaf_type, item) for item in value] if isinstance(value, list) else value


def flatten_structure(value: Any) -> list[Any]:
    """Return the leaves of nested lists and dicts in Keras's order, which sorts a dict by key."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return [leaf for item in value for leaf in flatten_structure(item)] if isinstance(value, list) else [value]


def _get_references(call: Call) -> list[LayerOutput]:
    return list(iter_layer_outputs(flatten_structure([call.first_argument, dict(call.arguments)])))
