"""A named stack of layers and its sizes: the base class of `Weights` and of the entries that `inspect` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pylstm.cell import Cell, Layer, get_cells
from pylstm.kind import Kind


@dataclass(frozen=True, eq=False, repr=False)
class LayerStack:
    """Layers in execution order. With no layers, every size is 0."""

    layers: tuple[Layer, ...]
    name: str = ""  # the entry's name in its source
    assumptions: Mapping[str, Any] = field(default_factory=dict)  # values assumed for options that the source omits
    # The axis order of 3-D input, where a call omits it. None if the source may take time first and nobody has said.
    time_major: bool | None = False

    @staticmethod
    def from_parts(parts: Sequence[LayerStack], layers: tuple[Layer, ...] = ()) -> LayerStack:
        """A stack with the merged assumptions of `parts`. `layers` defaults to their layers, concatenated."""
        axis_orders = {part.time_major for part in parts}
        return LayerStack(
            layers or tuple(layer for part in parts for layer in part.layers),
            "+".join(part.name for part in parts if part.name),
            {key: value for part in parts for key, value in part.assumptions.items()},
            axis_orders.pop() if len(axis_orders) == 1 else None,
        )

    @property
    def kind(self) -> Kind:
        """The string "lstm" or "gru"."""
        return self.layers[0].kind

    @property
    def cells(self) -> list[Cell]:
        """Every cell, in the order of the state."""
        return get_cells(self.layers)

    @property
    def input_size(self) -> int:
        return self.layers[0].input_size if self.layers else 0

    @property
    def hidden_size(self) -> int:
        """H of the first cell. Later cells may differ."""
        return self.layers[0].cells[0].hidden_size if self.layers else 0

    @property
    def output_size(self) -> int:
        """The width of y."""
        return self.layers[-1].output_size if self.layers else 0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def bidirectional(self) -> bool:
        return any(layer.bidirectional for layer in self.layers)

    @property
    def options(self) -> dict[str, Any]:
        """The non-default options, as JSON values. An option that differs between cells is a list, indexed by cell."""
        cell_options = [_get_cell_options(layer, cell) for layer in self.layers for cell in layer.cells]
        values_by_key = {
            key: [options.get(key) for options in cell_options] for options in cell_options for key in options
        }
        return {key: values if len(set(values)) > 1 else values[0] for key, values in values_by_key.items()}


def _get_cell_options(layer: Layer, cell: Cell) -> dict[str, Any]:
    layer_options = {
        "reverse": cell.reverse and not layer.bidirectional,
        "flip_output": layer.flip_output,
        "merge": layer.merge != "concat" and layer.merge,
        "initial_state": cell.initial_h is not None or cell.initial_c is not None,
    }
    cell_options = {key: value for key, value in cell.options.items() if key not in ("kind", "reverse")}
    return cell_options | {key: value for key, value in layer_options.items() if value}
