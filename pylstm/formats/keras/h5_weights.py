"""Attaches the weights of a legacy .h5 file, which has one group per top-level layer, to a layer tree.

A group lists its tensors by variable name, such as `inner/lstm/lstm_cell/kernel:0`, trainable ones first. In a group
with several layers, neither names nor order are always reliable: TensorFlow 1 renamed duplicate scopes, and a frozen
layer moves to the end. Matching is by name if that covers every layer, and otherwise by order if all layers have the
same trainable flags.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pylstm.formats.common import limits
from pylstm.formats.common.tensor_reader import PrefixIndex
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.keras.tree import DIRECTION_ATTRIBUTES, LayerNode

_VARIABLE_NAME_PATTERN = re.compile(r"(?P<scope>.*/)?(?P<role>[^/]*?)(?P<number>_\d+)?(:0)?", re.DOTALL)
_STATISTIC_ROLES = ("mean", "moving_mean")  # a layer whose first weight is one of these has no trainable weights


class _LeafLayer(NamedTuple):
    """A layer that may own tensors."""

    node: LayerNode
    names: frozenset[str]  # the names that may occur in its variable names: its own and its ancestors'
    trainable: frozenset[bool]  # the trainable flags of the same layers


def attach_weights(root: LayerNode, tensors: Tensors, is_ordered: bool) -> None:
    """Each name in `tensors` is prefixed with its group's name."""
    index, positions = (
        PrefixIndex(tensors),
        {id(tensor): tensor_index for tensor_index, tensor in enumerate(tensors.values())},
    )
    for layer in root.layers:
        group = sorted(index.get_by_prefix(f"{layer.name}/").items(), key=lambda item: positions[id(item[1])])
        leaves, scopes = list(_iter_leaf_layers(layer, frozenset(), frozenset())), _group_by_scope(dict(group))
        limits.check_limit(len(leaves) * len(scopes), limits.MAX_ITEMS, "The layer count times the name scope count")
        if len(leaves) == 1 and len(scopes) == 1:
            matched = {leaves[0].node: next(iter(scopes.values()))}
        else:
            matched = _match_by_name(leaves, scopes) or (_match_by_order(leaves, scopes) if is_ordered else {})
        for node, layer_tensors in matched.items():
            node.tensors = layer_tensors


def _iter_leaf_layers(node: LayerNode, names: frozenset[str], trainable: frozenset[bool]) -> Iterator[_LeafLayer]:
    names, trainable = names | {node.name}, trainable | {bool(node.config.get("trainable", True))}
    if node.weight_roles or (node.weight_roles is None and not node.children):
        yield _LeafLayer(node, names, trainable)
    for key, sublayer in node.sublayers.items():
        # The variable names of a direction have a prefix, as in "forward_lstm".
        prefixed_names = {key.replace("layer", sublayer.name)} if key in DIRECTION_ATTRIBUTES else set()
        yield from _iter_leaf_layers(sublayer, names | prefixed_names, trainable)
    for layer in node.layers:
        yield from _iter_leaf_layers(layer, names, trainable)


def _group_by_scope(tensors: Tensors) -> dict[str, Tensors]:
    """Group tensors by name scope and then by role. `kernel_1` and `kernel` are in different scopes."""
    scopes: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = _VARIABLE_NAME_PATTERN.fullmatch(name)
        assert match
        scope_tensors = scopes[(match["scope"] or "") + (match["number"] or "")]
        scope_tensors[name if match["role"] in scope_tensors else match["role"]] = tensor
    return scopes


def _match_by_name(leaves: list[_LeafLayer], scopes: Mapping[str, Tensors]) -> dict[LayerNode, Tensors]:
    """Assign each scope to the layer with the highest name score. A shared layer is stored once."""
    candidates: dict[LayerNode, list[Tensors]] = defaultdict(list)
    for scope, tensors in scopes.items():
        path_components = set(scope.split("/"))
        scores = {
            leaf.node: _score_name_match(leaf, path_components)
            for leaf in leaves
            if _has_compatible_roles(leaf.node, tensors)
        }
        best_score = max(scores.values(), default=None)
        for node in (node for node, score in scores.items() if score == best_score):
            candidates[node].append(tensors)
    owners: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for node, candidate_scopes in candidates.items():
        for tensors in candidate_scopes:
            owners[id(tensors)].add((node.class_name, node.name))
    matched = {
        node: candidate_scopes[0]
        for node, candidate_scopes in candidates.items()
        if len(candidate_scopes) == 1 and len(owners[id(candidate_scopes[0])]) == 1
    }
    return matched if all(leaf.node in matched for leaf in leaves if leaf.node.weight_roles) else {}


def _score_name_match(leaf: _LeafLayer, path_components: set[str]) -> tuple[int, bool, bool]:
    """Ties prefer an implicit cell, which is named after its class, and then a layer that requires weights."""
    default_name = leaf.node.class_name.lower().replace("cell", "_cell")
    return (
        len(leaf.names & path_components),
        default_name.endswith("_cell") and default_name in path_components - leaf.names,
        bool(leaf.node.weight_roles),
    )


def _has_compatible_roles(node: LayerNode, tensors: Tensors) -> bool:
    return node.weight_roles is None or set(node.weight_roles) == tensors.keys()


def _match_by_order(leaves: list[_LeafLayer], scopes: Mapping[str, Tensors]) -> dict[LayerNode, Tensors]:
    """Match by position, as Keras does. Equal counts imply that layers of unknown classes have no tensors."""
    weighted_leaves = [leaf for leaf in leaves if leaf.node.weight_roles]
    if len(weighted_leaves) != len(scopes) or len({leaf.trainable for leaf in weighted_leaves}) > 1:
        return {}
    if weighted_leaves and all(weighted_leaves[0].trainable):
        weighted_leaves.sort(key=lambda leaf: (leaf.node.weight_roles or ("",))[0] in _STATISTIC_ROLES)
    matched = {leaf.node: tensors for leaf, tensors in zip(weighted_leaves, scopes.values(), strict=True)}
    return matched if all(_has_compatible_roles(node, tensors) for node, tensors in matched.items()) else {}
