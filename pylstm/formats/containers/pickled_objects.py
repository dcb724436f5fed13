"""Collects the named tensors of a parsed pickle: in dictionaries, lists, modules and objects of any class."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.tensors import PADDLE_NAME_TABLE, Tensor, Tensors, find_invalid_weights
from pylstm.formats.containers import module_info, packed_params, pickled_arrays
from pylstm.formats.containers.module_info import ModuleInfo
from pylstm.formats.containers.unpickler import PickledDict, PickledList, PickledObject

_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")
_DUPLICATE_ATTRIBUTES = (
    "_flat_weights",
    "_flat_weight_refs",
    "_all_weights",
)  # an LSTM's second list of its own tensors
_PACKED = ("torch.ScriptObject", "__torch__.torch.classes.")
_SCRIPTED_HOOK = re.compile(r'__forward_(?:pre_)?hooks__ = \["(\w+)')
_KERAS_STATE = ("keras_version", "model_config", "model_weights")
_KERAS_LOADERS = (".deserialize_model_from_bytecode", ".unpack_keras_model")  # Keras 2.6 and later; SciKeras


class PickleContents(NamedTuple):
    tensors: Tensors
    files: dict[str, ByteRange]  # whole files inside it, by path. A pickled Keras model is its archive.
    keras_states: dict[str, PickledDict]  # or, from Keras 2.2 and 2.3, the tree of its .h5 file
    classes: list[str]  # of the outermost objects


def collect_contents(
    root: Any,
    limiter: limits.ResourceLimiter,
    rebuild: Callable[[PickledObject], Tensor | None],
    get_class_source: Callable[[str], str] = lambda name: "",
) -> PickleContents:
    """Each tensor is under its shortest name. Modules' names are joined by ".", and all others by "/".

    `rebuild` decodes torch tensors, and `get_class_source` returns the source of a TorchScript class.
    """
    tensors: Tensors = {}
    records: dict[str, PickledObject] = {"": root} if isinstance(root, PickledObject) else {}
    other_values: dict[str, Any] = {}
    visited, worklist = {id(root)}, deque([("", root, 0)])
    while worklist:
        name, value, depth = worklist.popleft()
        if depth > limits.MAX_DEPTH and tensors:  # the rest is an unrelated structure, such as a tokenizer's trie
            break
        limits.check_limit(depth, limits.MAX_DEPTH, "The depth of nesting")
        for path, child in _iterate_named_children(name, value, limiter):
            if tensor := _to_tensor(child, limiter, rebuild):
                tensors[path] = tensor
                limits.check_limit(len(tensors), limits.MAX_ITEMS, "The number of tensors")
            elif path.endswith(PADDLE_NAME_TABLE):
                tensors[path] = Tensor.make_unreadable("Paddle's name table is not a tensor.")
            elif id(child) not in visited:
                visited.add(id(child))
                worklist.append((path, child, depth + 1))
                if isinstance(child, PickledObject):
                    records[path] = child
                if not (_is_module(child) or _is_scripted(child)):
                    other_values[path] = child
    tensors |= find_invalid_weights(other_values, tensors)
    files = {path: file for path, record in records.items() if (file := _get_embedded_file(record, limiter))}
    classes = list(dict.fromkeys(record.name for record in records.values()))
    states = {path: record.state for path, record in records.items() if _has_state(record, _KERAS_STATE)}
    return PickleContents(
        module_info.attach_owners(tensors, lambda path: _describe_module(records.get(path), get_class_source)),
        files,
        states,
        classes,
    )


def _iterate_named_children(name: str, value: Any, limiter: limits.ResourceLimiter) -> Iterator[tuple[str, Any]]:
    for separator, key, child in _iterate_children(value):
        limiter.reserve_bytes(limits.OBJECT_BYTES + len(name) + len(key), "the names in the pickle")
        if isinstance(child, PickledObject | PickledDict | PickledList):
            path = f"{name}{separator * bool(name)}{key}"
            yield from (
                packed_params.unpack_tensors(path, child, _get_object_state) if _is_packed(child) else [(path, child)]
            )


def _iterate_children(value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, PickledDict):
        yield from (("/", key, child) for key, child in value.items())
    elif isinstance(value, PickledList):
        yield from (("/", str(k), child) for k, child in enumerate(value))
    elif _is_module(value):
        yield from (
            (".", key, child) for field in _MODULE_FIELDS for key, child in _iterate_items(value.state.get(field))
        )
        yield from ((".", key, child) for key, child in value.state.items() if _is_packed(child))
    elif _is_scripted(value):
        yield from ((".", key, child) for key, child in value.state.items() if key not in _DUPLICATE_ATTRIBUTES)
    elif isinstance(value, PickledObject):
        yield from (("/", key, child) for key, child in _iterate_items(value))
        for part in (value.items, value.state, value.args):
            yield from (
                _iterate_children(part)
                if isinstance(part, PickledDict | PickledList) and not _is_pair_list(value, part)
                else ()
            )


def _has_state(value: Any, keys: Sequence[str]) -> bool:
    return (
        isinstance(value, PickledObject)
        and isinstance(value.state, PickledDict)
        and all(key in value.state for key in keys)
    )


def _is_module(value: Any) -> bool:
    return _has_state(value, ("_parameters", "_modules"))


def _is_scripted(value: Any) -> bool:
    return (
        isinstance(value, PickledObject) and value.name.startswith("__torch__") and isinstance(value.state, PickledDict)
    )


def _is_packed(value: Any) -> bool:
    return isinstance(value, PickledObject) and value.name.startswith(_PACKED) and isinstance(value.state, PickledList)


def _get_object_state(value: Any) -> tuple[Sequence[Any], str]:
    if not _is_packed(value):  # a list, which TorchScript wraps in a call that gives its type
        return value.args[0] if isinstance(value, PickledObject) and value.args else value, ""
    return (value.state[0], value.state[1]) if value.name == _PACKED[0] else (value.state, value.name)


def _describe_module(record: Any, get_class_source: Callable[[str], str]) -> ModuleInfo | None:
    if _is_scripted(record):
        code = get_class_source(record.name)
        return module_info.describe_scripted_module(record.name, record.state, code, _SCRIPTED_HOOK.findall(code))
    if not _is_module(record):
        return None
    has_factory = record.args and isinstance(record.args[0], PickledObject)  # a function whose argument is the class
    class_record = record.args[0] if has_factory else record
    # A file does not show whether a subclass has a forward of its own.
    is_subclass = record.state.get("mode") in ("LSTM", "GRU") and not class_record.name.startswith("torch.")
    hooks = [hook.name for table in module_info.get_hook_tables(record.state) for _, hook in _iterate_items(table)]
    return ModuleInfo(class_record.name, record.state, is_subclass, hooks=hooks)


def _get_embedded_file(record: PickledObject, limiter: limits.ResourceLimiter) -> ByteRange | None:
    """Keras 3 pickles a BytesIO of its archive. Keras 2 passes a loader the bytes, or an array of them."""
    if record.name == "_io.BytesIO" and record.state:
        data = record.state[0]
    elif record.name.endswith(_KERAS_LOADERS) and record.args:
        data = record.args[0]
    else:
        return None
    data = (pickled_arrays.get_array_fields(data) or [data])[0]
    is_bytes = isinstance(data, ByteRange | bytes) or (
        isinstance(data, PickledObject) and data.name == "_codecs.encode"
    )
    return pickled_arrays.to_byte_range(data, limiter) if is_bytes else None


def _iterate_items(mapping: Any) -> Iterator[tuple[str, Any]]:
    """A dictionary's items. Python 2 gave an OrderedDict its items as an argument."""
    if isinstance(mapping, PickledDict):
        yield from mapping.items()
    elif isinstance(mapping, PickledObject):
        yield from (mapping.table or {}).items()
        if mapping.args and _is_pair_list(mapping, mapping.args):
            yield from ((str(key), value) for key, value in mapping.args[0])


def _is_pair_list(record: PickledObject, part: Any) -> bool:
    return record.name == "collections.OrderedDict" and part is record.args


def _to_tensor(
    value: Any, limiter: limits.ResourceLimiter, rebuild: Callable[[PickledObject], Tensor | None]
) -> Tensor | None:
    if isinstance(value, PickledList) and len(value) == 2 and isinstance(value[0], str):  # Paddle's (name, array)
        return pickled_arrays.to_tensor(value[1], limiter)
    is_call = isinstance(value, PickledObject) and value.args
    return pickled_arrays.to_tensor(value, limiter) or (rebuild(value) if is_call else None)
