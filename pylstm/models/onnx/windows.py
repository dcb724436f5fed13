"""Convolution and pooling. ONNX has channels first, and the Transposes between consecutive layers cancel."""

from __future__ import annotations

from typing import Any

import numpy as np

from pylstm.formats.onnx.builder import GraphBuilder, Symbol
from pylstm.models.operations.base import Shape
from pylstm.models.operations.windows import Convolution, Pooling


def add_window_operation(operation: Convolution | Pooling, x: Symbol, shape: Shape) -> Symbol:
    windows, rank = operation.windows, len(operation.windows)
    attributes = _get_padding_attribute(operation, shape, x.graph)
    attributes |= {"kernel_shape": [window.size for window in windows], "strides": [w.stride for w in windows]}
    x = x.transpose(0, rank + 1, *range(1, rank + 1))
    if isinstance(operation, Convolution):
        kernel = operation.kernel.transpose(rank + 1, rank, *range(rank)).astype(np.float32)
        bias, dilations = operation.bias.astype(np.float32), [window.dilation for window in windows]
        y = x.graph.add_node("Conv", x, kernel, bias, dilations=dilations, **attributes)
    else:
        y = x.graph.add_node("AveragePool" if operation.is_average else "MaxPool", x, **attributes)
    return y.transpose(0, *range(2, rank + 2), 1)


def _get_padding_attribute(operation: Convolution | Pooling, shape: Shape, graph: GraphBuilder) -> dict[str, Any]:
    axes = list(zip(operation.windows, shape, strict=False))
    if all(size or window.padding != "same" or 1 in (window.stride, window.span) for window, size in axes):
        before, after = zip(*(window.get_padding(size or 1) for window, size in axes), strict=True)
        return {"pads": [*before, *after]}
    if all(window.span >= window.stride and window.dilation == 1 for window in operation.windows):
        return {"auto_pad": "SAME_UPPER"}  # for a larger stride, ONNX Runtime pads by a negative amount
    raise graph.make_error(f"the padding of layer {operation.name!r} depends on the input's length")
