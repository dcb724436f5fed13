"""Converters for the normalization layers, with their learned statistics."""

from __future__ import annotations

import numpy as np

from pylstm.models.builder import Tensor
from pylstm.models.keras.layer_call import LayerCall
from pylstm.models.keras.layers import Converter
from pylstm.models.operations.elementwise import Rescale, Standardize

_MIN_DEVIATION = 1e-7  # Keras's epsilon()
_DEFAULT_EPSILON = 1e-3


def _convert_normalization(call: LayerCall) -> Tensor:
    axes = call.get_axes(default=None)
    if call.get_option("mean") is None:
        mean, variance = (call.align_weight(axes, call.get_weights()[role]) for role in ("mean", "variance"))
    else:
        mean, variance = (_broadcast_statistic(call, axes, key) for key in ("mean", "variance"))
    deviation = np.maximum(np.sqrt(variance), _MIN_DEVIATION)
    if call.get_option("invert"):
        return call.apply_operation(Rescale(call.name, deviation, shift=mean))
    return call.apply_operation(Rescale(call.name, 1 / deviation, mean=mean))


def _broadcast_statistic(call: LayerCall, axes: tuple[int, ...], key: str) -> np.ndarray:
    """A statistic that was passed to the constructor is broadcast to the shape of the normalized axes."""
    array, shape = np.asarray(call.get_option(key), np.float64), tuple(call.shape[axis - 1] for axis in axes)
    if array.shape[: max(array.ndim - len(shape), 0)].count(1) == array.ndim - len(shape):  # surplus leading axes
        array = array.reshape(array.shape[array.ndim - len(shape) :])
    if array.ndim > len(shape) or any(
        size not in (1, full) for size, full in zip(array.shape[::-1], shape[::-1], strict=False)
    ):
        call.fail(f"has a {key} of shape {array.shape} for axes of shape {shape}")
    return call.align_weight(axes, np.broadcast_to(array, shape))


def _convert_batch_normalization(call: LayerCall) -> Tensor:
    axes, epsilon = call.get_axes(), float(call.get_option("epsilon", _DEFAULT_EPSILON))
    weights = {role: call.align_weight(axes, array) for role, array in call.get_weights().items()}
    scale = weights.get("gamma", 1) / np.sqrt(weights["moving_variance"] + epsilon)
    return call.apply_operation(Rescale(call.name, scale, weights["moving_mean"], weights.get("beta")))


def _convert_layer_normalization(call: LayerCall) -> Tensor:
    axes, epsilon = call.get_axes() or call.reject_option("axis"), float(call.get_option("epsilon", _DEFAULT_EPSILON))
    y = call.apply_operation(Standardize(call.name, axes, epsilon, not call.get_option("rms_scaling")))
    weights = {role: call.align_weight(axes, array) for role, array in call.get_weights().items()}
    if not weights:
        return y
    scale = weights["gamma"] if "gamma" in weights else np.ones_like(weights["beta"])
    return call.apply_operation(Rescale(call.name, scale, shift=weights.get("beta")), y)


def _convert_rescaling(call: LayerCall) -> Tensor:
    scale, offset = (call.align_constant(call.get_option(key, 0), len(call.shape)) for key in ("scale", "offset"))
    scaled = call.builder.add_elementwise(call.name, "multiply", call.x, scale)
    return call.builder.add_elementwise(call.name, "add", scaled, offset) if offset.any() else scaled


NORMALIZATION_LAYERS: dict[str, Converter] = {
    "Normalization": _convert_normalization,
    "BatchNormalization": _convert_batch_normalization,
    "LayerNormalization": _convert_layer_normalization,
    "Rescaling": _convert_rescaling,
}
