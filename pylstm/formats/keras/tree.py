"""A Keras model as a tree of layers, each with its configuration, its calls and its tensors.

`parse_model` builds the tree from a configuration. One module per storage format then attaches the tensors:
`v3_weights` (.keras), `h5_weights` (.h5), `saved_model` and `in_memory`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.messages import format_names
from pylstm.formats.common.tensor_reader import TensorReader
from pylstm.formats.common.tensors import Tensor, Tensors
from pylstm.formats.keras import calls, roles
from pylstm.formats.keras.calls import Call, LayerOutput

type Version = tuple[int, ...]

TF_KERAS_2_2_4 = (2, 2, 4, 1)  # "2.2.4-tf", written by TensorFlow 1.13 to 2.1. Its defaults differ from Keras 2.2.4's.
KERAS_PACKAGES = ("keras", "tf_keras", "keras_core", "tensorflow")
MODEL_CLASSES = ("Sequential", "Functional", "Model")
DIRECTION_ATTRIBUTES = ("forward_layer", "backward_layer")


@dataclass(eq=False)
class LayerNode:
    """A layer, a cell or a model."""

    class_name: str  # A custom class is prefixed with its module, so that it never equals a built-in class name.
    name: str
    config: dict[str, Any]
    version: Version  # of Keras
    input_shape: Any = None  # a list with the batch axis first, if the layer records one
    sublayers: dict[str, LayerNode] = field(default_factory=dict)  # by attribute: "layer", "cell", "forward_layer", ...
    layers: list[LayerNode] = field(default_factory=list)  # a model's layers, or the cells of `StackedRNNCells`
    inputs: tuple[LayerOutput, ...] = ()  # a model's input layers; a Sequential may have none
    outputs: tuple[LayerOutput, ...] = ()
    calls: list[Call] = field(default_factory=list)  # its calls in the parent model
    tensors: Tensors | None = None  # by role; None if no stored tensors provably belong to this layer
    states: list[Tensor] = field(default_factory=list)  # the stored state of a stateful layer, if any
    read_vocabulary: Callable[[], list[str]] | None = None  # for a TextVectorization, if the source stores it

    @property
    def children(self) -> list[LayerNode]:
        return [*self.sublayers.values(), *self.layers]

    @property
    def weight_roles(self) -> tuple[str, ...] | None:
        """The required weights, in Keras's order. None for a class whose weights are unknown."""
        return roles.get_weight_roles(self.class_name, self.config)

    def iter_descendants(self) -> Iterator[LayerNode]:
        """Yield this node and all of its descendants in preorder."""
        yield self
        for child in self.children:
            yield from child.iter_descendants()

    def load_arrays(self) -> dict[str, np.ndarray]:
        """Load the tensors, which must be exactly those that the configuration requires."""
        if not self.weight_roles:
            return {}
        if self.tensors is None:
            raise FormatError(
                f"The tensors of layer {self.name!r} are missing, or cannot be distinguished from another layer's."
            )
        if extra := [name for name in self.tensors if name not in self.weight_roles]:
            raise FormatError(
                f"Layer {self.name!r} has tensors that a standard {self.class_name} does not: {format_names(extra)}. "
                "Ignoring them would change the output."
            )
        parts = TensorReader(self.tensors, f"{self.name}/")
        return {role: parts.read_tensor(role) for role in self.weight_roles if role != roles.SAMPLE_COUNT_ROLE}


def parse_version(text: str) -> Version:
    if text.startswith("0.1."):  # Keras Core, the preview of Keras 3. Keras 0.1 itself wrote no version.
        return (3,)
    return (*map(int, re.findall(r"\d+", text)[:3]), *[1] * text.endswith("-tf"))


def is_keras_module(module: Any) -> bool:
    return str(module).partition(".")[0] in KERAS_PACKAGES


def is_serialized_layer(value: Any) -> bool:
    """Return whether `value` is a serialized layer. Before Keras 2.2.3, a Sequential's configuration was a list."""
    if not isinstance(value, dict) or not isinstance(value.get("class_name"), str):
        return False
    config = value.get("config")
    return isinstance(config, dict) or (value["class_name"] == "Sequential" and isinstance(config, list))


def parse_model(serialized: dict[str, Any], version: Version) -> LayerNode:
    """Parse one {"class_name": ..., "config": ...} into a tree, without tensors."""
    return _parse_layer(serialized, version, 0, count(1))


