"""torch's names for the tensors of its recurrent modules, such as `weight_ih_l0` and `bias_hh_l1_reverse`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pylstm.kind import STANDALONE_KINDS, Kind

# The field of `Cell` that each role fills, in the order of torch's own list of parameters.
FIELDS = {"weight_ih": "W", "weight_hh": "R", "bias_ih": "bias", "bias_hh": "recurrent_bias", "weight_hr": "projection"}
_NAME = re.compile(
    r"(?P<prefix>.*?[./])??(?:parametrizations\.)?"
    rf"(?P<role>{'|'.join(FIELDS)})(?:_l(?P<layer>\d{{1,9}})(?P<reverse>_reverse)?)?"
    r"(?P<variant>_(?:g|v|u|raw|orig|mask)|\.original\d?)?",
    re.DOTALL,
)


class WeightName(NamedTuple):
    """One parameter of a module. `str` gives its name in torch."""

    role: str  # a key of FIELDS
    layer: int | None = None  # None in an LSTMCell or a GRUCell
    reverse: bool = False

    def __str__(self) -> str:
        return self.role if self.layer is None else f"{self.role}_l{self.layer}{'_reverse' * self.reverse}"

    @property
    def field(self) -> str:
        return FIELDS[self.role]


class StoredName(NamedTuple):
    """A key of a state dict."""

    prefix: str  # the module's path, with its final separator
    weight: WeightName
    variant: str  # what weight norm, weight drop, pruning or a parametrization added, such as "_g"


class ModuleSizes(NamedTuple):
    """A module's constructor arguments, inferred from its tensors."""

    kind: Kind | None  # None for a plain RNN
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    bidirectional: bool
    proj_size: int


def parse_name(key: str) -> StoredName | None:
    if not (match := _NAME.fullmatch(key)):
        return None
    weight = WeightName(match["role"], int(match["layer"]) if match["layer"] else None, bool(match["reverse"]))
    return StoredName(match["prefix"] or "", weight, match["variant"] or "")


def infer_structure(weights: Iterable[WeightName]) -> dict[str, Any]:
    """The `num_layers`, `bias` and `bidirectional` of a module that has these parameters."""
    weight_names = list(weights)
    return {
        "num_layers": 1 + max(weight.layer or 0 for weight in weight_names),
        "bias": any(weight.role.startswith("bias") for weight in weight_names),
        "bidirectional": any(weight.reverse for weight in weight_names),
    }


def infer_sizes(shapes: Mapping[str, Sequence[int]]) -> ModuleSizes:
    """Infer the sizes from the shapes of one module's or cell's parameters, by name. Other names are ignored."""
    weights = {name.weight: shape for key, shape in shapes.items() if (name := parse_name(key)) and not name.variant}
    first_layer_shapes = {weight.role: shape for weight, shape in weights.items() if not weight.layer}
    (row_count, input_size), width = first_layer_shapes["weight_ih"], first_layer_shapes["weight_hh"][1]
    proj_size, hidden_size = first_layer_shapes.get("weight_hr", (0, width))
    kind = next((kind for kind in STANDALONE_KINDS if row_count == len(kind.gates) * hidden_size), None)
    return ModuleSizes(kind, input_size, hidden_size, proj_size=proj_size, **infer_structure(weights))
