"""Converters for the layers with one input and one output. `conversion` propagates their masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pylstm.formats.common import limits
from pylstm.formats.keras import activations, tree
from pylstm.models.builder import Tensor
from pylstm.models.keras import versions
from pylstm.models.keras.layer_call import LayerCall, get_policy_dtype
from pylstm.models.operations.activations import NON_CELL_FUNCTIONS
from pylstm.models.operations.base import ShapeMismatchError, require_sequence
from pylstm.models.operations.elementwise import Activation, PReLU, Softmax
from pylstm.models.operations.linear import Dense, Embedding
from pylstm.models.operations.shapes import Pad, Reduce, Repeat, Reshape, Transpose
from pylstm.models.operations.windows import Convolution, Pooling, Window

type Converter = Callable[[LayerCall], Tensor | list[Tensor]]

_MAX_GROUPED_WEIGHTS = 1 << 26  # a grouped convolution runs as a full one with zeros


def apply_activation(call: LayerCall, x: Tensor | None = None) -> Tensor:
    """Apply the option "activation" to x, by default the layer's input. "linear" returns x itself, as in Keras."""
    call.get_option("activation")
    value: Any = call.layer.config.get("activation")
    x, version = x or call.x, call.version
    if known := activations.resolve_activation(value, version):
        operation = Activation(call.name, known.name, (known.alpha, known.beta))
        return x if known.name == "identity" else call.apply_operation(operation, x)
    name = activations.resolve_function(value, version)
    if name in ("softmax", "log_softmax") and x.shape:
        return call.apply_operation(Softmax(call.name, (len(x.shape),), log=name == "log_softmax"), x)
    if name in NON_CELL_FUNCTIONS and (name != "sparsemax" or version >= versions.SPARSEMAX_SUMS_TO_ONE):
        return call.apply_operation(Activation(call.name, name), x)
    if tree.is_serialized_layer(value) and (layer := tree.parse_model(value, version)).class_name in _ACTIVATION_LAYERS:
        inner_call = LayerCall(replace(layer, name=call.name), replace(x, mask=None), {}, call.context)
        y = _ACTIVATION_LAYERS[layer.class_name](inner_call)
        inner_call.check_all_read()
        return y
    return call.fail(f"has as its activation {activations.describe_activation(value, version)}")


def _convert_relu(call: LayerCall) -> Tensor:
    slope, max_value = float(call.get_option("negative_slope", 0)), float(call.get_option("max_value", math.inf))
    parameters = slope, max_value, float(call.get_option("threshold", 0))
    if parameters == (0, math.inf, 0):
        return call.apply_operation(Activation(call.name, "relu", (0, 0)))
    return call.apply_operation(Activation(call.name, "general_relu", parameters))


def _convert_parametric_activation(function: str, keys: tuple[str, ...], call: LayerCall) -> Tensor:
    """`keys` are the parameter's names in different versions."""
    values = [value for key in keys if (value := call.get_option(key)) is not None]
    parameter = float(values[0] if values else call.reject_option(keys[0]))
    return call.apply_operation(Activation(call.name, function, (parameter, 0)))


def _convert_softmax(call: LayerCall) -> Tensor:
    if call.get_input_mask():
        call.fail("receives a mask that Keras would broadcast along the wrong axis")
    return call.apply_operation(Softmax(call.name, call.get_axes() or call.reject_option("axis")))


def _convert_prelu(call: LayerCall) -> Tensor:
    """Keras indexes the sample's shape by axis - 1, so -1 shares the last axis but one. The stored shape shows that."""
    call.get_option("shared_axes")
    alpha = call.get_weights()["alpha"]
    if alpha.ndim != len(call.shape):
        raise ShapeMismatchError(f"layer {call.name!r} has weights of shape {alpha.shape} for samples of {call.shape}")
    return call.apply_operation(PReLU(call.name, alpha))


def _convert_dense(call: LayerCall) -> Tensor:
    units = call.get_size("units")
    kernel, bias = call.get_weight("kernel", *call.shape[-1:], units), call.get_weight("bias", units)
    return apply_activation(call, call.apply_operation(Dense(call.name, kernel, bias)))


def _convert_embedding(call: LayerCall) -> Tensor:
    table = call.get_weight("embeddings", call.get_size("input_dim"), call.get_size("output_dim"))
    mask = call.builder.to_boolean(call.x) if call.get_option("mask_zero") else None
    return replace(call.apply_operation(Embedding(call.name, table)), mask=mask)


def _convert_masking(call: LayerCall) -> Tensor:
    mask_value = call.align_constant(call.get_option("mask_value", 0), len(call.shape))
    return call.builder.add_masking(call.name, call.x, mask_value, get_policy_dtype(call.layer))