def _parse_layer(serialized: dict[str, Any], version: Version, depth: int, layer_counter: Iterator[int]) -> LayerNode:
    limits.check_limit(depth, limits.MAX_DEPTH, "The depth of nesting")
    limits.check_limit(next(layer_counter), limits.MAX_NODES, "The number of layers")
    class_name, config, module = serialized["class_name"], serialized["config"], serialized.get("module", "keras")
    config = {"layers": config} if isinstance(config, list) else config
    name = str(config.get("name", serialized.get("name", "")))
    node = LayerNode(
        class_name if is_keras_module(module) else f"{module or 'custom'}.{class_name}", name, config, version
    )
    node.input_shape = _get_input_shape({**serialized, **(serialized.get("build_config") or {}), **config})
    node.sublayers = {
        key: _parse_layer(sublayer, version, depth + 1, layer_counter)
        for key, sublayer in _get_sublayer_configs(node).items()
    }
    serialized_layers = config.get("cells" if node.class_name == "StackedRNNCells" else "layers")
    if isinstance(serialized_layers, list) and all(map(is_serialized_layer, serialized_layers)):
        node.layers = [
            _parse_layer(serialized_layer, version, depth + 1, layer_counter) for serialized_layer in serialized_layers
        ]
        if node.class_name == "Sequential":
            _connect_sequential(node)
        elif node.class_name in MODEL_CLASSES and "output_layers" in config:
            _connect_functional(node, serialized_layers)
    return node


def _get_input_shape(config: dict[str, Any]) -> Any:
    keys = ("batch_shape", "batch_input_shape", "build_input_shape", "input_shape")
    return next((calls.decode_value(config[key]) for key in keys if config.get(key)), None)


def _get_sublayer_configs(node: LayerNode) -> dict[str, Any]:
    """Return the serialized sublayers by attribute, including those that the configuration leaves implicit."""
    config = node.config
    sublayers = {
        key: sublayer
        for key, sublayer in config.items()
        if is_serialized_layer(sublayer) and _is_sublayer(key, sublayer)
    }
    if "merge_mode" in config and "layer" in sublayers:
        forward = sublayers.pop("layer")
        backward_config = forward["config"] | {"go_backwards": not forward["config"].get("go_backwards")}
        return dict(
            zip(
                DIRECTION_ATTRIBUTES,
                (forward, sublayers.get("backward_layer") or forward | {"config": backward_config}),
                strict=True,
            )
        )
    if node.class_name in ("LSTM", "GRU", "SimpleRNN") or config.keys() >= {"return_sequences", "recurrent_activation"}:
        cell = {key: value for key, value in config.items() if key not in ("return_sequences", "stateful")}
        return {"cell": {"class_name": f"{node.class_name}Cell", "config": cell}}
    if node.class_name == "MultiHeadAttention":
        names = {"query": "query", "key": "key", "gate": "gate", "value": "value", "output": "attention_output"}
        options = {key: config.get(key, True) for key in ("use_bias", "trainable")}
        return {
            f"_{role}_dense": {"class_name": roles.PROJECTION_CLASS, "config": {"name": name, **options}}
            for role, name in names.items()
            if role != "gate" or config.get("use_gate")
        }
    return sublayers


def _is_sublayer(key: str, serialized: dict[str, Any]) -> bool:
    """An initializer or a dtype policy is serialized like a layer, but has no `trainable` flag."""
    is_model = serialized["class_name"] in MODEL_CLASSES
    return key in ("layer", "backward_layer", "cell") or is_model or "trainable" in serialized["config"]


def _connect_sequential(model: LayerNode) -> None:
    """The first layer's call has no inputs, unless there is an input layer."""
    previous: tuple[LayerOutput, ...] = ()
    for layer in model.layers:
        if layer.class_name == "InputLayer":
            model.inputs = (LayerOutput(layer.name),)
        else:
            layer.calls = [Call(previous)]
        previous = (LayerOutput(layer.name),)
    model.outputs = previous


def _connect_functional(model: LayerNode, serialized_layers: list[dict[str, Any]]) -> None:
    for layer, serialized_layer in zip(model.layers, serialized_layers, strict=True):
        layer.name = serialized_layer.get("name", layer.name)
        layer.calls = [calls.parse_call(call) for call in serialized_layer.get("inbound_nodes", ())]
    model.inputs, model.outputs = (
        tuple(calls.iter_layer_outputs(calls.decode_value(model.config[key])))
        for key in ("input_layers", "output_layers")
    )
