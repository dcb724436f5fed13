"""Activation functions: those of recurrent cells, and the rest of Keras's. `xp` is NumPy or CuPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pylstm.engines.portable import ACTIVATION_FUNCTIONS as CELL_FUNCTIONS
from pylstm.support.arrays import Array

_ERF_SATURATION = 6.0  # above this argument, erfc is smaller than float64's epsilon


def _compute_softplus(xp: Any, x: Array) -> Array:
    return CELL_FUNCTIONS["softplus"](xp, x, 0, 0)


def _compute_general_relu(xp: Any, x: Array, slope: float, max_value: float, threshold: float) -> Array:
    upper = xp.where(x <= threshold, 0, x)
    return (upper if math.isinf(max_value) else xp.clip(upper, 0, max_value)) + slope * xp.minimum(x - threshold, 0)


def _compute_glu(xp: Any, x: Array) -> Array:
    half = x.shape[-1] // 2
    return x[..., :half] / (1 + xp.exp(-x[..., half:]))


def _compute_sparsemax(xp: Any, x: Array) -> Array:
    """Projection onto the simplex. Its threshold is the largest (sum of the top k values - 1) / k."""
    sums = (-xp.sort(-x, axis=-1)).cumsum(axis=-1)
    counts = xp.asarray(np.arange(1, x.shape[-1] + 1, dtype=x.dtype))
    return xp.maximum(x - ((sums - 1) / counts).max(axis=-1, keepdims=True), 0)


def _compute_gelu(xp: Any, x: Array) -> Array:
    """x (1 + erf(x / √2)) / 2. NumPy has no erf, but erfc(z) exp(z²) is close to a polynomial in 2 / (2 + z)."""
    z = xp.minimum(xp.abs(x) * math.sqrt(0.5), _ERF_SATURATION)
    offset, scale, coefficients = _fit_scaled_erfc(degree=8 if x.dtype == np.float32 else 19)
    u, total = offset + 2 * scale / (2 + z), 0.0
    for coefficient in coefficients:
        total = total * u + coefficient
    tail = xp.where(z < _ERF_SATURATION, 0.5 * total * xp.exp(-z * z), 0)
    return x * xp.where(x < 0, tail, 1 - tail)


@cache
def _fit_scaled_erfc(degree: int) -> tuple[float, float, list[float]]:
    """Return the map from t = 2 / (2 + z) onto [-1, 1], and the polynomial's coefficients, highest power first."""
    exact = np.vectorize(lambda t: math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2))
    series = np.polynomial.Chebyshev.interpolate(exact, degree, (2 / (2 + _ERF_SATURATION), 1))
    offset, scale = series.mapparms()
    return float(offset), float(scale), np.polynomial.chebyshev.cheb2poly(series.coef)[::-1].tolist()


# The functions that cells do not support, by Keras name, with Keras's default parameters.
NON_CELL_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "celu": lambda xp, x: CELL_FUNCTIONS["elu"](xp, x, 1, 0),
    "gelu": _compute_gelu,
    "gelu_approximate": lambda xp, x: 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "glu": _compute_glu,
    "hard_shrink": lambda xp, x: xp.where(xp.abs(x) <= 0.5, 0, x),
    "hard_silu": lambda xp, x: x * xp.clip(x / 6 + 0.5, 0, 1),
    "hard_tanh": lambda xp, x: xp.clip(x, -1, 1),
    "log_sigmoid": lambda xp, x: -_compute_softplus(xp, -x),
    "mish": lambda xp, x: x * xp.tanh(_compute_softplus(xp, x)),
    "soft_shrink": lambda xp, x: x - xp.clip(x, -0.5, 0.5),
    "sparse_plus": lambda xp, x: xp.where(x < 1, 0.25 * (x + 1) * xp.maximum(x + 1, 0), x),
    "sparse_sigmoid": lambda xp, x: xp.clip(0.5 * x + 0.5, 0, 1),
    "sparsemax": _compute_sparsemax,
    "squareplus": lambda xp, x: 0.5 * (x + xp.sqrt(x * x + 4)),
    "tanh_shrink": lambda xp, x: x - xp.tanh(x),
}
ACTIVATION_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **CELL_FUNCTIONS,
    **NON_CELL_FUNCTIONS,
    "general_relu": _compute_general_relu,
}
