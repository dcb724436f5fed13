"""Dot-product and additive attention, with one or several heads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import TYPE_CHECKING, Any

import numpy as np

from pylstm.models.operations.base import (
    Context,
    Kernel,
    LengthAwareOperation,
    Shape,
    ShapeMismatchError,
    get_valid_steps,
    require_sequence,
    unify_shapes,
)
from pylstm.models.operations.shapes import Reduce
from pylstm.support.arrays import Array

if TYPE_CHECKING:
    from pylstm.models.backend import Backend

MASK_PENALTY = 1e9
_MASK_BROADCASTS: dict[str, Callable[[Array], Array]] = {  # to the layout of the scores, (B, heads, Tk, Tq)
    "query": lambda mask: mask[:, None, None],
    "key": lambda mask: mask[:, None, :, None],
    "pair": lambda mask: mask.swapaxes(1, 2)[:, None],
}


@dataclass(frozen=True, eq=False)
class Attention(LengthAwareOperation):
    """softmax(scores) @ value, for query (Tq, heads * D), key (Tk, heads * D) and value (Tk, heads * Dv).

    A score is scale * (q . k), or with `additive_weights`, sum(additive_weights * tanh(scale * (q + k))).
    The outputs are (Tq, heads * Dv) and, with `returns_weights`, the softmax as (heads, Tq, Tk).
    """

    scale: float = 1.0
    head_count: int = 1
    additive_weights: np.ndarray | None = None  # (D,)
    # One item per input after the value: a "query" mask is (Tq,), a "key" mask (Tk,), and a "pair" mask (Tq, Tk).
    mask_kinds: tuple[str, ...] = ()
    is_causal: bool = False
    window: int | None = None  # a query attends to the keys whose index differs from its own by less than this
    # This only matters for a query whose keys are all masked. "zero" gives it zero weights, "replace" replaces masked
    # scores by -MASK_PENALTY, and "subtract" subtracts MASK_PENALTY from them in `penalty_dtype`.
    mask_mode: str = "zero"
    penalty_dtype: str = "float32"
    returns_weights: bool = False

    def bind(self, backend: Backend) -> Kernel:
        xp, batched_matmul, compute_scores = backend.xp, backend.batched_matmul, self._bind_scores(backend)

        def run(context: Context, query: Array, key: Array, value: Array, *masks: Array) -> Any:
            (B, Tq), Tk, heads = query.shape[:2], key.shape[1], self.head_count
            scores = compute_scores(self._split_heads(query), self._split_heads(key)).reshape(B, heads, Tk, Tq)
            if (mask := self._combine_masks(xp, masks, Tq, Tk)) is not None:
                scores = xp.where(mask, scores, self._penalize_scores(scores))
            if (lengths := self.get_lengths(context, 1)) is not None:
                valid_keys = xp.asarray(get_valid_steps(lengths, Tk))[:, :, None]
                scores, value = xp.where(valid_keys[:, None], scores, -math.inf), xp.where(valid_keys, value, 0)
            scores -= scores.max(axis=2, keepdims=True)
            weights = xp.exp(scores, out=scores)
            weights *= 1 / weights.sum(axis=2, keepdims=True)
            if mask is not None and self.mask_mode == "zero":
                weights = xp.where(mask, weights, 0)
            y = batched_matmul(weights.reshape(B * heads, Tk, Tq).swapaxes(1, 2), self._split_heads(value))
            if heads > 1:
                y = y.reshape(B, heads, Tq, y.shape[2]).swapaxes(1, 2).reshape(B, Tq, value.shape[2])
            return [y, weights.swapaxes(2, 3)] if self.returns_weights else y

        compute_fused = self.bind_fused(backend, average=False)
        if compute_fused is None:
            return run
        return lambda context, *inputs: run(context, *inputs) if (y := compute_fused(context, *inputs)) is None else y

    def bind_fused(self, backend: Backend, average: bool) -> Kernel | None:
        """Return the CPU's single kernel for plain dot-product attention. That returns None for a padded batch."""
        kernels, head_count, scale = backend.cpu_kernels, self.head_count, self.scale
        has_options = self.mask_kinds or self.is_causal or self.window or self.returns_weights
        if kernels is None or has_options or self.additive_weights is not None:
            return None

        def compute_fused(context: Context, query: Array, key: Array, value: Array) -> Array:
            if (context.lengths and any(item is not None for item in context.lengths)) or not query.size * value.size:
                return None
            return kernels.compute_attention(query, key, value, head_count, scale, average)

        return compute_fused

    def infer_shapes(self, *shapes: Shape) -> list[Shape]:
        query, key, value, *masks = shapes
        for shape in (query, key, value):
            require_sequence(shape)
        unify_shapes(query[1:], key[1:])
        Tq, (Tk,) = query[0], unify_shapes(key[:1], value[:1])
        if Tk == 0:
            raise ShapeMismatchError("requires at least 1 step")
        for kind, mask in zip(self.mask_kinds, masks, strict=True):
            expected = {"query": (Tq,), "key": (Tk,), "pair": (Tq, Tk)}[kind]
            unify_shapes(expected, tuple(None if size == 1 else size for size in mask))
        return [(Tq, value[1]), *[(self.head_count, Tq, Tk)] * self.returns_weights]

    def mixes_steps(self, *shapes: Shape) -> bool:
        return True

    @property
    def supports_padding(self) -> bool:
        return not self.returns_weights and "pair" not in self.mask_kinds

    def count_temporary_elements(self, *shapes: Shape) -> int:
        (Tq, width), (Tk, _), (_, value_width) = shapes[:3]
        size = Tq * max(value_width, Tk * (self.head_count if self.additive_weights is None else width))
        return 4 * size  # the softmax passes over the scores several times, which is faster in smaller batches

    def _bind_scores(self, backend: Backend) -> Callable[[Array, Array], Array]:
        """The scores are (B * heads, Tk, Tq), because NumPy reduces a leading axis faster than a short last one."""
        xp, scale, batched_matmul = backend.xp, self.scale, backend.batched_matmul
        if self.additive_weights is None:
            return lambda query, key: batched_matmul(key, (query if scale == 1 else query * scale).swapaxes(1, 2))
        apply_weights = backend.pack_affine(self.additive_weights[:, None], np.zeros(1))

        def compute_additive_scores(query: Array, key: Array) -> Array:
            sums = (scale * query)[:, None] + (scale * key)[:, :, None]
            return apply_weights(xp.tanh(sums, out=sums))

        return compute_additive_scores

    def _split_heads(self, x: Array) -> Array:
        """(B, T, heads * D) -> (B * heads, T, D)"""
        if (heads := self.head_count) == 1:
            return x
        B, T, width = x.shape
        return x.reshape(B, T, heads, width // heads).swapaxes(1, 2).reshape(B * heads, T, width // heads)

    def _combine_masks(self, xp: Any, masks: tuple[Array, ...], Tq: int, Tk: int) -> Array:
        """Return a mask that broadcasts to (B, 1, Tk, Tq), or None."""
        factors = [_MASK_BROADCASTS[kind](mask) for kind, mask in zip(self.mask_kinds, masks, strict=True)]
        if self.is_causal or self.window:
            distance = np.arange(Tq) - np.arange(Tk)[:, None]
            is_visible = (distance >= 0) | (not self.is_causal)
            factors.append(xp.asarray(is_visible & (abs(distance) < (self.window or math.inf))))
        return reduce(and_, factors) if factors else None

    def _penalize_scores(self, scores: Array) -> Any:
        if self.mask_mode != "subtract":
            return -MASK_PENALTY
        return (scores.astype(self.penalty_dtype, copy=False) - MASK_PENALTY).astype(scores.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class AveragedAttention(LengthAwareOperation):
    """The mean of an attention's output steps. The CPU averages the weights instead, which saves a matrix product."""

    attention: Attention

    def bind(self, backend: Backend) -> Kernel:
        run_attention = replace(self.attention, step_sources=self.step_sources).bind(backend)
        run_mean = Reduce(self.name, "mean", (1,), step_sources=self.step_sources).bind(backend)
        compute_fused = self.attention.bind_fused(backend, average=True)

        def run(context: Context, *inputs: Array) -> Array:
            y = compute_fused(context, *inputs) if compute_fused else None
            return run_mean(context, run_attention(context, *inputs)) if y is None else y[:, 0]

        return run

    def infer_shape(self, *shapes: Shape) -> Shape:
        return self.attention.infer_shapes(*shapes)[0][1:]

    def keeps_steps(self, output_index: int) -> bool:
        return False
