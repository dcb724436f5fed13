"""Parses the layer calls ("inbound_nodes") that connect a model's layers, in Keras 2 and Keras 3 syntax."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_CONSTANT_NAME = "_CONSTANT_VALUE"  # Keras 2 records a constant first argument as a reference to this layer


class LayerOutput(NamedTuple):
    """One output of one call of a layer in the same model."""

    layer_name: str
    output_index: int = 0
    call_index: int = 0


class Call(NamedTuple):
    """One call of a layer. `arguments` omits None values and training=False."""

    inputs: tuple[LayerOutput, ...]  # the tensors of the first argument
    # The remaining arguments, with a `LayerOutput` for each tensor and nested lists for a constant.
    arguments: Mapping[str, Any] = {}
    first_argument: Any = None  # with its nesting and its constants


def parse_call(inbound_node: Any) -> Call:
    """Parse one item of a layer's "inbound_nodes"."""
    if isinstance(inbound_node, dict) and inbound_node.keys() == {"args", "kwargs"}:  # Keras 3
        first_argument, *other_arguments = decode_value(inbound_node["args"]) or [None]
        arguments = {f"argument {position}": value for position, value in enumerate(other_arguments, 2)} | decode_value(
            inbound_node["kwargs"]
        )
    else:  # Keras 2 repeats the keyword arguments after each tensor of the first argument
        first_argument = decode_value(inbound_node)
        tensors = [inbound_node] if _is_tensor_reference(inbound_node) else inbound_node
        tensor: Any = next(iter(tensors.values() if isinstance(tensors, dict) else tensors), [])
        arguments = decode_value(tensor[3]) if _is_tensor_reference(tensor) and len(tensor) > 3 else {}
    explicit_arguments = {key: value for key, value in arguments.items() if not _is_default_argument(key, value)}
    return Call(tuple(iter_layer_outputs(first_argument)), explicit_arguments, first_argument)


def decode_value(value: Any) -> Any:
    """Return `value` with each tensor reference as a `LayerOutput`, and with tuples and constants as lists."""
    if _is_tensor_reference(value):
        return decode_value(value[2]) if value[0] == _CONSTANT_NAME else LayerOutput(value[0], value[2], value[1])
    if isinstance(value, list | tuple):
        return [decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_name") == "__keras_tensor__":
        return decode_value(value["config"]["keras_history"])
    if value.get("class_name") in ("__tuple__", "__tensor__", "__numpy__", "TensorShape"):
        return decode_value(value["items"] if "items" in value else value["config"]["value"])
    return {key: decode_value(item) for key, item in value.items()}


def iter_layer_outputs(value: Any) -> Iterator[LayerOutput]:
    """Yield every `LayerOutput` in a decoded value."""
    if isinstance(value, LayerOutput):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_layer_outputs(item)


def _is_tensor_reference(value: Any) -> bool:
    """Every Keras version serializes a tensor reference as [layer name, call index, output index, ...]."""
    if not isinstance(value, list | tuple) or [type(item) for item in value[:2]] != [str, int] or len(value) < 3:
        return False
    return type(value[2]) is int or value[0] == _CONSTANT_NAME


def _is_default_argument(key: str, value: Any) -> bool:
    if isinstance(value, list):  # one None mask per input
        return all(item is None for item in value)
    return value is None or (key == "training" and value is False)
