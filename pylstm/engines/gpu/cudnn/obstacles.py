"""What cuDNN cannot express."""

from __future__ import annotations

from collections.abc import Sequence

from pylstm.cell import Layer, get_cells
from pylstm.kind import Kind

# forget_bias is added to the bias, and a reverse cell runs forward over reversed rows.
_SUPPORTED_OPTIONS = ("kind", "forget_bias", "reverse", "projection")
_DESCRIPTIONS = {"peepholes": "peepholes", "coupled": "coupled gates", "reset_after": "a GRU with reset_after=False"}


def cudnn_obstacle(layers: Sequence[Layer]) -> str | None:
    """Return the reason that cuDNN cannot run all of these layers, or None if it can. It needs no GPU."""
    for cell in get_cells(layers):
        if cell.kind == Kind.RNN:
            return "pylstm does not run a plain RNN through cuDNN"
        for name, value in cell.options.items():
            if name not in _SUPPORTED_OPTIONS:
                return f"cuDNN cannot express {_DESCRIPTIONS.get(name, f'{name}={value}')}"
        if cell.projection is not None and cell.output_size >= cell.hidden_size:
            return f"cuDNN needs a projection below hidden_size, but it maps {cell.hidden_size} to {cell.output_size}"
    return None
