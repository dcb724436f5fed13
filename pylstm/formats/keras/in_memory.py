"""Reads an in-memory Keras layer or model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from inspect import unwrap
from typing import Any

import numpy as np

from pylstm.formats.common.entries import SourceItems, SourceTensors
from pylstm.formats.common.tensors import Tensor
from pylstm.formats.keras import roles, stacks, tree
from pylstm.formats.keras.tree import LayerNode


def is_keras_layer(source: Any) -> bool:
    return hasattr(source, "get_config") and hasattr(source, "_flatten_layers")


def find_entries(source: Any) -> SourceItems:
    packages = [base_class.__module__.partition(".")[0] for base_class in type(source).__mro__]
    package = next(name for name in packages if name in tree.KERAS_PACKAGES)
    version = "2" if package == "tensorflow" else getattr(sys.modules[package], "__version__", "2")
    weights = [weight for layer in source._flatten_layers() for weight in _get_direct_weights(layer)]
    tensors = {id(weight): _wrap_variable(weight) for weight in weights}

    @cache
    def parse_model() -> LayerNode:
        _attach_weights(
            model := tree.parse_model(_serialize_layer(source), tree.parse_version(version)), source, tensors
        )
        return model

    named_tensors = {getattr(weight, "path", weight.name): tensors[id(weight)] for weight in weights}
    yield SourceTensors(named_tensors, parse_keras_model=parse_model)
    yield from stacks.find_entries(parse_model(), {})


def _serialize_layer(layer: Any) -> dict[str, Any]:
    """Serialize `layer` as a file would. A custom layer may not implement `get_config`, so that is not called."""
    class_name, module, sublayers = type(layer).__name__, type(layer).__module__, _get_direct_sublayers(layer)
    config = {"name": layer.name}
    if any(hasattr(layer, attribute) for attribute in ("cell", "forward_layer", "recurrent_activation")):
        config = layer.get_config()
    elif is_keras_layer(getattr(layer, "layer", None)) and _is_wrapper(layer):
        config |= {"layer": _serialize_layer(layer.layer)}
    elif tree.is_keras_module(module) and class_name not in (*tree.MODEL_CLASSES, "Lambda"):
        config = layer.get_config()
    else:
        config |= {"layers": [_serialize_layer(sublayer) for sublayer in sublayers]}
        if tree.is_keras_module(module) and class_name == "Functional":
            with suppress(NotImplementedError):  # the connectivity then stays unknown
                serialized = {sublayer["config"]["name"]: sublayer for sublayer in config["layers"]}
                config = layer.get_config()
                config["layers"] = [sublayer | serialized.get(sublayer["name"], {}) for sublayer in config["layers"]]
    return {"class_name": class_name, "module": module, "config": config}


def _is_wrapper(layer: Any) -> bool:
    return any(base.__name__ == "Wrapper" and tree.is_keras_module(base.__module__) for base in type(layer).__mro__)


def _get_direct_sublayers(layer: Any) -> list[Any]:
    """Return the direct sublayers. A Sequential may call one twice, which its `layers` attribute does not show."""
    if type(layer).__name__ == "Sequential":
        if hasattr(layer, "_functional"):  # Keras 3
            return list(layer._layers)
        if by_depth := getattr(layer, "_nodes_by_depth", None):
            return [by_depth[depth][0].layer for depth in sorted(by_depth, reverse=True)]
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _attach_weights(node: LayerNode, layer: Any, tensors: dict[int, Tensor]) -> None:
    _mark_user_code(node, layer)
    attributes = {role: role for role in node.weight_roles or ()} | roles.ROLES_BY_ATTRIBUTE
    roles_by_id = {id(getattr(layer, attribute, None)): role for attribute, role in attributes.items()}
    node.tensors = {
        roles_by_id.get(id(weight), weight.name): tensors[id(weight)] for weight in _get_direct_weights(layer)
    }
    if node.weight_roles and not node.tensors:
        unbuilt = Tensor.make_unreadable(f"Layer {node.name!r} has no weights yet. Build it, or call it.")
        node.tensors = dict.fromkeys(node.weight_roles, unbuilt)
    if node.config.get("stateful") and "forward_layer" not in node.sublayers:
        node.states = [_wrap_variable(part) for part in _flatten_states(layer.states)]
    if node.class_name == "TextVectorization":
        node.read_vocabulary = lambda: list(map(str, layer.get_vocabulary()))
    for key, part in node.sublayers.items():
        if is_keras_layer(live_layer := getattr(layer, key, None)):
            _attach_weights(part, live_layer, tensors)
    live_layers = list(layer.cells) if node.class_name == "StackedRNNCells" else _get_direct_sublayers(layer)
    if "output_layers" in node.config:  # its configuration also lists operations, which are not layers
        by_name = {child.name: child for child in live_layers}
        live_layers = [by_name.get(child.name) for child in node.layers]
    for child, live_layer in zip(node.layers, live_layers, strict=False):
        if live_layer is not None:
            _attach_weights(child, live_layer, tensors)


def _mark_user_code(node: LayerNode, layer: Any) -> None:
    """Mark user code that the configuration serializes under a built-in name. Only the live object reveals it."""
    if "call" in vars(layer) and node.class_name not in tree.MODEL_CLASSES:
        call = unwrap(layer.call)
        if unwrap(getattr(call, "__func__", call)) is not unwrap(type(layer).call):
            node.class_name = f"{node.class_name} with a replaced call"
    for key in ("activation", "recurrent_activation"):
        if isinstance(name := node.config.get(key), str) and callable(function := getattr(layer, key, None)):
            module = getattr(function, "__module__", None)
            node.config = node.config | {key: {"class_name": "function", "module": module, "config": name}}


def _get_direct_weights(layer: Any) -> list[Any]:
    if hasattr(layer, "_trainable_weights"):  # Keras 2
        return [*layer._trainable_weights, *layer._non_trainable_weights]
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def _wrap_variable(variable: Any) -> Tensor:
    return Tensor(tuple(variable.shape), lambda: np.array(variable.numpy()))


def _flatten_states(states: Any) -> Iterator[Any]:
    if isinstance(states, list | tuple):
        for item in states:
            yield from _flatten_states(item)
    elif states is not None:
        yield states
