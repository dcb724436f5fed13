"""PyTorch's `nn.LSTM`, `nn.GRU` and their cells. Their row blocks are already in the order of `Cell`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Container
from functools import partial
from typing import Any

from pylstm.cell import Cell, Layer
from pylstm.errors import FormatError
from pylstm.formats.common import limits, torch_names
from pylstm.formats.common.entries import Assumption, Entry, ParsedLayers, SourceItems
from pylstm.formats.common.tensor_reader import PrefixIndex, TensorReader, identify_unsupported_layer, infer_kind
from pylstm.formats.common.tensors import OwnerModule, Tensors
from pylstm.formats.common.torch_names import FIELDS, StoredName, WeightName
from pylstm.formats.torch import parameters, quantized
from pylstm.kind import STANDALONE_KINDS, Kind

# A bare state dict may have unrelated siblings, such as a head or a sample input. These names belong to the cell.
_CELL_TENSOR = re.compile(
    r"norm|(^|[._])([lb]n\d*|gamma|beta|gain)([._]|$)|peep|^(weight|bias)|_(ih|hh|ch|l\d+)\b", re.I
)


def find_entries(
    tensors: Tensors,
    format: str = "torch",
    candidate_names: Container[str] | None = None,
    kinds: Collection[Kind] = STANDALONE_KINDS,
) -> SourceItems:
    """For layouts that rename their tensors to torch's, only `candidate_names` can start an entry."""
    tensors, assumptions = quantized.rename_packed_tensors(parameters.relocate_raw_weights(tensors))
    index = PrefixIndex(tensors)
    groups: dict[str, dict[str, StoredName]] = defaultdict(dict)
    for key in tensors:
        if (candidate_names is None or key in candidate_names) and (stored := torch_names.parse_name(key)):
            groups[stored.prefix][key] = stored
    for prefix, names in groups.items():
        name, shape = prefix[:-1].replace("/", "."), _get_recurrent_shape(names, tensors)
        kind = (shape and infer_kind(*shape)) or Kind.LSTM
        if (
            shape
            and (kind not in kinds or not infer_kind(*shape))
            and (unsupported := identify_unsupported_layer(name, *shape))
        ):
            yield unsupported
            continue
        owner = next(filter(None, (tensors[key].owner for key in names)), OwnerModule())
        if owner.time_major is None:  # Paddle defaults to batch first, and torch and MXNet to time first
            owner = owner._replace(time_major=format != "paddle")
        build = partial(
            _build_layers, index, prefix, [s.weight for s in names.values()], kind, owner, assumptions.get(prefix, {})
        )
        yield Entry(name, format, build, (prefix,), kind)


def _get_recurrent_shape(names: dict[str, StoredName], tensors: Tensors) -> tuple[int, ...]:
    """The shape of a recurrent matrix, which gives the number of gates, or () if there is a projection."""
    if any(name.weight.role == "weight_hr" for name in names.values()):
        return ()
    shapes = [tensors[key].shape for key, name in names.items() if name.weight.role == "weight_hh"]
    return max((shape for shape in shapes if len(shape) == 2), key=lambda shape: shape[0] * shape[1], default=())


def _build_layers(
    index: PrefixIndex,
    prefix: str,
    weights: list[WeightName],
    kind: Kind,
    owner: OwnerModule,
    assumptions: dict[str, Any],
) -> ParsedLayers:
    if owner.problem:
        raise FormatError(owner.problem)
    reader = TensorReader(index.get_by_prefix(prefix), prefix)
    reader.ignore_tensors("total_ops", "total_params")  # the profiler thop adds these to every module
    if not prefix.endswith(".") and not owner.is_standard:
        reader.ignore_tensors(*[name for name in reader.unread if "/" in name or not _belongs_to_cell(name)])
    subclass_tensors = [name for name in reader.unread if owner.is_standard and not _is_weight(name)]
    reader.ignore_tensors(*subclass_tensors)
    is_called_directly = owner.is_standard and not (prefix or owner.custom_code)
    assumptions = assumptions | parameters.resolve_weight_drop(reader, is_called_directly)
    layers = _read_layers(reader, weights, kind)
    reader.require_all_read()
    if owner.custom_code:
        may_differ = subclass_tensors or not owner.custom_code_is_wrapper
        assumptions = assumptions | {
            "forward": Assumption(f"{owner.custom_code} does not change the output of torch's {kind.name}")
            if may_differ
            else f"{owner.custom_code} is outside the entry, which is the torch {kind.name} that it calls"
        }
    takes_sequences = any(weight.layer is not None for weight in weights)  # a cell takes one step
    return ParsedLayers(layers, assumptions, None if takes_sequences and owner.time_major else False)


def _read_layers(reader: TensorReader, weights: list[WeightName], kind: Kind) -> list[Layer]:
    structure = torch_names.infer_structure(weights)
    limits.check_limit(structure["num_layers"], limits.MAX_CELLS, "The number of layers")
    has_role = {"weight_hr": any(weight.role == "weight_hr" for weight in weights)}
    has_role |= {"bias_ih": structure["bias"], "bias_hh": structure["bias"]}

    def read_cell(layer: int | None, reverse: bool) -> Cell:
        names = [WeightName(role, layer, reverse) for role in FIELDS if has_role.get(role, True)]
        tensors: dict[str, Any] = {name.field: parameters.read_parameter(reader, str(name)) for name in names}
        return Cell(**tensors, reverse=reverse, kind=kind)

    layer_indices = [None] if all(weight.layer is None for weight in weights) else range(structure["num_layers"])
    return [
        Layer(tuple(read_cell(k, is_reverse) for is_reverse in (False, True)[: 1 + structure["bidirectional"]]))
        for k in layer_indices
    ]


def _is_weight(name: str) -> bool:
    stored = torch_names.parse_name(name)
    return not stored.prefix if stored else name.startswith(("weight_", "bias_", "parametrizations."))


def _belongs_to_cell(name: str) -> bool:
    return _is_weight(name) or (not torch_names.parse_name(name) and bool(_CELL_TENSOR.search(name)))
