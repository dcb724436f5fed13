"""Flax's cells: a dense layer for each gate and side (`ii`, `hf`, ...), or one for each side (`dense_i`, `dense_h`)."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from pylstm.cell import Cell, Layer
from pylstm.formats.common.entries import Entry, ParsedLayers, SourceItems, UnsupportedLayer
from pylstm.formats.common.tensor_reader import UNSUPPORTED_GRU, PrefixIndex, TensorReader, identify_unsupported_layer
from pylstm.formats.common.tensors import Tensors

_DENSE_NAMES = ("ii", "ig", "io", "hf", "hg", "ho", "dense_i", "dense_h")
_KERNEL = re.compile(rf"(?P<prefix>.*/)?(?P<dense>{'|'.join(_DENSE_NAMES)}|hz)/kernel")
_OPTIMIZER_STATE = re.compile(r"(^|/)(opt_state|optimizer/state)/")  # the moments have the parameters' names
_DIRECTION = re.compile(r"(?<![^/])(forward|backward)_rnn/")


def find_entries(tensors: Tensors) -> SourceItems:
    normalized_names = {name: name.replace(".", "/").removesuffix("/value") for name in tensors}
    tensors = {
        normalized_names[name]: tensor
        for name, tensor in tensors.items()
        if not _OPTIMIZER_STATE.search(normalized_names[name])
    }
    cells: dict[str, UnsupportedLayer | None] = {}
    for name in tensors:
        if name.endswith("/kernel") and (match := _KERNEL.fullmatch(name)):
            prefix, shape = match["prefix"] or "", tensors[name].shape
            unsupported = (
                identify_unsupported_layer(prefix[:-1], *shape[::-1])
                if match["dense"] == "dense_h" and len(shape) == 2
                else None
            )
            cells[prefix] = (
                UnsupportedLayer(prefix[:-1], UNSUPPORTED_GRU)
                if match["dense"] == "hz"
                else unsupported or cells.get(prefix)
            )
    index, layers = PrefixIndex(tensors), defaultdict(list)
    for prefix in sorted(cells, key=_is_backward):
        if unsupported := cells[prefix]:
            yield unsupported
        elif sum(f"{prefix}{dense}/kernel" in tensors for dense in _DENSE_NAMES) > 1:  # one match may be a coincidence
            layers[_DIRECTION.sub("", prefix)].append(prefix)
    for name, prefixes in layers.items():
        yield Entry(name[:-1], "flax", partial(_build_layers, index, prefixes))


def _is_backward(prefix: str) -> bool:
    return "backward" in _DIRECTION.findall(prefix)


def _build_layers(index: PrefixIndex, prefixes: list[str]) -> ParsedLayers:
    layer = Layer(
        tuple(
            _read_cell(TensorReader(index.get_by_prefix(prefix), prefix), _is_backward(prefix)) for prefix in prefixes
        )
    )
    direction: dict[str, Any] = {"merge": "concat"} if layer.bidirectional else {"reverse": layer.cells[0].reverse}
    if prefixes in ([""], ["params/"]):  # a bare cell computes one step, so it has no direction
        direction = {}
    return ParsedLayers([layer], {"gate_activation": "sigmoid", "activation": "tanh", **direction})


def _read_cell(reader: TensorReader, reverse: bool) -> Cell:
    reader.ignore_tensors(*[name for name in reader.unread if name.startswith("rngs/")])
    fused = "dense_h/kernel" in reader
    input_layers = ["dense_i"] if fused else ["ii", "if_" if "if_/kernel" in reader else "if", "ig", "io"]
    recurrent_layers = ["dense_h"] if fused else ["hi", "hf", "hg", "ho"]
    W, R, bias = (
        np.concatenate([reader.read_tensor(f"{dense}/{role}").T for dense in dense_layers])
        for dense_layers, role in ((input_layers, "kernel"), (recurrent_layers, "kernel"), (recurrent_layers, "bias"))
    )
    reader.require_all_read()
    return Cell(W, R, bias, reverse=reverse)
