"""Information in a whole module, live or saved, that its state dict does not include."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pylstm.formats.common import torch_names
from pylstm.formats.common.tensors import OwnerModule, Tensors

BASE_MODULE_CLASS = "torch.nn.modules.module.Module"  # the class of a submodule after tracing
_STATE_DICT_HINT = (
    "If these are the tensors of a standard LSTM or GRU, pass the module's state_dict(), or read_tensors(file)."
)
_PACKED = re.compile(r"(?<![^./])(_all_weight_values\.|_packed_weight_)")  # the end of a quantized module's path
# The last arguments of torch.lstm and torch.gru: layers, dropout, training, bidirectional and batch_first.
_BATCH_FIRST_CALL = re.compile(r", \d+, [\d.e-]+, \w+, \w+, True(, dtype=.*)?\)$", re.MULTILINE)
_RECURRENT_CLASS = re.compile(r"paddle\..*|torch\..*(LSTM|GRU)(Cell)?")
_RECURRENT_MODULE_OPERATOR = re.compile(
    r"(quantized_|_thnn_fused_)?(lstm|gru)(_cell)?|_weight_norm|zeros|device|(sym_)?size|(un)?squeeze|(index_)?select"
)
# A trace decomposes a cell into these operators, some of them in place. Any further one is from a hook.
_CELL_OPERATORS = {
    "LSTMCell": "linear linear t t add add chunk sigmoid sigmoid sigmoid tanh tanh mul mul mul",
    "GRUCell": "linear linear t t chunk chunk add add add add sigmoid sigmoid tanh mul mul sub",
}
_OPERATOR_ALIASES = {"addmm": "linear", "matmul": "linear", "unsafe_chunk": "chunk"}
_HOOK_ATTRIBUTES = ("_forward_pre_hooks", "_forward_hooks")
_SUPPORTED_HOOKS = ("torch.nn.utils.", "pylstm.")  # weight norm and pruning store their inputs in the state dict
_TORCH_RNN_PACKAGE = "torch.nn.modules.rnn."


class ModuleInfo(NamedTuple):
    """One module, whether it is live, pickled, TorchScript or exported."""

    name: str  # of the class that defines its forward
    attributes: Mapping[str, Any]
    is_subclass: bool = False  # of a torch recurrent module, and it overrides or may override forward
    is_wrapper: bool = False  # that forward calls torch's, and the module is not the root of the source
    hooks: Iterable[str] = ()  # the qualified names of its forward hooks and pre-hooks


def describe_scripted_module(name: str, attributes: Mapping[str, Any], code: str, hooks: Iterable[str]) -> ModuleInfo:
    """TorchScript may keep batch_first only in its code. A trace on packed sequences does not keep it at all."""
    batch_first = attributes.get("batch_first") is True or bool(_BATCH_FIRST_CALL.search(code))
    if not re.search(r"^\s+if ", code, re.MULTILINE):  # only a trace has no branches
        cell_operators = Counter(_CELL_OPERATORS.get(name.rpartition(".")[2], "").split())
        for method in code.split("def "):  # one for each call of the module
            operators = Counter(_OPERATOR_ALIASES.get(op, op) for op in re.findall(r"\btorch\.(\w+?)_?\(", method))
            hooks = [*hooks, *find_traced_hooks(operators - cell_operators)]
    return ModuleInfo(name, {**attributes, "batch_first": batch_first}, hooks=hooks)


def find_traced_hooks(operators: Iterable[str]) -> list[str]:
    """A trace inlines hooks. They appear as operators that a recurrent module does not use."""
    return [f"with the operator {name}" for name in operators if not _RECURRENT_MODULE_OPERATOR.fullmatch(name)]


def attach_owners(tensors: Tensors, describe: Callable[[str], ModuleInfo | None]) -> Tensors:
    """Set `owner` on the tensors of recurrent modules. `describe` takes a module's path."""
    names_by_module = defaultdict(list)
    for name in tensors:
        if "_ih" in name or "_hh" in name:
            if stored := torch_names.parse_name(name):
                names_by_module[stored.prefix[:-1]].append(name)
            elif packed := _PACKED.search(name):
                names_by_module[name[: packed.start()][:-1]].append(name)
    result = dict(tensors)
    for path, names in names_by_module.items():
        if module := describe(path):
            owner = _make_owner(module, names)
            result |= {name: tensors[name]._replace(owner=owner) for name in names}
    return result


def get_hook_tables(attributes: Mapping[str, Any]) -> list[Any]:
    """The module's dictionaries of hooks."""
    return [attributes[key] for key in _HOOK_ATTRIBUTES if key in attributes]


def _make_owner(module: ModuleInfo, names: list[str]) -> OwnerModule:
    name, attributes = module.name.removeprefix("__torch__."), module.attributes
    if not (module.is_subclass or name.startswith(("torch.", "paddle."))):
        return OwnerModule(
            f"The module is a {name}, whose own forward may have other equations than torch's. {_STATE_DICT_HINT}"
        )
    hooks = [hook for hook in module.hooks if not hook.startswith(_SUPPORTED_HOOKS)]
    custom_code = f"the forward of its class, {name}," if module.is_subclass else None
    if not (module.is_subclass or _RECURRENT_CLASS.fullmatch(name)):
        custom_code = "the code that uses its tensors, which is not shown to be one of torch's recurrent modules,"
    if (hooks and not custom_code) or "forward" in attributes:
        custom_code = f"its hook {hooks[0]}" if hooks else "the forward that was set on it"
    batch_first, bidirectional = attributes.get("batch_first"), attributes.get("bidirectional")
    time_major = not batch_first if isinstance(batch_first, int) else attributes.get("time_major")  # torch's, Paddle's
    return OwnerModule(
        problem=_find_attribute_mismatch(names, attributes),
        is_standard=module.is_subclass or name.startswith(_TORCH_RNN_PACKAGE),
        custom_code=custom_code,
        custom_code_is_wrapper=module.is_wrapper and not hooks and "forward" not in attributes,
        time_major=bool(time_major) if isinstance(time_major, int) else None,
        bidirectional=bool(bidirectional) if isinstance(bidirectional, int) else None,
    )


def _find_attribute_mismatch(names: list[str], attributes: Mapping[str, Any]) -> str | None:
    """torch selects tensors by the module's attributes, so an edited attribute changes which ones it uses."""
    weights = [name.weight for name in map(torch_names.parse_name, names) if name and name.weight.layer is not None]
    for key, value in torch_names.infer_structure(weights).items() if weights else ():
        if isinstance(attribute := attributes.get(key), int) and type(value)(attribute) != value:
            return f"The module has {key}={attribute}, but its tensors imply {key}={value}. {_STATE_DICT_HINT}"
    return None
