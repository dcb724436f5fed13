"""One recurrent layer as it appears in the graph: an LSTM or GRU node, or the steps of a decomposed cell."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

from pylstm.formats.common.entries import ParsedLayers
from pylstm.formats.onnx.graph import Node, Value
from pylstm.kind import Kind


@dataclass(frozen=True)
class LayerPorts:
    """The input and output sequences of a layer, by which layers are connected."""

    x: Value
    time_axis: int  # of x: 0 in (T, B, I) and 1 in (B, T, I)
    y: Value | None
    y_axes: str  # "TDBH", "BTDH" or, where the directions are one or already merged, "TBH" or "BTH"
    directions: Sequence[bool] = (False,)  # whether each runs in reverse
    hidden_size: int | None = None  # None if it is unknown until the weights are read
    lengths: Value | None = None
    is_sum: bool = False  # y is already the sum of two directions, which the graph may then halve

    @property
    def is_ragged(self) -> bool:
        """Whether the sequence lengths are a run-time input."""
        return bool(self.lengths and self.lengths.is_data_dependent)


@dataclass(frozen=True, eq=False)
class GraphLayer:
    node: Node  # the operator, or the producer of the first step's h
    kind: Kind
    parse: Callable[[], ParsedLayers]  # reads one layer, without the reversals and merges around it
    nodes: Collection[Node]  # all nodes that the layer covers
    ports: LayerPorts | None
    states: Sequence[Value | None] = ()  # the initial state
    weights_key: Hashable = None  # equal for operators that have the same weights and attributes
