"""Reads a SavedModel directory through the layer configurations that Keras 2 stored in it, ignoring the graph.

The checkpoint records the object graph, so a layer's tensors are located by following attribute names.
"""

from __future__ import annotations

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.entries import SourceItems, SourceTensors
from pylstm.formats.common.tensors import Tensor
from pylstm.formats.containers import protobuf, tensorflow
from pylstm.formats.keras import recurrent, roles, stacks, tree
from pylstm.formats.keras.tree import LayerNode

# Field numbers, from TensorFlow's saved_model.proto, saved_object_graph.proto and saved_metadata.proto
_META_GRAPHS, _OBJECT_GRAPH, _NODES, _USER_OBJECT, _USER_METADATA = 2, 7, 1, 4, 3
_NODE_ID, _METADATA = 2, 5


def find_entries(path: Path, source_files: SourceFiles) -> SourceItems:
    """`path` is saved_model.pb."""
    checkpoint = tensorflow.Checkpoint(path.parent / "variables" / "variables.index", source_files)
    metadata = {object_id: json.loads(text) for object_id, text in _read_metadata(path, source_files) if text}
    layers = {object_id: layer for object_id, layer in metadata.items() if tree.is_serialized_layer(layer)}
    parse_model = cache(partial(_parse_model, checkpoint, metadata, layers)) if layers else None
    yield SourceTensors(checkpoint.tensors, not layers, parse_model)
    if parse_model:
        yield from stacks.find_entries(parse_model(), checkpoint.tensors)


def _parse_model(checkpoint: tensorflow.Checkpoint, metadata: dict[int, Any], layers: dict[int, Any]) -> LayerNode:
    root_metadata = metadata.get(0, {})
    version = tree.parse_version(root_metadata.get("keras_version", "2.4"))
    matcher = _ObjectMatcher(checkpoint.objects, metadata)
    model = tree.parse_model(layers.get(0, {"class_name": root_metadata.get("class_name", ""), "config": {}}), version)
    matcher.attach_weights(model, 0)
    for object_id, layer in layers.items():  # A subclassed model or layer has no configuration, but its sublayers do.
        if object_id not in matcher.visited_ids:
            matcher.attach_weights(node := tree.parse_model(layer, version), object_id)
            if any(map(recurrent.is_recurrent, node.iter_descendants())):
                model.sublayers[f"object {object_id}"] = node
    return model


def _read_metadata(path: Path, source_files: SourceFiles) -> list[tuple[int, str]]:
    """Return each object's ID and JSON. Before TensorFlow 2.5 these were stored in saved_model.pb."""
    if source_files.has_file(metadata_path := path.with_name("keras_metadata.pb")):
        nodes = protobuf.Message(source_files.open_file(metadata_path).read_metadata()).get_messages(_NODES)
        return [(node.get_integer(_NODE_ID), node.get_string(_METADATA)) for node in nodes]
    graphs = [
        graph
        for meta in _get_field_payloads(source_files.open_file(path), _META_GRAPHS)
        for graph in _get_field_payloads(meta, _OBJECT_GRAPH)
    ]
    nodes = protobuf.Message(graphs[0].read_metadata()).get_messages(_NODES) if graphs else []
    return [
        (object_id, node.get_message(_USER_OBJECT).get_string(_USER_METADATA)) for object_id, node in enumerate(nodes)
    ]


def _get_field_payloads(message: ByteRange, field_number: int) -> list[ByteRange]:
    return [field.payload for field in protobuf.iterate_fields(message) if field.number == field_number]


class _ObjectMatcher:
    def __init__(self, objects: list[tensorflow.TrackedObject], metadata: dict[int, Any]) -> None:
        self._objects, self._object_metadata = objects, metadata
        self.visited_ids: set[int] = set()

    def attach_weights(self, node: LayerNode, object_id: int) -> None:
        self.visited_ids.add(object_id)
        children = self._get_children(object_id)
        variables = {key: tensor for key, child in children.items() if (tensor := self._objects[child].tensor)}
        node.tensors = {roles.ROLES_BY_ATTRIBUTE.get(key, key): tensor for key, tensor in variables.items()}
        if node.config.get("stateful") and "forward_layer" not in node.sublayers:
            holder = children if "states" in children else self._get_children(children.get("keras_api"))
            node.states = self._get_variables(holder.get("states"))
        for key, sublayer in node.sublayers.items():
            if key in children:
                self.attach_weights(sublayer, children[key])
        if node.class_name == "StackedRNNCells":
            cells = self._get_children(children.get("cells"))
            child_ids = [cells.get(str(index)) for index in range(len(node.layers))]
        else:
            layer_ids = [child for key, child in children.items() if key.startswith("layer-")]
            by_name = {self._object_metadata.get(child, {}).get("name"): child for child in layer_ids}
            child_ids = [by_name.get(layer.name) for layer in node.layers]
        for layer, child in zip(node.layers, child_ids, strict=True):
            if child is not None:
                self.attach_weights(layer, child)

    def _get_children(self, object_id: int | None) -> dict[str, int]:
        return {} if object_id is None else self._objects[object_id].children

    def _get_variables(self, object_id: int | None) -> list[Tensor]:
        """Return the variables in a list object, which for stacked cells has one nested list per cell."""
        items = dict.fromkeys(self._get_children(object_id).values())
        tensors = (
            self._objects[variable_id].tensor
            for item in items
            for variable_id in self._get_children(item).values() or [item]
        )
        return [tensor for tensor in tensors if tensor]
