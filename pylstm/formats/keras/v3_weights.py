"""Attaches the weights of a .keras or .weights.h5 file, whose paths are class names and indices, to a layer tree.

    layers/lstm_1/cell/vars/0

The suffix after a class name differs between versions. Keras 2.13 counts each layer twice, and a layer already saved
in another model has no group, but may still consume an index. The invariant is that a class's groups, sorted by index,
correspond in order to its layers that were not saved earlier. They are matched only if the two counts are equal, and
if the layer names are equal too where the file stores them.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from pylstm.errors import FormatError
from pylstm.formats.common.tensor_reader import PrefixIndex, natural_sort_key
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.keras.tree import DIRECTION_ATTRIBUTES, LayerNode

type AssetReader = Callable[[str], bytes | None]  # returns the file at a path in the archive, if there is one


def attach_weights(
    root: LayerNode, tensors: Tensors, groups: Iterable[str], names: Mapping[str, str], read_asset: AssetReader
) -> None:
    """`groups` has the path of every group, and `names` maps a path to its stored layer name, if any."""
    _GroupMatcher(tensors, groups, names, read_asset).visit_layer(root, "")


class _GroupMatcher:
    def __init__(
        self, tensors: Tensors, groups: Iterable[str], names: Mapping[str, str], read_asset: AssetReader
    ) -> None:
        self._index, self._groups, self._names, self._read_asset = PrefixIndex(tensors), set(groups), names, read_asset
        self._paths_by_class: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self._groups, key=natural_sort_key):
            self._paths_by_class[re.sub(r"_\d+$", "", path)].append(path)
        self._saved_layers: dict[tuple[str, str], list[LayerNode]] = defaultdict(list)  # by class and name

    def visit_layer(self, node: LayerNode, path: str) -> None:
        """Keras saves depth first, so earlier layers determine which descendants of `node` are stored under `path`."""
        prefix = f"{path}/" if path else ""
        if node.weight_roles is not None:
            node.tensors = self._get_layer_tensors(node, prefix)
        elif not node.children:
            node.tensors = self._index.get_by_prefix(prefix)
        if node.class_name == "TextVectorization":
            node.read_vocabulary = partial(self._read_vocabulary, path)
        for key, sublayer in node.sublayers.items():
            key = key if prefix + key in self._groups else key.lstrip("_")  # Keras 3 exposes some private attributes
            is_renamed = key in DIRECTION_ATTRIBUTES or sublayer.name == node.name
            self._attach_group(sublayer, prefix + key if is_renamed or self._has_name(prefix + key, sublayer) else None)
        container = prefix + ("cells" if node.class_name == "StackedRNNCells" else "layers")
        paths = self._match_paths(node.layers, container)
        for layer in node.layers:
            if layer in paths:
                self._attach_group(layer, paths[layer])
        if node.class_name == "Sequential" and node.version >= (3,):
            _check_no_omitted_call(node, paths)

    def _attach_group(self, node: LayerNode, path: str | None) -> None:
        """A layer without a group is shared with one that was saved earlier."""
        saved_layers = self._saved_layers[node.class_name, node.name]
        if path is not None and path in self._groups:
            self.visit_layer(node, path)
            saved_layers.append(node)
        elif len(saved_layers) == 1:
            for target, saved in zip(node.iter_descendants(), saved_layers[0].iter_descendants(), strict=False):
                target.tensors = saved.tensors if target.class_name == saved.class_name else None

    def _match_paths(self, layers: list[LayerNode], container: str) -> dict[LayerNode, str | None]:
        """Map each layer to its group path, or to None if it has no group. Unmatched layers are omitted."""
        classes: dict[str, list[LayerNode]] = defaultdict(list)
        repeated, visited = set(), set()
        for layer in layers:
            classes[_to_snake_case(layer.class_name)].append(layer)
            if self._saved_layers[layer.class_name, layer.name] or (layer.class_name, layer.name) in visited:
                repeated.add(layer)
            visited |= {(descendant.class_name, descendant.name) for descendant in layer.iter_descendants()}
        matched_paths: dict[LayerNode, str | None] = {}
        for class_name, class_layers in classes.items():
            paths = self._paths_by_class[f"{container}/{class_name}"]
            stored_layers = (
                class_layers
                if len(class_layers) == len(paths)
                else [layer for layer in class_layers if layer not in repeated]
            )
            if len(stored_layers) != len(paths):
                stored_names = {self._names.get(path) for path in paths}
                stored_layers = [layer for layer in class_layers if layer.name in stored_names]
            if len(stored_layers) == len(paths) and all(map(self._has_name, paths, stored_layers)):
                matched_paths |= dict.fromkeys(class_layers) | dict(zip(stored_layers, paths, strict=True))
        return matched_paths

    def _read_vocabulary(self, path: str) -> list[str]:
        """`str.splitlines` would also split at characters that tokens contain, such as U+0085."""
        data = self._read_asset(f"assets/{path}/vocabulary.txt")
        return re.split(r"\r?\n", data.decode()) if data else []

    def _has_name(self, path: str, node: LayerNode) -> bool:
        return self._names.get(path, node.name) == node.name

    def _get_layer_tensors(self, node: LayerNode, prefix: str) -> Tensors:
        roles_by_path = {f"vars/{index}": role for index, role in enumerate(node.weight_roles or ())}
        excluded_prefixes = ("seed_generator", *(f"{key}/" for key in node.sublayers))
        stored = self._index.get_by_prefix(prefix)
        return {
            roles_by_path.get(name, name): tensor
            for name, tensor in stored.items()
            if not name.startswith(excluded_prefixes)
        }


def _check_no_omitted_call(model: LayerNode, paths: Mapping[LayerNode, str | None]) -> None:
    """A Sequential's configuration lists a repeated layer once, but in Keras 3 each use consumes a group index."""
    class_counts = Counter[str]()
    for layer in model.layers:
        class_name, path = _to_snake_case(layer.class_name), paths.get(layer) or ""
        if (suffix := path.rpartition(f"/{class_name}_")[2]).isdigit() and int(suffix) > class_counts[class_name]:
            raise FormatError(
                f"The weights of layer {layer.name!r} are stored as {path!r}, which shows that Sequential "
                f"{model.name!r} uses a layer more than once. Its configuration does not record where. Pass the model "
                "in memory, or save it as a Functional model."
            )
        class_counts[class_name] += 1


def _to_snake_case(class_name: str) -> str:
    words = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.split(r"[.>]", class_name)[-1])
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", words).lower()
