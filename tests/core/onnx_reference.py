"""One bidirectional layer in ONNX Runtime. The node is built here, so that no code of pylstm's writer is trusted."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.core.forms import pad_sequences

GATE_ORDERS = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # ONNX's gate orders, iofg and zrn, as blocks of ifgo and rzn
ACTIVATION_NAMES = {"sigmoid": "Sigmoid", "tanh": "Tanh", "hard_sigmoid": "HardSigmoid", "leaky_relu": "LeakyRelu"}


def _get_attributes(cell):
    functions = 2 * [cell.gate_activation, cell.activation, *[cell.output_activation] * (cell.kind == "lstm")]
    return {
        "hidden_size": cell.hidden_size,
        "direction": "bidirectional",
        "activations": [ACTIVATION_NAMES[function.name] for function in functions],
        "activation_alpha": [function.alpha for function in functions if function.alpha] or None,
        "activation_beta": [function.beta for function in functions if function.beta] or None,
        "clip": cell.gate_clip,
        "linear_before_reset": int(cell.reset_after) if cell.kind == "gru" else None,
    }


def run_in_onnx_runtime(weights, sequences, state):
    """`[y of each sequence], state`, for two directions with the same options."""
    onnxruntime, kind, order = pytest.importorskip("onnxruntime"), weights.kind, GATE_ORDERS[weights.kind]

    def stack_directions(field):
        blocks = [np.split(getattr(cell, field), len(order)) for cell in weights.cells]
        return np.stack([np.concatenate([cell_blocks[k] for k in order]) for cell_blocks in blocks])

    feed = {
        "X": np.nan_to_num(pad_sequences(sequences, extra=0)).swapaxes(0, 1).copy(),
        "W": stack_directions("W"),
        "R": stack_directions("R"),
        "B": np.hstack([stack_directions("bias"), stack_directions("recurrent_bias")]),
        "lengths": np.int32([len(x) for x in sequences]),
        **dict(zip(kind.state_names, state if kind == "lstm" else [state], strict=True)),
    }
    results = ["Y", *(f"Y_{part}" for part in kind.state_names)]
    graph = helper.make_graph(
        [helper.make_node(kind.name, feed, results, **_get_attributes(weights.cells[0]))],
        "layer",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feed.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    Y, *final_state = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)  # Y is (T, 2, B, H)
    y = [Y[: len(x), :, b].reshape(len(x), -1) for b, x in enumerate(sequences)]
    return y, tuple(final_state) if kind == "lstm" else final_state[0]
