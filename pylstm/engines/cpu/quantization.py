"""Quantizes weights to int16 or int8, with one scale per output row.

Weights from a quantized model are already integer multiples of a scale. That scale is kept, so they are exact.

Each input row is quantized too, and falls back to float32 unless it passes two tests:

1. Assuming independent quantization errors, the error added to a pre-activation is within the tolerance.
2. The errors may be correlated: next to one large feature, many small features of one sign all round to zero. So unless
   the worst-case error is within three times the tolerance, the kernel estimates the effect of the row's actual errors
   e with a few probes. A probe is g W for a standard normal vector g, so the mean square of its dot product with e
   equals that of W e, for any e. One more probe measures the sum of e, scaled for the most sensitive output.
"""

import random
from typing import NamedTuple

import numpy as np

from pylstm.engines.cpu.machine import InstructionSet
from pylstm.engines.cpu.residual import Residual, split_residual

# The root-mean-square error that quantization may add to a pre-activation.
TOLERANCE = {"int16": 5e-4, "int8": 0.05}
# For a smaller matrix, quantizing an input row costs more time than the integer GEMM saves.
_MIN_MATRIX_SIZE, _MIN_MATRIX_SIZE_AVX2 = 12_000, 6_000
_MIN_DEPTH, _MAX_DEPTH = 24, 1 << 16  # above the maximum, 255 * 128 * depth overflows int32
_PROBE_COUNT = 8  # must equal the native module's constant
_PROBE_THRESHOLD = 1.5  # times the tolerance, since so few probes give a noisy estimate
_EXPECTED_SUM_ERROR = 2.5  # the error in a row's sum, in quantization steps, that independent errors often reach
_MIN_SCALE = 1e-30
_MAX_GRID_LEVEL = 255  # the largest magnitude in a quantized model: uint8 minus a zero point
_GRID_TOLERANCE = 1e-6  # relative to a row's largest value: a few float32 rounding errors
_SAMPLED_ROWS = 16  # if none of these rows is on a grid, the matrix is not from a quantized model
_MAX_REQUANTIZED_FRACTION = 0.02  # if a larger fraction of rows is on a grid too wide for int8, the matrix uses int16
# The density up to which a residual is faster than each alternative, with a margin.
_MAX_RESIDUAL_DENSITY = {"int8": 0.1, "int16": 0.3}


class QuantizedMatrix(NamedTuple):
    """A matrix as `panels * scales`, with coefficients that estimate an input row's error relative to the tolerance."""

    panels: np.ndarray
    scales: np.ndarray
    sums: np.ndarray  # each row's sum, to subtract the zero point of int8 input
    error_per_step: float  # multiplied by the input's quantization step
    error_per_norm: float  # multiplied by the input's norm
    max_error_per_step: float  # multiplied by the input's step: above 1, the kernel evaluates the probes
    probes: np.ndarray  # (_PROBE_COUNT, depth). The sum of their squared dot products with the errors may reach 1.
    residual: Residual | None = None  # added to `panels`


def quantize_matrix(matrix: np.ndarray, precision: str, isa: InstructionSet) -> QuantizedMatrix | None:
    """Quantize a float32 (outputs, depth) matrix, padding depth to whole lanes. None if it must stay float32."""
    depth, min_size = matrix.shape[1], _MIN_MATRIX_SIZE_AVX2 if isa.vector_bytes == 32 else _MIN_MATRIX_SIZE
    if matrix.size < min_size or not _MIN_DEPTH <= depth <= _MAX_DEPTH:
        return None
    max_abs, absolute_sums = _get_row_magnitudes(matrix)
    if not np.isfinite(max_abs).all():
        return None
    statistics = _RowStatistics(max_abs, absolute_sums, _detect_grid_scales(matrix))
    if precision == "int8" and isa.supports_residual and statistics.grid_scales.any():
        quantized = _quantize_rows(matrix, statistics, precision, pairs_saturate=False)
        if quantized.panels.dtype != np.int8:
            return quantized
        alternative = _select_element_type(matrix, statistics, precision, isa.pairs_saturate)[0]
        if parts := split_residual(quantized.panels, _MAX_RESIDUAL_DENSITY[alternative]):
            return quantized._replace(panels=parts[0], residual=parts[1])
    return _quantize_rows(matrix, statistics, precision, isa.pairs_saturate)


class _RowStatistics(NamedTuple):
    max_abs: np.ndarray
    absolute_sums: np.ndarray
    grid_scales: np.ndarray


def _select_element_type(
    matrix: np.ndarray, statistics: _RowStatistics, precision: str, pairs_saturate: bool
) -> tuple[str, np.ndarray]:
    """The integer type, and which rows it represents exactly with their `grid_scales`."""
    is_on_grid = statistics.grid_scales > 0
    if precision == "int8":
        exact = _fits_int8(matrix, statistics.max_abs, statistics.grid_scales, pairs_saturate)
        if np.mean(is_on_grid & ~exact) <= _MAX_REQUANTIZED_FRACTION:
            return "int8", exact
    return "int16", is_on_grid


