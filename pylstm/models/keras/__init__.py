"""Converts a Keras source to a `Graph`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pylstm.errors import FormatError, InputError
from pylstm.formats.keras.tree import MODEL_CLASSES, LayerNode
from pylstm.formats.reading import open_keras_model
from pylstm.models.graph import Graph
from pylstm.models.keras.conversion import convert_model
from pylstm.models.operations.base import ShapeMismatchError


def read_graph(
    source: Any, carry_masks: bool | None = None, custom_names: Collection[str] | None = None
) -> tuple[Graph, list[Path]]:
    """Return the graph and the files that were read. The model must not use any of `custom_names`."""
    if carry_masks not in (None, True, False):
        raise InputError(f"carry_masks must be True, False or None, but got {carry_masks!r}.")
    with open_keras_model(source) as (model, paths):
        if model is None:
            raise FormatError(
                "The source does not record the configuration of a Keras model, so its non-recurrent layers are "
                "unknown. pylstm.load runs the recurrent layers, and pylstm.read_tensors returns the other arrays."
            )
        _check_model(model, custom_names or ())
        try:
            return convert_model(model, carry_masks), list(paths)
        except ShapeMismatchError as error:
            raise FormatError(f"The layer shapes are inconsistent: {error}.") from None


def is_keras_model(source: Any) -> bool:
    """Whether the source records the configuration of a Keras model, supported or not."""
    with open_keras_model(source) as (model, _):
        return model is not None


def _check_model(model: LayerNode, custom_names: Collection[str]) -> None:
    if model.version[:1] == (1,):
        raise FormatError(
            "The model was saved by Keras 1, but load_model requires 2 or 3. pylstm.load reads its LSTMs."
        )
    if model.class_name not in MODEL_CLASSES:
        raise FormatError(f"{model.name!r} has the class {model.class_name!r}, but must be Sequential or Functional.")
    for layer in model.iter_descendants():
        functions = [layer.config.get(key) for key in ("activation", "recurrent_activation")]
        names = [layer.class_name, *(item.get("config") if isinstance(item, dict) else item for item in functions)]
        if used := [name for name in names if isinstance(name, str) and name in custom_names]:
            raise FormatError(f"Layer {layer.name!r} uses custom_objects[{used[0]!r}], but pylstm runs no user code.")
