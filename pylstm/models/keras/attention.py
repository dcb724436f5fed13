"""Converters for the attention layers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pylstm.models.builder import Tensor
from pylstm.models.keras import versions
from pylstm.models.keras.layer_call import LayerCall, get_policy_dtype
from pylstm.models.keras.layers import Converter
from pylstm.models.operations.attention import Attention
from pylstm.models.operations.elementwise import Activation
from pylstm.models.operations.linear import Dense
from pylstm.models.operations.shapes import Reshape


def _convert_attention(call: LayerCall) -> list[Tensor]:
    """Convert an Attention or an AdditiveAttention, whose inputs are [query, value] or [query, value, key]."""
    query, value, *keys = call.get_inputs(2, 3)
    explicit_masks = call.get_mask_argument(position=2)
    query_mask, value_mask = explicit_masks[:2] if explicit_masks else (query.mask, value.mask)
    operation = Attention(
        call.name,
        **_get_score_fields(call, query.shape[-1]),
        is_causal=bool(call.get_argument("use_causal_mask") or call.get_option("causal")),
        mask_mode="zero" if call.version >= versions.ATTENTION_ZEROES_MASKED_WEIGHTS else "subtract",
        returns_weights=bool(call.get_argument("return_attention_scores")),
    )
    y, *weights = _add_attention(call, operation, [query, *(keys or [value]), value], [("key", value_mask)])
    y = call.builder.select_unmasked(call.name, query_mask, y, 0) if query_mask else y
    if versions.KERAS_3 <= call.version < versions.MASK_ARGUMENT_PROPAGATES:
        query_mask = query.mask if call.version >= versions.MERGE_UNITES_MASKS else None
    return [replace(y, mask=query_mask), *(call.builder.add_slice(call.name, item, 1, 0) for item in weights)]


def _get_score_fields(call: LayerCall, width: int) -> dict[str, Any]:
    is_additive = call.layer.class_name == "AdditiveAttention"
    if call.get_option("use_scale", is_additive):
        scale = call.get_weight("scale", *[width] * is_additive)
    else:
        scale = np.ones([width] * is_additive)
    if is_additive:
        return {"additive_weights": scale}
    if call.get_choice("score_mode", "dot", "concat") == "dot":
        return {"scale": float(scale)}
    return {"scale": float(scale), "additive_weights": np.full(width, call.get_weight("concat_score_weight"))}


def _convert_multi_head_attention(call: LayerCall) -> list[Tensor]:
    query, value, key = call.x, call.get_argument("value", 2), call.get_argument("key", 3)
    inputs = [query, value if key is None else key, value]
    if not all(isinstance(x, Tensor) and len(x.shape) == 2 for x in inputs):
        call.fail("is called on a tensor that is not (batch, steps, features)")
    call.get_choice("attention_axes", None, [1], [-2], 1, -2)
    for option in ("query_shape", "key_shape", "value_shape", "flash_attention"):
        call.get_option(option)
    heads, key_size = call.get_size("num_heads"), call.get_size("key_dim")
    value_size = call.get_size("value_dim", key_size)
    returns_weights = bool(call.get_argument("return_attention_scores"))
    operation = Attention(
        call.name,
        scale=1 / math.sqrt(key_size),
        head_count=heads,
        is_causal=bool(call.get_argument("use_causal_mask")),
        window=call.get_option("sliding_window") and call.get_size("sliding_window"),
        mask_mode=_get_multi_head_mask_mode(call, returns_weights),
        returns_weights=returns_weights,
    )
    projections = zip(("query", "key", "value"), inputs, (key_size, key_size, value_size), strict=True)
    projected = [_project_tensor(call, role, x, x.shape[-1:], (heads, size)) for role, x, size in projections]
    y, *weights = _add_attention(call, operation, projected, _get_multi_head_masks(call, *inputs))
    if call.get_option("use_gate"):
        gate = _project_tensor(call, "gate", query, query.shape[-1:], (heads, value_size))
        y = call.builder.add_elementwise(
            call.name, "multiply", y, call.apply_operation(Activation(call.name, "sigmoid", (0, 0)), gate)
        )
    output_shape = call.get_sizes("output_shape", np.size(call.get_option("output_shape")), query.shape[-1])
    y = _project_tensor(call, "output", y, (heads, value_size), output_shape)
    if len(output_shape) > 1:
        y = call.apply_operation(Reshape(call.name, (-1, *output_shape)), y)
    y.mask = query.mask
    if call.version >= versions.MULTI_HEAD_CLEARS_MASKS:
        for x in inputs:
            x.mask = None
    return [y, *weights]


def _get_multi_head_mask_mode(call: LayerCall, returns_weights: bool) -> str:
    if call.version >= versions.MULTI_HEAD_USES_FUSED_KERNEL and not (call.get_option("dropout") or returns_weights):
        return "replace"
    return "zero" if call.version >= versions.SOFTMAX_ZEROES_MASKED_ENTRIES else "subtract"


def _get_multi_head_masks(call: LayerCall, query: Tensor, key: Tensor, value: Tensor) -> list[tuple[str, Any]]:
    if call.version < versions.MULTI_HEAD_READS_MASKS and (query.mask or key.mask or value.mask):
        call.fail("receives a masked input in a model from before Keras 2.10")
    return [
        ("query", call.get_mask_argument("query_mask") or query.mask),
        ("key", call.get_mask_argument("value_mask") or value.mask),
        ("key", call.get_mask_argument("key_mask") or (key.mask if call.get_argument("key", 3) else None)),
        ("pair", call.get_mask_argument("attention_mask")),
    ]


def _project_tensor(call: LayerCall, role: str, x: Tensor, input_shape: Any, output_shape: Any) -> Tensor:
    layer = call.layer.sublayers[f"_{role}_dense"]
    kernel = call.get_weight("kernel", *input_shape, *output_shape, layer=layer)
    bias = call.get_weight("bias", *output_shape, layer=layer)
    return call.apply_operation(Dense(call.name, kernel.reshape(-1, bias.size), bias.reshape(-1)), x)


def _add_attention(
    call: LayerCall, operation: Attention, inputs: list[Tensor], masks: list[tuple[str, Any]]
) -> list[Tensor]:
    """`masks` has the kind of each mask, and the mask or None."""
    masks = [(kind, mask) for kind, mask in masks if mask]
    operation = replace(
        operation, mask_kinds=tuple(kind for kind, _ in masks), penalty_dtype=get_policy_dtype(call.layer)
    )
    return call.builder.add_node(operation, *map(call.builder.to_real, inputs), *(mask for _, mask in masks))


ATTENTION_LAYERS: dict[str, Converter] = {
    "Attention": _convert_attention,
    "AdditiveAttention": _convert_attention,
    "MultiHeadAttention": _convert_multi_head_attention,
}
