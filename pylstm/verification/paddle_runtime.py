"""Running an LSTM or a GRU in Paddle."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from pylstm.formats import EntryInfo, read_tensors
from pylstm.formats.common import torch_names
from pylstm.kind import Kind
from pylstm.verification.comparison import Runtime, RuntimeUnavailableError, SequenceOutput, State
from pylstm.weights import Weights

NAME = f"Paddle {paddle.__version__}"


def load_source(path: Path, entry: EntryInfo) -> Runtime:
    """The stock layer, with the file's arrays by their own names. `paddle.load` could run code from it."""
    if not entry.origin:
        raise RuntimeUnavailableError("an inference model is a program, and is not executed")
    (prefix,) = entry.origin
    arrays = read_tensors(path)
    return _create_runtime(
        {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix) and "_" in name}
    )


def load_target(path: Path, weights: Weights) -> Runtime:
    return _create_runtime(paddle.load(str(path), return_numpy=True))


def _create_runtime(arrays: Mapping[str, Any]) -> Runtime:
    """Paddle has torch's names, but for the projection, which it stores transposed and only under the cell."""
    shapes = {name: np.shape(array) for name, array in arrays.items() if "." not in name}
    if projection := next((name for name in arrays if name.endswith("weight_ho")), None):
        shapes["weight_hr_l0"] = np.shape(arrays[projection])[::-1]
    sizes = torch_names.infer_sizes(shapes)
    options = {"proj_size": sizes.proj_size} if sizes.proj_size else {}
    direction = "bidirect" if sizes.bidirectional else "forward"
    layer_class = paddle.nn.GRU if sizes.kind == Kind.GRU else paddle.nn.LSTM
    layer = layer_class(sizes.input_size, sizes.hidden_size, sizes.num_layers, direction, **options)
    layer.set_state_dict({name: paddle.to_tensor(arrays[name]).astype("float32") for name in layer.state_dict()})
    layer.eval()
    return partial(_run_layer, layer)


def _run_layer(layer: Any, x: np.ndarray, state: State | None) -> SequenceOutput:
    assert state is not None
    parts = tuple(paddle.to_tensor(np.stack(part)[:, None]) for part in state)
    y, final = layer(paddle.to_tensor(x[None]), parts if len(parts) > 1 else parts[0])  # a GRU's state is h alone
    return SequenceOutput(
        y.numpy()[0], tuple(list(part.numpy()[:, 0]) for part in (final if len(parts) > 1 else [final]))
    )
