"""Random inputs that a whole model accepts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.models import Model
from pylstm.models.graph import Graph
from pylstm.models.operations.elementwise import Rescale
from pylstm.support.arrays import to_host

_TEXT_WORDS = 12


def create_example_inputs(
    model: Model, rng: np.random.Generator, batch_size: int, step_count: int | None = None
) -> list[np.ndarray]:
    """One array per input. A dynamic time axis has `step_count` steps, or a small number that the model accepts.

    Values are standard normal if the model gives finite outputs for those. A model that takes a logarithm or embeds a
    slice of its input gets uniform values, or else 0 and 1.
    """
    for sample_values in (rng.standard_normal, rng.random, partial(rng.integers, 0, 2)):
        inputs = _sample_inputs(model.graph, rng, sample_values, batch_size, step_count)
        with suppress(InputError), np.errstate(all="ignore"):
            if all(np.isfinite(to_host(y, "y")).all() for y in predict_from_zero_state(model, inputs)):
                break
    return inputs


def predict_from_zero_state(model: Model, inputs: Sequence[Any]) -> list[Any]:
    """`Model.predict_flat`, for a stateful model too."""
    return model.call_flat(inputs, None)[0] if model.graph.stateful_layer else model.predict_flat(inputs)


def _sample_inputs(
    graph: Graph, rng: np.random.Generator, sample_values: Callable[..., Any], batch_size: int, step_count: int | None
) -> list[np.ndarray]:
    inputs = []
    for index, (spec, shape) in enumerate(zip(graph.inputs, graph.example_shapes, strict=True)):
        if step_count and spec.value_shape[:1] == (None,):
            shape = (step_count, *shape[1:])
        if spec.vectorizer:
            words = rng.choice(np.array(spec.vectorizer.vocabulary, object), (batch_size, step_count or _TEXT_WORDS))
            x = np.array([" ".join(row) for row in words], object).reshape(batch_size, *(1 for _ in spec.shape))
        elif spec.token_count:
            x = rng.integers(spec.token_count, size=(batch_size, *shape)).astype(spec.dtype)
        else:
            x = _undo_normalization(graph, index, sample_values((batch_size, *shape))).astype(spec.dtype)
        inputs.append(x)
    return inputs


def _undo_normalization(graph: Graph, input_index: int, x: np.ndarray) -> np.ndarray:
    """Scale standard normal values to the range that the input's `Normalization` layer expects, if it has one."""
    for node in graph.nodes:
        operation = node.operation
        if node.inputs == (input_index,) and isinstance(operation, Rescale) and operation.mean is not None:
            return operation.mean + x / np.where(operation.scale == 0, 1, operation.scale)
    return x
