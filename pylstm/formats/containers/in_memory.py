"""Named tensors from objects in memory: mappings, and modules that have a state dict."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pylstm.formats.common import limits
from pylstm.formats.common.tensors import PADDLE_NAME_TABLE, Tensor, Tensors, find_invalid_weights
from pylstm.formats.containers import module_info, nested_lists, packed_params, torch_export
from pylstm.formats.containers.module_info import ModuleInfo
from pylstm.support.arrays import is_array, to_host

_PADDLE_WRAPPERS = ("paddle.nn.layer.rnn.RNN", "paddle.nn.layer.rnn.BiRNN")
_RECURRENT_CLASS_NAMES = ("LSTM", "GRU", "LSTMCell", "GRUCell")


def read_mapping(mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Tensors:
    limits.check_limit(depth, limits.MAX_DEPTH, "The depth of nesting")
    tensors: Tensors = {}
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if name.endswith(PADDLE_NAME_TABLE):
            tensors[name] = Tensor.make_unreadable("Paddle's name table is not a tensor.")
        elif isinstance(value, Mapping):
            tensors |= read_mapping(value, f"{name}/", depth + 1)
        elif type(value).__name__ == "ScriptObject":
            tensors |= read_mapping(dict(packed_params.unpack_tensors(name, value, _get_object_state)))
        elif is_array(value):
            tensors[name] = Tensor(tuple(value.shape), partial(_load_tensor, value, name))
            if type(value).__module__.partition(".")[0] == "paddle":
                tensors[PADDLE_NAME_TABLE] = Tensor.make_unreadable("Paddle's name table is not a tensor.")
        elif isinstance(value, list) and (tensor := nested_lists.to_tensor(value)):
            tensors[name] = tensor
        elif hasattr(value, "state_dict") and hasattr(value, "named_modules"):
            tensors |= {f"{name}/{inner}": tensor for inner, tensor in read_module(value).items()}
    other_values = {f"{prefix}{key}": value for key, value in mapping.items() if f"{prefix}{key}" not in tensors}
    return tensors | find_invalid_weights(other_values, tensors)


def read_module(module: Any) -> Tensors:
    """A live module can evaluate any parametrization, which its state dict alone cannot."""
    if isinstance(module.state_dict, Mapping):  # an ExportedProgram
        tensors = read_mapping({**module.state_dict, **module.constants})
        return module_info.attach_owners(tensors, torch_export.get_modules_from_graph(module.graph_module).__getitem__)
    state, submodules = dict(module.state_dict()), _get_submodules(module)
    for path, submodule in submodules.items():
        prefix = f"{path}." if path else ""
        for name in getattr(submodule, "parametrizations", ()):
            if name.startswith(("weight_", "bias_")):
                state = {k: v for k, v in state.items() if not k.startswith(f"{prefix}parametrizations.{name}.")}
                state[prefix + name] = _evaluate_parametrization(submodule, name)
    return module_info.attach_owners(read_mapping(state), partial(_describe_path, submodules))


def _describe_path(submodules: Mapping[str, Any], path: str) -> ModuleInfo | None:
    """A `GraphModule` keeps the tensors of the modules that it has traced, and only its graph has their classes."""
    if path not in submodules:
        return None
    is_graph = type(submodules[""]).__module__.startswith(("torch.fx.", "torch.export."))
    was_traced = is_graph and (not path or _get_qualified_name(type(submodules[path])) == module_info.BASE_MODULE_CLASS)
    return (
        torch_export.get_modules_from_graph(submodules[""])[path] if was_traced else _describe_module(submodules, path)
    )


def _get_submodules(module: Any) -> dict[str, Any]:
    """Every submodule, under each of its paths."""
    if hasattr(module, "named_sublayers"):  # Paddle
        return dict(module.named_sublayers(include_self=True))
    return dict(module.named_modules(remove_duplicate=False)) if hasattr(module, "named_modules") else {}


def _load_tensor(tensor: Any, name: str) -> np.ndarray:
    return to_host(tensor.dequantize() if getattr(tensor, "is_quantized", False) else tensor, name)


def _get_object_state(value: Any) -> tuple[Sequence[Any], str]:
    return (value, "") if isinstance(value, list) else value.__getstate__()


def _evaluate_parametrization(submodule: Any, name: str) -> Any:
    """A parametrized weight in eval mode. In training mode, spectral norm would update the module's buffers."""
    training_modes = {
        parametrization: parametrization.training for parametrization in submodule.parametrizations[name].modules()
    }
    try:
        submodule.parametrizations[name].eval()
        return getattr(submodule, name)
    finally:
        for parametrization, training in training_modes.items():
            parametrization.training = training


def _describe_module(submodules: Mapping[str, Any], path: str) -> ModuleInfo:
    submodule, parent = submodules[path], submodules.get(path.rpartition(".")[0], submodules[path])
    classes = list(type(submodule).__mro__)
    forward_classes = [base for base in classes if "forward" in vars(base)] or classes
    custom_classes = [base for base in forward_classes if not base.__module__.startswith("torch.")]
    is_subclass = bool(custom_classes) and any(
        b.__module__.startswith("torch.") and b.__name__ in _RECURRENT_CLASS_NAMES for b in classes
    )
    is_wrapper = is_subclass and bool(path) and all(_calls_forward(vars(base)["forward"]) for base in custom_classes)
    hooks = [
        _get_qualified_name(hook) for table in module_info.get_hook_tables(vars(submodule)) for hook in table.values()
    ]
    hooks += [f"{_get_qualified_name(base)}.__call__" for base in classes if _overrides_call(base)]
    # Paddle's nn.RNN stores the axis order for the cell inside it.
    attributes = (vars(parent) if _get_qualified_name(type(parent)) in _PADDLE_WRAPPERS else {}) | vars(submodule)
    return ModuleInfo(_get_qualified_name(forward_classes[0]), attributes, is_subclass, is_wrapper, hooks)


def _overrides_call(base: type) -> bool:
    return "__call__" in vars(base) and not base.__module__.startswith(("torch.", "paddle."))


def _calls_forward(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "forward" in code.co_names


def _get_qualified_name(value: Any) -> str:
    """The name of a class or a function, or else of the object's class."""
    named = value if hasattr(value, "__name__") else type(value)
    return f"{named.__module__}.{named.__name__}"
