"""Recovers the original modules from the graph of a `torch.export` program."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pylstm.formats.containers.module_info import BASE_MODULE_CLASS, ModuleInfo, find_traced_hooks

_OPERATOR = re.compile(r"\baten\.(?P<name>\w+)\.(?P<overload>\w+)")
_RECURRENT_OPERATORS = ("lstm", "gru", "lstm_cell", "gru_cell")
_UNKNOWN_HOOK = "(if any), which a decomposed graph does not distinguish,"


class _GraphCall(NamedTuple):
    operator: str
    batch_first: bool  # the last argument, which has that name in `aten.lstm.input` and `aten.gru.input`
    modules: list[tuple[str, str]]  # the path and the class of each module whose forward was running


def get_modules_from_json(text: bytes) -> defaultdict[str, ModuleInfo]:
    """The modules of a saved program, by path. `object_hook` also visits the nodes of subgraphs."""
    calls = []

    def record_call(item: dict[str, Any]) -> dict[str, Any]:
        if {"target", "inputs", "metadata"} <= item.keys():
            stack = re.findall(r",([^,;]*),([^,;]*)(?:;|$)", item["metadata"].get("nn_module_stack", ""))
            is_true = any(argument["arg"].get("as_bool") for argument in item["inputs"][-1:])
            calls.append(_GraphCall(item["target"], is_true, stack))
        return item

    json.loads(text, object_hook=record_call)
    return _group_by_module(calls)


def get_modules_from_graph(module: Any) -> defaultdict[str, ModuleInfo]:
    """The modules of a live `torch.fx.GraphModule`, by path."""
    return _group_by_module(_iterate_graph_calls(module))


def _iterate_graph_calls(module: Any) -> Iterator[_GraphCall]:
    for submodule in module.modules():
        for node in getattr(getattr(submodule, "graph", None), "nodes", ()):
            stack = (node.meta.get("nn_module_stack") or {}).values()
            module_stack = [(path, c if isinstance(c, str) else f"{c.__module__}.{c.__name__}") for path, c in stack]
            yield _GraphCall(str(node.target), any(argument is True for argument in node.args[-1:]), module_stack)


def _group_by_module(calls: Iterable[_GraphCall]) -> defaultdict[str, ModuleInfo]:
    """A decomposed recurrent operator does not record `batch_first`, so the default is False."""
    default_attributes = {"batch_first": False}
    modules = defaultdict[str, ModuleInfo](lambda: ModuleInfo(BASE_MODULE_CLASS, default_attributes))
    operators = defaultdict[str, list[str]](list)
    recurrent: dict[str, bool] = {}
    for call in calls:
        for path, name in call.modules:
            modules.setdefault(path, ModuleInfo(name, default_attributes, hooks=[_UNKNOWN_HOOK]))
        if call.modules and (match := _OPERATOR.search(call.operator)):
            operators[path := call.modules[-1][0]].append(match["name"])
            if match["name"] in _RECURRENT_OPERATORS:
                recurrent[path] = call.batch_first and match["overload"] == "input"
    for path, batch_first in recurrent.items():
        name, hooks = modules[path].name, find_traced_hooks(operators[path])
        modules[path] = ModuleInfo(name, {"batch_first": batch_first}, not name.startswith("torch."), hooks=hooks)
    return modules
