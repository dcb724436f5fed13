"""The ONNX model and the inputs that ONNX Runtime and OpenVINO both get."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from pylstm.bench.case import BenchmarkCase, FlatResult
from pylstm.formats.onnx.traversal import remove_unused
from pylstm.formats.onnx.writer import build_model


class OnnxCase:
    """The minimal graph for a case: only the required inputs, fixed shapes, and no final transpose of y."""

    def __init__(self, case: BenchmarkCase) -> None:
        self._case = case
        self.model = build_model(case.weights.layers, lengths=case.is_ragged, state=case.is_step)
        values = {"x": case.pad_input(time_major=True), "lengths": case.lengths.astype(np.int32)}
        if case.is_step:  # which has one cell in each layer
            for name, part in zip(case.weights.kind.state_names, case.split_state(case.state), strict=True):
                values |= {f"{name}0": part} | {f"{name}0_{k}": cell[None] for k, cell in enumerate(part)}
        self.feed = {entry.name: values[entry.name] for entry in self.model.graph.input}
        for entry in self.model.graph.input:
            for dimension, size in zip(entry.type.tensor_type.shape.dim, self.feed[entry.name].shape, strict=True):
                dimension.dim_value = size
        last = case.weights.layers[-1]
        if last.merge == "concat" and not last.flip_output:
            _end_at_last_layer(self.model.graph)

    def to_result(self, outputs: Sequence[np.ndarray]) -> FlatResult:
        y, *states = outputs
        if y.ndim == 4:  # (T, D, B, H)
            y = np.concatenate(y.swapaxes(0, 1), axis=-1)
        parts = len(self._case.weights.kind.state_names)
        return FlatResult.from_arrays(self._case.unpad_output(y), *(states[k::parts] for k in range(parts)))


def _end_at_last_layer(graph: onnx.GraphProto) -> None:
    """Make the operator's own Y the first output, and drop the nodes that rearranged it."""
    y = [node for node in graph.node if node.op_type in ("LSTM", "GRU")][-1].output[0]
    graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, [None] * 4))
    remove_unused(graph, {name for node in graph.node for name in node.output})
