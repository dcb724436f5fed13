"""Layers as the state dict of an `nn.LSTM` or an `nn.GRU`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from pylstm.cell import Layer, get_cells
from pylstm.formats.common import capabilities
from pylstm.formats.common.torch_names import WeightName
from pylstm.formats.containers import torch_writer
from pylstm.kind import Kind

_KINDS, _SUPPORTED_FEATURES = (Kind.LSTM, Kind.GRU), {"projection", "bidirectional"}


def write_file(layers: Sequence[Layer], path: Path, prefix: str = "") -> None:
    """A state dict, with `prefix` before each name."""
    torch_writer.write_state_dict({prefix + name: array for name, array in export_arrays(layers).items()}, path)


def export_arrays(layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    include_biases = any(map(capabilities.has_bias, get_cells(layers)))
    return {str(name): array for name, array in get_parameters(layers, "torch", include_biases).items()}


def get_parameters(
    layers: Sequence[Layer], target: str, include_biases: bool, kinds: Collection[Kind] = _KINDS
) -> dict[WeightName, np.ndarray]:
    """Writable copies of the tensors, for torch or for a framework that shares its layout."""
    capabilities.require_features(layers, target, _SUPPORTED_FEATURES, kinds)
    capabilities.require_uniform_layers(layers, target)
    parameters: dict[WeightName, np.ndarray] = {}
    for k, layer in enumerate(layers):
        for cell in layer.cells:
            tensors = {"weight_ih": cell.W, "weight_hh": cell.R}
            if include_biases:
                tensors["bias_ih"], tensors["bias_hh"] = capabilities.get_bias_pair(cell)
            if cell.projection is not None:
                tensors["weight_hr"] = cell.projection
            parameters |= {WeightName(role, k, cell.reverse): np.array(tensor) for role, tensor in tensors.items()}
    return parameters
