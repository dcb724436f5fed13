"""Whole Keras models: the recurrent layers on pylstm's engines, and the other layers in NumPy or CuPy.

source -> keras/ (reader) -> `Graph` of `Operation`s -> `Pipeline` on a `Backend` -> `Model`
                                                     -> onnx/ (writer)
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pylstm.models.keras import read_graph
from pylstm.models.model import Model

__all__ = ["Model", "load_model"]


def load_model(
    source: Any,
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
    *,
    device: str = "cpu",
    precision: str | None = None,
    threads: int | None = None,
    carry_masks: bool | None = None,
) -> Model:
    """Read a whole Keras model, from a file that stores its configuration or from memory, and pack it.

    A layer that pylstm does not implement is a `FormatError` that names it. So is the use of a name in
    `custom_objects`, because pylstm runs no user code. `compile` and `safe_mode` have no effect.

    precision:    by default "float64" if a layer has that dtype policy, and otherwise "float32".
    carry_masks:  whether recurrent and TimeDistributed layers propagate a mask. By default, as in the version of
                  Keras that saved the model.
    """
    graph, _ = read_graph(source, carry_masks, custom_objects)
    return Model(graph, device=device, precision=precision, threads=threads)
