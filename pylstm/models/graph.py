"""`Graph`: a whole model, independent of any device and of Keras."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pylstm.models.operations.base import Operation, Shape, ShapeMismatchError
from pylstm.models.operations.recurrence import Recurrence
from pylstm.models.text import TextVectorizer

_EXAMPLE_LENGTHS = range(12, 10_000)


class LayerSummary(NamedTuple):
    name: str
    kind: str  # its class in Keras
    output_shape: Shape | list[Shape]  # a list if it has several outputs


@dataclass(frozen=True, eq=False)
class InputSpec:
    name: str
    shape: Shape  # of one sample, as the caller passes it
    dtype: str = "float32"  # as Keras records it: a NumPy name, or "string"
    token_count: int = 0  # positive if the input is only used as token ids, which then stay integers
    enforces_length: bool = False  # `predict` rejects a dense batch with another number of steps than `shape` has
    vectorizer: TextVectorizer | None = None  # converts strings, on the host

    @property
    def value_shape(self) -> Shape:
        """The shape that the nodes receive."""
        return self.vectorizer.output_shape if self.vectorizer else self.shape

    @property
    def has_time(self) -> bool:
        """Whether axis 0 of `value_shape` counts the steps of a sequence."""
        shape = self.value_shape
        return len(shape) > 1 or shape == (None,) or bool(shape and self.token_count)


@dataclass(frozen=True, eq=False)
class OutputSpec:
    name: str
    value: int


@dataclass(frozen=True, eq=False)
class Node:
    """One application of an operation. Values are numbered: first the graph's inputs, then the nodes' outputs."""

    operation: Operation
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # consecutive

    def infer_shapes(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        """Raise a `ShapeMismatchError` that names the layer."""
        try:
            return self.operation.infer_shapes(*input_shapes)
        except ShapeMismatchError as error:
            shapes = " and ".join(map(str, input_shapes))
            raise ShapeMismatchError(f"layer {self.operation.name!r} {error}, but got samples of {shapes}") from None


@dataclass(frozen=True, eq=False)
class Graph:
    """A mask is a boolean value like any other, which the nodes that obey it take as an input."""

    inputs: tuple[InputSpec, ...]
    nodes: tuple[Node, ...]  # in topological order
    outputs: tuple[OutputSpec, ...]
    output_structure: Any = 0  # the result of `predict`: nested lists and dicts of indices into `outputs`
    dtype: str = "float32"  # or "float64", if the source computes in it
    requires_input_names: bool = False  # the inputs have no defined order, so a list of them is ambiguous
    layers: tuple[LayerSummary, ...] = ()  # each call in the source, including those that are no-ops at inference
    inbound_names: tuple[tuple[str, ...], ...] = ()  # for each item of `layers`, the layers or inputs that feed it

    @cached_property
    def shapes(self) -> dict[int, Shape]:
        """The declared shape of every value."""
        return self.infer_shapes([spec.value_shape for spec in self.inputs])

    @property
    def output_shapes(self) -> list[Shape]:
        return [self.shapes[output.value] for output in self.outputs]

    @cached_property
    def example_shapes(self) -> list[Shape]:
        """A valid sample shape for each input, with a small length for each variable axis."""
        for length in _EXAMPLE_LENGTHS:
            shapes = [tuple(length if size is None else size for size in spec.value_shape) for spec in self.inputs]
            with suppress(ShapeMismatchError):
                self.infer_shapes(shapes)
                break
        return shapes

    @cached_property
    def recurrences(self) -> list[Recurrence]:
        return [node.operation for node in self.nodes if isinstance(node.operation, Recurrence)]

    @cached_property
    def stateful_layer(self) -> str | None:
        return next((recurrence.name for recurrence in self.recurrences if recurrence.is_stateful), None)

    def infer_shapes(self, input_shapes: Sequence[Shape]) -> dict[int, Shape]:
        """Return the shape of every value, or raise `ShapeMismatchError`."""
        shapes = dict(enumerate(input_shapes))
        for node in self.nodes:
            shapes.update(zip(node.outputs, node.infer_shapes([shapes[value] for value in node.inputs]), strict=True))
        return shapes

    def infer_output_shapes(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        shapes = self.infer_shapes(input_shapes)
        return [shapes[output.value] for output in self.outputs]

    def count_peak_elements(self, input_shapes: Sequence[Shape]) -> int:
        """Return the size of the largest array that one sample needs."""
        shapes = self.infer_shapes(input_shapes)
        sizes = (node.operation.count_temporary_elements(*map(shapes.__getitem__, node.inputs)) for node in self.nodes)
        return max([*map(math.prod, input_shapes), *sizes])

    def digest(self) -> str:
        """Return a hash of everything that determines the predictions."""
        digest = hashlib.sha256()
        for chunk in _iter_hash_chunks((self.inputs, self.nodes, self.outputs)):
            digest.update(chunk)
        return digest.hexdigest()


def _iter_hash_chunks(value: Any) -> Iterator[bytes]:
    if is_dataclass(value):
        value = type(value).__name__, *(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        yield from (b"(", *(chunk for item in value for chunk in _iter_hash_chunks(item)), b")")
    elif isinstance(value, np.ndarray):
        yield from (f"{value.dtype}{value.shape}".encode(), value.tobytes())
    else:
        yield f"{value!r},".encode()
