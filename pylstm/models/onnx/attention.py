"""Attention as MatMul and Softmax nodes. With one head, no value has a head axis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from pylstm.formats.onnx.builder import Symbol
from pylstm.models.operations.attention import MASK_PENALTY, Attention
from pylstm.models.operations.base import Shape


def add_attention(operation: Attention, inputs: Sequence[Symbol], shapes: Sequence[Shape]) -> list[Symbol]:
    graph, head_count = inputs[0].graph, operation.head_count
    query, key, value = (_split_heads(x, shape, head_count) for x, shape in zip(inputs[:3], shapes, strict=False))
    scores = _add_scores(operation, query, key)
    if mask := _combine_masks(operation, inputs, shapes):
        penalized = scores - MASK_PENALTY if operation.mask_mode == "subtract" else -MASK_PENALTY
        scores = graph.add_node("Where", mask, scores, penalized)
    weights = graph.add_node("Softmax", scores, axis=-1)
    if mask and operation.mask_mode == "zero":
        weights = graph.add_node("Where", mask, weights, 0)
    y = weights @ value
    if head_count > 1:
        y = y.transpose(0, 2, 1, 3).reshape(0, 0, shapes[2][1])
    return [y, weights if head_count > 1 else weights.unsqueeze(1)] if operation.returns_weights else [y]


def _split_heads(x: Symbol, shape: Shape, head_count: int) -> Symbol:
    """(B, T, heads * D) -> (B, heads, T, D)"""
    return x if head_count == 1 else x.reshape(0, 0, head_count, shape[1] // head_count).transpose(0, 2, 1, 3)


def _add_scores(operation: Attention, query: Symbol, key: Symbol) -> Symbol:
    def scale(x: Symbol) -> Symbol:
        return x if operation.scale == 1 else x * float(operation.scale)

    if operation.additive_weights is None:
        return scale(query @ (key.transpose(0, 2, 1) if operation.head_count == 1 else key.transpose(0, 1, 3, 2)))
    sums = scale(query).unsqueeze(-2) + scale(key).unsqueeze(-3)
    return (query.graph.add_node("Tanh", sums) @ operation.additive_weights.astype(np.float32)[:, None]).squeeze(-1)


def _combine_masks(operation: Attention, inputs: Sequence[Symbol], shapes: Sequence[Shape]) -> Symbol | None:
    """Return a mask that broadcasts to the scores, or None."""
    graph, factors = inputs[0].graph, []
    for kind, mask in zip(operation.mask_kinds, inputs[3:], strict=True):
        mask = mask if kind == "pair" else mask.unsqueeze(2 if kind == "query" else 1)
        factors.append(mask if operation.head_count == 1 else mask.unsqueeze(1))
    distance = inputs[0].get_indices(1, shapes[0][0]).unsqueeze(1) - inputs[1].get_indices(1, shapes[1][0])
    if operation.is_causal:
        factors.append(graph.add_node("Greater", distance, np.int64(-1)))
    if operation.window:
        factors.append(graph.add_node("Abs", distance) < np.int64(operation.window))
    return reduce(partial(graph.add_node, "And"), factors) if factors else None