def _quantize_rows(
    matrix: np.ndarray, statistics: _RowStatistics, precision: str, pairs_saturate: bool
) -> QuantizedMatrix:
    depth, (max_abs, absolute_sums, grid_scales) = matrix.shape[1], statistics
    element_type, exact = _select_element_type(matrix, statistics, precision, pairs_saturate)
    padding = -depth % (2 if element_type == "int16" else 4)
    rows = np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    steps = _get_min_scales(rows, max_abs, norms, element_type, pairs_saturate)
    exact &= (grid_scales >= steps) | (element_type == "int8")
    scales = np.maximum(np.where(exact, grid_scales, steps), _MIN_SCALE).astype(np.float32)
    multiples = rows / scales[:, None]
    integers = np.rint(multiples, out=multiples).astype(element_type)
    steps[exact] = 0
    # The weights' errors can be correlated too. This is the equivalent step size for a constant input.
    quantized_sums, sums = _sum_rows(multiples), _sum_rows(rows)
    sum_errors = np.abs(quantized_sums * scales - sums) * np.sqrt(12 / depth)
    steps = np.maximum(steps, sum_errors - _EXPECTED_SUM_ERROR * steps)

    # The RMS error is step / sqrt(12). 90% of rows stay within the tolerance, and all within three times that.
    unit = np.sqrt(12) * TOLERANCE[precision]
    sorted_values = np.sort([norms, steps])
    error_per_step, error_per_norm = (float(max(row[len(row) * 9 // 10], row[-1] / 3) / unit) for row in sorted_values)
    max_error_per_step = float(absolute_sums.max()) / 2 / (3 * TOLERANCE[precision])
    probes = _create_probes(matrix, sums, TOLERANCE[precision])
    return QuantizedMatrix(
        integers, scales, quantized_sums.astype(np.float32), error_per_step, error_per_norm, max_error_per_step, probes
    )


def _get_row_magnitudes(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximum and the sum of each row's absolute values."""
    magnitudes = np.abs(matrix)
    with np.errstate(invalid="ignore"):
        return magnitudes.max(axis=1).astype(np.float64), _sum_rows(magnitudes)


def _sum_rows(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij->i", matrix, dtype=np.float64)  # faster than `sum` on short rows


def _sample_normal(row_count: int, column_count: int) -> np.ndarray:
    """Fixed standard normal samples by the Box-Muller transform. Importing numpy.random takes longer than packing."""
    bits = np.frombuffer(random.Random(0).randbytes(2 * 4 * row_count * column_count), "<u4").reshape(
        2, row_count, column_count
    )
    radius, angle = ((bits + 0.5) / 2**32).astype(np.float32)
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)


def _create_probes(matrix: np.ndarray, sums: np.ndarray, tolerance: float) -> np.ndarray:
    output_count, depth = matrix.shape
    coefficients = _sample_normal(_PROBE_COUNT - 1, output_count)
    coefficients /= np.sqrt(coefficients.size) * _PROBE_THRESHOLD * tolerance
    sum_probe = np.abs(sums).max() / depth / (3 * tolerance)
    with np.errstate(all="ignore"):  # an overflowed probe selects float32. einsum starts no BLAS threads.
        return np.vstack([np.einsum("po,od->pd", coefficients, matrix), np.full(depth, sum_probe)], dtype=np.float32)


def _get_min_scales(
    rows: np.ndarray, max_abs: np.ndarray, norms: np.ndarray, element_type: str, pairs_saturate: bool
) -> np.ndarray:
    """The smallest scale for each row at which the kernel cannot overflow."""
    if element_type == "int16":
        # If both norms are at most 46340 after rounding, the int32 sum cannot overflow (Cauchy-Schwarz).
        return np.maximum(max_abs / 32766, norms / (46300 - np.sqrt(rows.shape[1]) / 2))
    # Two adjacent weights times inputs of up to 255 must fit int16, so their sum may be at most 128 after rounding.
    return (np.maximum(max_abs, _get_max_pair_sums(rows)) if pairs_saturate else max_abs) / 127


def _get_max_pair_sums(rows: np.ndarray) -> np.ndarray:
    pair_sums: np.ndarray = np.add(rows[:, :-1:2], rows[:, 1::2], dtype=np.float64)
    return np.abs(pair_sums).max(axis=1)


def _detect_grid_scales(matrix: np.ndarray) -> np.ndarray:
    """For each row of small integer multiples of one scale, that scale. Zero for any other row."""
    if len(matrix) > _SAMPLED_ROWS and not _detect_grid_scales(matrix[:: -(-len(matrix) // _SAMPLED_ROWS)]).any():
        return np.zeros(len(matrix))
    sorted_values = np.abs(matrix, order="C")
    sorted_values.sort(axis=1)
    gaps, max_abs = np.empty_like(sorted_values), sorted_values[:, -1].astype(np.float64)
    np.subtract(sorted_values.ravel()[1:], sorted_values.ravel()[:-1], out=gaps.ravel()[1:])
    gaps[:, 0] = sorted_values[:, 0]
    # Positive floats sort like their bit patterns. Subtracting 1 wraps zero to the maximum, so `min` skips it.
    bits = gaps.view(np.uint32)
    bits -= 1
    smallest_gap = (bits.min(axis=1) + 1).view(np.float32)
    with np.errstate(all="ignore"):  # a row of zeros has no gap
        levels = np.rint(max_abs / smallest_gap)
        steps = (max_abs / levels).astype(np.float32)
        sorted_values /= steps[:, None]
        sorted_values -= np.rint(sorted_values, out=gaps)
        is_on_grid = np.abs(sorted_values, out=sorted_values).max(axis=1) < _GRID_TOLERANCE * levels
    return np.where(is_on_grid & (levels <= _MAX_GRID_LEVEL) & (steps >= _MIN_SCALE), steps, 0).astype(np.float64)


def _fits_int8(matrix: np.ndarray, max_abs: np.ndarray, grid_scales: np.ndarray, pairs_saturate: bool) -> np.ndarray:
    """Which rows are multiples of `grid_scales` that the int8 kernel represents exactly."""
    if not grid_scales.any():
        return grid_scales > 0
    fits = (matrix.max(axis=1) < 127.5 * grid_scales) & (max_abs < 128.5 * grid_scales)
    return fits & (_get_max_pair_sums(matrix) < 128.5 * grid_scales) if pairs_saturate else fits
