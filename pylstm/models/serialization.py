"""Converts a graph to and from the plain data in a pickled `Model`.

The keys of `STORED_TYPES` and the field names of those classes are a stored format. Renaming or removing one requires
a new `Model._serialized_version`, with a migration in `Model._from_fields`. A new field with a default does not.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from pylstm.models import graph, text
from pylstm.models.operations import attention, elementwise, linear, recurrence, shapes, windows
from pylstm.models.time_distributed import TimeDistributed

STORED_TYPES: dict[str, Any] = {
    "graph": graph.Graph,
    "input": graph.InputSpec,
    "output": graph.OutputSpec,
    "node": graph.Node,
    "text_vectorizer": text.TextVectorizer,
    "attention": attention.Attention,
    "activation": elementwise.Activation,
    "elementwise": elementwise.Elementwise,
    "prelu": elementwise.PReLU,
    "rescale": elementwise.Rescale,
    "softmax": elementwise.Softmax,
    "standardize": elementwise.Standardize,
    "dense": linear.Dense,
    "dot": linear.Dot,
    "embedding": linear.Embedding,
    "recurrence": recurrence.Recurrence,
    "concatenate": shapes.Concatenate,
    "pad": shapes.Pad,
    "reduce": shapes.Reduce,
    "repeat": shapes.Repeat,
    "reshape": shapes.Reshape,
    "slice": shapes.Slice,
    "transpose": shapes.Transpose,
    "time_distributed": TimeDistributed,
    "convolution": windows.Convolution,
    "pooling": windows.Pooling,
    "window": windows.Window,
}
_TYPE_NAMES = {stored_type: name for name, stored_type in STORED_TYPES.items()}


def encode_value(value: Any) -> Any:
    """An instance of a stored type becomes {"type": name, "fields": {...}}, and a dict becomes {"items": {...}}."""
    if isinstance(value, graph.LayerSummary):
        return {"layer": tuple(value)}
    if isinstance(value, tuple):
        return tuple(map(encode_value, value))
    if type(value) in _TYPE_NAMES:
        encoded = {field.name: encode_value(getattr(value, field.name)) for field in fields(value)}
        return {"type": _TYPE_NAMES[type(value)], "fields": encoded}
    return {"items": value} if isinstance(value, dict) else value


def decode_value(value: Any) -> Any:
    match value:
        case tuple():
            return tuple(map(decode_value, value))
        case {"layer": summary}:
            return graph.LayerSummary(*summary)
        case {"type": type_name, "fields": encoded}:
            return STORED_TYPES[type_name](**{name: decode_value(item) for name, item in encoded.items()})
        case {"items": items}:
            return items
    return value
