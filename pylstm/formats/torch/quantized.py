"""The tensors of torch's dynamically quantized modules, under the names that the float modules use."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from pylstm.formats.common.entries import RequiredOption
from pylstm.formats.common.tensors import Tensor, Tensors
from pylstm.formats.common.torch_names import WeightName

# A module numbers its cells in the order of the state. An LSTMCell or a GRUCell has no number.
_PACKED = re.compile(
    r"(?P<prefix>.*?[./])??(?:_all_weight_values\.(?P<cell>\d{1,9})\.param\.)?"
    r"_packed_weight_(?P<side>ih|hh)\.(?P<part>weight|bias)",
    re.DOTALL,
)
_DEQUANTIZED_NOTE = "dequantised (torch also quantises the activations, so its output differs slightly)"
_LAYERS_OR_DIRECTIONS = RequiredOption(
    "The two quantized cells may be two layers or two directions, and a state dict does not record which. "
    "Pass bidirectional=True or bidirectional=False."
)


def rename_packed_tensors(tensors: Tensors) -> tuple[Tensors, dict[str, dict[str, Any]]]:
    """The tensors with the packed ones renamed, and each quantized module's assumptions by prefix."""
    modules: dict[str, list[re.Match[str]]] = defaultdict(list)
    for name in tensors:
        if "_packed_weight_" in name and (match := _PACKED.fullmatch(name)):
            modules[match["prefix"] or ""].append(match)
    renamed, assumptions = dict(tensors), {}
    for prefix, matches in modules.items():
        inputs = [tensors[m.string] for m in matches if (m["side"], m["part"]) == ("ih", "weight")]
        bidirectional = _is_bidirectional(inputs, next(tensors[m.string] for m in matches if m["side"] == "hh"))
        for match in matches:
            layer, direction = divmod(int(match["cell"]), 1 + bool(bidirectional)) if match["cell"] else (None, 0)
            weight = WeightName(f"{match['part']}_{match['side']}", layer, bool(direction))
            renamed[f"{prefix}{weight}"] = renamed.pop(match.string)
        assumptions[prefix] = {"weights": _DEQUANTIZED_NOTE} | (
            {"bidirectional": _LAYERS_OR_DIRECTIONS} if bidirectional is None else {}
        )
    return renamed, assumptions


def _is_bidirectional(inputs: list[Tensor], recurrent: Tensor) -> bool | None:
    """Use the module's attribute if there is one, or else each cell's input size. None if that is ambiguous."""
    if inputs[0].owner and inputs[0].owner.bidirectional is not None:
        return inputs[0].owner.bidirectional
    widths, H = sorted(tensor.shape[1] for tensor in inputs), recurrent.shape[1]
    input_size = inputs[0].shape[1]
    fits_layers = widths == sorted([input_size, *[H] * (len(widths) - 1)])
    fits_directions = len(widths) % 2 == 0 and widths == sorted([input_size, input_size, *[2 * H] * (len(widths) - 2)])
    return None if fits_layers and fits_directions else fits_directions