def _convert_convolution(rank: int, call: LayerCall) -> Tensor:
    call.get_choice("data_format", "channels_last")
    sizes, strides, dilations = (call.get_sizes(key, rank, 1) for key in ("kernel_size", "strides", "dilation_rate"))
    paddings = [call.get_choice("padding", "valid", "same", "causal")] * rank
    filters, groups = call.get_size("filters"), call.get_size("groups", 1)
    kernel = call.get_weight("kernel", *sizes, call.shape[-1] // groups, filters)
    if groups > 1:
        limits.check_limit(kernel.size * groups, _MAX_GROUPED_WEIGHTS, f"The ungrouped size of layer {call.name!r}")
        is_in_group = np.repeat(np.eye(groups, dtype=bool), filters // groups, axis=1)  # (groups, filters)
        kernel = np.where(is_in_group[:, None], kernel[..., None, :, :], 0).reshape(*sizes, -1, filters)
    windows = tuple(map(Window, sizes, strides, paddings, dilations))
    convolution = Convolution(call.name, windows, kernel, call.get_weight("bias", filters))
    return apply_activation(call, call.apply_operation(convolution))


def _convert_pooling(rank: int, is_average: bool, call: LayerCall) -> Tensor:
    call.get_choice("data_format", "channels_last")
    sizes, paddings = call.get_sizes("pool_size", rank), [call.get_choice("padding", "valid", "same")] * rank
    windows = tuple(map(Window, sizes, call.get_sizes("strides", rank, sizes), paddings))
    return call.apply_operation(Pooling(call.name, windows, is_average))


def _convert_global_pooling(rank: int, function: str, call: LayerCall) -> Tensor:
    call.get_choice("data_format", "channels_last")
    if len(call.shape) != rank + 1:
        call.fail(f"is called on samples of {call.shape}")
    mask = call.get_input_mask() if (rank, function) == (1, "mean") else None
    operation = Reduce(call.name, function, tuple(range(1, rank + 1)), bool(call.get_option("keepdims")))
    return call.builder.add_node(operation, call.builder.to_real(call.x), *filter(None, [mask]))[0]


def _convert_flatten(call: LayerCall) -> Tensor:
    call.get_choice("data_format", "channels_last")
    return replace(call.x, mask=None) if len(call.shape) == 1 else add_reshape(call, [-1])


def add_reshape(call: LayerCall, target: list[int]) -> Tensor:
    if target.count(-1) > 1 or not all(type(size) is int and (size > 0 or size == -1) for size in target):
        call.fail(f"reshapes each sample to {target!r}")
    return call.builder.add_rearrangement(Reshape(call.name, tuple(target)), call.x)


def _convert_repeat_vector(call: LayerCall) -> Tensor:
    if len(call.shape) != 1:
        call.fail(f"is called on samples of {call.shape}")
    return call.apply_operation(
        Repeat(call.name, 1, call.get_size("n")), call.builder.add_slice(call.name, call.x, 1, None)
    )


def _convert_cropping(call: LayerCall) -> Tensor:
    require_sequence(call.shape)
    start, end = call.get_sizes("cropping", 2, minimum=0)
    return call.builder.add_slice(call.name, call.x, 1, (start, -end or None, None))


def _convert_zero_padding(call: LayerCall) -> Tensor:
    call.get_choice("data_format", "channels_last")
    return call.apply_operation(Pad(call.name, *call.get_sizes("padding", 2, minimum=0)))


_ACTIVATION_LAYERS: dict[str, Callable[[LayerCall], Tensor]] = {
    "Activation": apply_activation,
    "ReLU": _convert_relu,
    "LeakyReLU": partial(_convert_parametric_activation, "leaky_relu", ("negative_slope", "alpha")),
    "ELU": partial(_convert_parametric_activation, "elu", ("alpha",)),
    "ThresholdedReLU": partial(_convert_parametric_activation, "thresholded_relu", ("theta",)),
    "Softmax": _convert_softmax,
}
MASK_PRESERVING_LAYERS: dict[str, Converter] = {**_ACTIVATION_LAYERS, "PReLU": _convert_prelu, "Dense": _convert_dense}
OTHER_LAYERS: dict[str, Converter] = {
    "Embedding": _convert_embedding,
    "Masking": _convert_masking,
    "RepeatVector": _convert_repeat_vector,
    "Flatten": _convert_flatten,
    "Reshape": lambda call: add_reshape(call, call.get_option("target_shape") or call.reject_option("target_shape")),
    "Permute": lambda call: call.apply_operation(Transpose(call.name, call.get_sizes("dims", len(call.shape)))),
    "Cropping1D": _convert_cropping,
    "ZeroPadding1D": _convert_zero_padding,
    "UpSampling1D": lambda call: call.apply_operation(Repeat(call.name, 1, call.get_size("size"))),
}
for _rank in (1, 2):
    OTHER_LAYERS |= {
        f"Conv{_rank}D": partial(_convert_convolution, _rank),
        f"MaxPooling{_rank}D": partial(_convert_pooling, _rank, False),
        f"AveragePooling{_rank}D": partial(_convert_pooling, _rank, True),
        f"GlobalMaxPooling{_rank}D": partial(_convert_global_pooling, _rank, "max"),
        f"GlobalAveragePooling{_rank}D": partial(_convert_global_pooling, _rank, "mean"),
    }
