"""Opens pickles of `Model` from pylstm 0.2.0, which store a `Chain` of operations by module, class and field name.

Those modules no longer exist. Each is replaced by a stub whose classes only record what the pickle stores.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, Self

import numpy as np

from pylstm.models.builder import GraphBuilder, Tensor, mark_token_inputs
from pylstm.models.graph import Graph, InputSpec, LayerSummary
from pylstm.models.operations import elementwise, linear, shapes, windows
from pylstm.models.operations.base import Operation
from pylstm.models.operations.recurrence import Recurrence
from pylstm.models.time_distributed import TimeDistributed

LEGACY_CLASSES = {
    "chain": ("Chain", "LayerSummary"),
    "elementwise": ("Function", "PReLU", "Rescale", "Softmax", "Standardize"),
    "linear": ("Dense", "EachStep", "Embedding", "Masking", "Repeat", "Reshape"),
    "recurrence": ("Recurrence",),
    "windows": ("Convolution", "GlobalPooling", "Pooling", "Window"),
}


class LegacyRecord:
    """Receives the fields of a dataclass as attributes, and those of a named tuple as `items`."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> Self:
        record = super().__new__(cls)
        record.items = items
        return record


for _module_name, _class_names in LEGACY_CLASSES.items():
    _module = sys.modules[f"pylstm.models.{_module_name}"] = ModuleType(f"pylstm.models.{_module_name}")
    vars(_module).update({name: type(name, (LegacyRecord,), {}) for name in _class_names})


def migrate_chain(chain: Any) -> Graph:
    layers = tuple(LayerSummary(*layer.items) for layer in chain.layers)
    inbound_names = tuple((name,) for name in ("x", *(layer.name for layer in layers)))[:-1]
    graph = _convert_chain(InputSpec("x", chain.input_shape, chain.input_dtype), chain.operations)
    return replace(mark_token_inputs(graph), layers=layers, inbound_names=inbound_names)


def _convert_chain(spec: InputSpec, records: Sequence[Any]) -> Graph:
    """An operation with `masked` set obeyed the latest mask of a Masking or an Embedding."""
    builder = GraphBuilder([spec])
    x, masks = builder.inputs[0], list[Any]()
    for record in records:
        name, class_name = record.name, type(record).__name__
        if class_name == "Masking":
            x = builder.add_masking(name, x, np.array(record.value))
            masks = [x.mask]
            continue
        if class_name == "Embedding":
            masks = [builder.to_boolean(x)]
        elif class_name == "Repeat":
            x = builder.add_slice(name, x, 1, None)
        x = builder.add_node(_convert_operation(record, x), x, *masks * getattr(record, "masked", False))[0]
    return builder.build_graph({"y": x})


def _convert_operation(old: Any, x: Tensor) -> Operation:
    def get_windows() -> tuple[windows.Window]:
        return (windows.Window(old.window.size, old.window.stride, old.window.padding, old.window.dilation),)

    converters = {
        "Function": lambda: elementwise.Activation(old.name, old.function, old.parameters),
        "PReLU": lambda: elementwise.PReLU(old.name, old.scale),
        "Rescale": lambda: elementwise.Rescale(old.name, old.scale, old.mean, old.shift),
        "Softmax": lambda: elementwise.Softmax(old.name, old.axes, old.log),
        "Standardize": lambda: elementwise.Standardize(old.name, old.axes, old.epsilon, old.centre),
        "Dense": lambda: linear.Dense(old.name, old.kernel, old.bias),
        "EachStep": lambda: TimeDistributed(old.name, _convert_chain(InputSpec("x", x.shape[1:]), old.operations)),
        "Embedding": lambda: linear.Embedding(old.name, old.table),
        "Repeat": lambda: shapes.Repeat(old.name, 1, old.count),
        "Reshape": lambda: shapes.Reshape(old.name, old.target),
        "Recurrence": lambda: Recurrence(
            old.name, old.layers, old.sequences, old.masked, old.zero_masked, old.stateful
        ),
        "Convolution": lambda: windows.Convolution(old.name, get_windows(), old.kernel, old.bias),
        "GlobalPooling": lambda: shapes.Reduce(old.name, "mean" if old.average else "max", (1,), old.keepdims),
        "Pooling": lambda: windows.Pooling(old.name, get_windows(), old.average),
    }
    return converters[type(old).__name__]()
