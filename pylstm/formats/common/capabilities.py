"""Checks that a target format supports a model's features. A model is never approximated."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from pylstm.cell import Cell, Layer, get_cells
from pylstm.errors import FormatError
from pylstm.kind import Kind


def require_features(
    layers: Sequence[Layer], target: str, supported_features: Collection[str], kinds: Collection[Kind] = (Kind.LSTM,)
) -> None:
    """Raise unless every layer's kind is in `kinds` and all its features are in `supported_features`.

    A feature is a key of `Cell.options`, or initial_h, initial_c, bidirectional, merge or flip_output. So a new field
    of `Cell` is rejected until a writer lists it. Every target supports a forget bias, by adding it to the bias.
    """
    for k, layer in enumerate(layers):
        if layer.kind not in kinds:
            raise make_unsupported_error(target, f"pylstm writes no {layer.kind.name} in it")
        for feature, value in _get_features(layer).items():
            if feature not in supported_features and feature not in ("kind", "forget_bias"):
                raise make_unsupported_error(target, f"layer {k} has {feature}" + f"={value}" * (value is not True))


def require_uniform_layers(layers: Sequence[Layer], target: str) -> None:
    """Raise unless one hidden size, projection size and number of directions describe every layer."""
    shapes = {
        (cell.hidden_size, 0 if cell.projection is None else cell.output_size, len(layer.cells))
        for layer in layers
        for cell in layer.cells
    }
    if len(shapes) > 1:
        raise make_unsupported_error(
            target, f"its layers differ in (hidden size, projection, directions): {sorted(shapes)}"
        )


def make_unsupported_error(target: str, reason: str) -> FormatError:
    return FormatError(f"The {target} format cannot hold this model: {reason}. The native .safetensors file holds any.")


def has_bias(cell: Cell) -> bool:
    return cell.bias is not None or cell.recurrent_bias is not None or bool(cell.forget_bias)


def get_combined_bias(cell: Cell) -> np.ndarray:
    """The sum of all biases, rounded once to float32 or wider."""
    if (inner := cell.compute_inner_bias()) is not None and inner.any():
        raise FormatError("A GRU with reset_after=True has two biases for its candidate, which cannot be summed.")
    stored = [b for b in (cell.bias, cell.recurrent_bias) if b is not None]
    if len(stored) > 1 and not stored[1].any():
        stored.pop()
    if len(stored) > 1 or cell.forget_bias:
        return cell.compute_total_bias().astype(_promote_to_float32([cell.W, *stored]))
    return stored[0] if stored else np.zeros(len(cell.W), cell.W.dtype)


def get_bias_pair(cell: Cell) -> tuple[np.ndarray, np.ndarray]:
    """The input and the recurrent bias. A forget bias is added to the second, which is exact if that was absent."""
    zeros = np.zeros(len(cell.W), cell.W.dtype)
    input_bias, recurrent_bias = (zeros if b is None else b for b in (cell.bias, cell.recurrent_bias))
    if cell.forget_bias:
        recurrent_bias = recurrent_bias.astype(_promote_to_float32([recurrent_bias]))
        recurrent_bias[cell.hidden_size : 2 * cell.hidden_size] += cell.forget_bias
    return input_bias, recurrent_bias


def get_common_dtype(arrays: Iterable[np.ndarray]) -> np.dtype:
    """A dtype that represents every value of every array exactly."""
    array_list = list(arrays)
    return array_list[0].dtype if len({array.dtype for array in array_list}) == 1 else _promote_to_float32(array_list)


def concatenate_flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Flatten and concatenate `arrays` in their common dtype."""
    dtype = get_common_dtype(arrays)
    return np.concatenate([array.astype(dtype, copy=False).ravel() for array in arrays])


def get_widest_dtype(layers: Sequence[Layer]) -> np.dtype:
    """float64 if any tensor is, and otherwise float32."""
    return _promote_to_float32([tensor for cell in get_cells(layers) for tensor in cell.tensors.values()])


def _promote_to_float32(arrays: Sequence[np.ndarray]) -> np.dtype:
    return np.dtype(np.float64 if any(array.dtype.itemsize > 4 for array in arrays) else np.float32)


def _get_features(layer: Layer) -> dict[str, object]:
    features: dict[str, object] = {}
    for cell in layer.cells:
        features |= cell.options
        features |= {name: True for name in ("initial_h", "initial_c") if name in cell.tensors}
    if layer.bidirectional:
        features["bidirectional"] = features.pop("reverse")
    if layer.merge != "concat":
        features["merge"] = layer.merge
    if layer.flip_output:
        features["flip_output"] = True
    return features
