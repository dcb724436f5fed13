"""Converters for the merging layers, whose treatment of masks depends on the version of Keras."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from pylstm.models.builder import Tensor
from pylstm.models.keras import versions
from pylstm.models.keras.layer_call import LayerCall
from pylstm.models.keras.layers import Converter
from pylstm.models.operations.linear import Dot
from pylstm.models.operations.shapes import Concatenate, Reduce


def _convert_elementwise_merge(function: str, call: LayerCall) -> Tensor:
    original_inputs = call.get_inputs(*(2, 2) if function == "subtract" else ())
    call.check_not_integers(*original_inputs)
    rank, inputs = max(len(x.shape) for x in original_inputs), []
    for x in original_inputs:
        while len(x.shape) < rank:
            x = call.builder.add_slice(call.name, x, 1, None)
        inputs.append(x)
    if function in ("multiply", "maximum", "minimum") and call.version >= versions.MERGE_UNITES_MASKS:
        y = (
            _multiply_unmasked(call, inputs)
            if function == "multiply"
            else _select_unmasked_extremum(call, function, inputs)
        )
    else:
        y = reduce(partial(call.builder.add_elementwise, call.name, function), inputs)
    return replace(y, mask=_merge_masks(call, [x.mask for x in original_inputs]))


def _convert_average(call: LayerCall) -> Tensor:
    total = _convert_elementwise_merge("add", call)
    return replace(call.builder.add_elementwise(call.name, "divide", total, len(call.get_inputs())), mask=total.mask)


def _multiply_unmasked(call: LayerCall, inputs: Sequence[Tensor]) -> Tensor:
    """A masked step counts as 1, and a step that every input masks gives 0."""
    builder = call.builder
    factors = [builder.select_unmasked(call.name, x.mask, x, 1) if x.mask else x for x in inputs]
    y = reduce(partial(builder.add_elementwise, call.name, "multiply"), factors)
    mask = _merge_masks(call, [x.mask for x in inputs])
    return builder.select_unmasked(call.name, mask, y, 0) if mask else y


def _select_unmasked_extremum(call: LayerCall, function: str, inputs: Sequence[Tensor]) -> Tensor:
    """At a masked step, an operand is replaced by the other one."""
    builder, y, mask = call.builder, inputs[0], inputs[0].mask
    for x in inputs[1:]:
        operand = builder.select_unmasked(call.name, x.mask, x, y) if x.mask else x
        y = builder.select_unmasked(call.name, mask, y, operand) if mask else y
        y, mask = builder.add_elementwise(call.name, function, y, operand), _merge_masks(call, [mask, x.mask])
    return y


def _merge_masks(call: LayerCall, masks: Sequence[Tensor | None]) -> Tensor | None:
    """A mask that is true everywhere is equivalent to None."""
    present, is_union = [mask for mask in masks if mask], call.version >= versions.MERGE_UNITES_MASKS
    if not present or (call.version >= versions.KERAS_3 and not (is_union and all(masks))):
        return None
    if len({len(mask.shape) for mask in present}) > 1:
        return replace(present[0], error=call.describe_unsupported("merges masks of different ranks"))
    distinct = {(mask.value, mask.error): mask for mask in present}.values()
    return reduce(
        partial(call.builder.add_elementwise, call.name, "logical_or" if is_union else "logical_and"), distinct
    )


def _convert_concatenate(call: LayerCall) -> Tensor:
    inputs, builder = call.get_inputs(), call.builder
    rank, masks = len(inputs[0].shape), [x.mask for x in inputs]
    (axis,) = call.normalize_axes(call.get_option("axis", -1), rank)
    y = builder.add_rearrangement(Concatenate(call.name, axis), *inputs)
    if axis == rank:
        return replace(y, mask=_merge_masks(call, masks))
    if not any(masks) or versions.KERAS_3 <= call.version < versions.MERGE_UNITES_MASKS:
        return y
    masks = [x.mask or add_full_mask(call, builder.add_slice(call.name, x, rank, 0), True) for x in inputs]
    return replace(y, mask=builder.add_rearrangement(Concatenate(call.name, axis), *masks))  # type: ignore[arg-type]


def add_full_mask(call: LayerCall, x: Tensor, value: bool) -> Tensor:
    """Return a boolean tensor of the shape of x that is `value` everywhere."""
    is_nonzero = call.builder.to_boolean(x)
    is_zero = call.builder.add_elementwise(call.name, "logical_not", is_nonzero)
    return call.builder.add_elementwise(call.name, "logical_or" if value else "logical_and", is_nonzero, is_zero)


def _convert_dot(call: LayerCall) -> Tensor:
    inputs, option = call.get_inputs(2, 2), call.get_option("axes")
    call.check_not_integers(*inputs)
    values = option if isinstance(option, list) else [option] * 2
    left, right = (call.normalize_axes([value], len(x.shape))[0] for value, x in zip(values, inputs, strict=True))
    if call.get_option("normalize"):
        inputs = [_normalize_vectors(call, x, axis) for x, axis in zip(inputs, (left, right), strict=True)]
    return call.builder.add_real(Dot(call.name, (left, right)), *inputs)


def _normalize_vectors(call: LayerCall, x: Tensor, axis: int) -> Tensor:
    apply: Any = partial(call.builder.add_elementwise, call.name)
    squared_norm = call.apply_operation(Reduce(call.name, "sum", (axis,), keepdims=True), apply("square", x))
    return apply(
        "divide", x, apply("maximum", apply("sqrt", squared_norm), 1e-7 if call.version >= versions.KERAS_3 else 1e-6)
    )


MERGING_LAYERS: dict[str, Converter] = {
    **{
        name: partial(_convert_elementwise_merge, name.lower())
        for name in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")
    },
    "Average": _convert_average,
    "Concatenate": _convert_concatenate,
    "Dot": _convert_dot,
}
