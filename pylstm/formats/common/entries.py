"""The items that a reader yields for a source, and the layers that are built from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pylstm.cell import Layer
from pylstm.formats.common.tensors import Tensors
from pylstm.kind import Kind
from pylstm.layers import LayerStack


class RequiredOption(NamedTuple):
    """An option that the source does not record and that has no single default, so the caller must pass it."""

    message: str


class Assumption(NamedTuple):
    """A statement that the source does not record and that no option sets, such as "each cell ran once"."""

    statement: str


class ParsedLayers(NamedTuple):
    """The layers of an entry, before the caller's overrides.

    `assumed` has what the source does not record. The caller must confirm each option in it (its value is the
    framework's default, or a `RequiredOption`) and each `Assumption`. Any other item is only reported.
    """

    layers: Sequence[Layer]
    assumed: Mapping[str, Any] = {}
    time_major: bool | None = False  # None if the source may take time first


class Entry(NamedTuple):
    """An LSTM or a GRU in a source. No tensor is read until `build` is called."""

    name: str
    format: str
    build: Callable[[], ParsedLayers]
    origin: tuple[str, ...] = ()
    kind: Kind = Kind.LSTM
    # Lists the source's other layers or operators. By default, the modules whose tensors `build` did not read.
    outside: Callable[[], Iterable[str]] | None = None

    def with_assumptions(self, assumed: Mapping[str, Any]) -> Entry:
        """A copy of this entry whose layers have additional assumptions."""

        def build() -> ParsedLayers:
            parsed = self.build()
            return parsed._replace(assumed={**parsed.assumed, **assumed})

        return self._replace(build=build)


class UnsupportedLayer(NamedTuple):
    """An unsupported recurrent layer or model, for the error message of a source without entries."""

    name: str
    description: str  # with its article: "a plain RNN"


class SourceTensors(NamedTuple):
    """Every named tensor of a source. A reader yields this before its entries, and `read_tensors` stops at it."""

    tensors: Tensors
    # True to try every framework's layout, or the function that finds the entries. In both cases, the tensors that
    # an entry does not read are listed in its `outside`.
    search: bool | Callable[[Tensors], SourceItems] = False
    parse_keras_model: Callable[[], Any] | None = None  # returns the `LayerNode`, if the source stores a configuration


class ContainerFormat(NamedTuple):
    """A value of `format=` that applies to a file, whichever framework's layout its entries have."""

    name: str


type SourceItems = Iterator[Entry | UnsupportedLayer | SourceTensors | ContainerFormat]


def find_chains[T](predecessors: Mapping[T, T | None]) -> Iterator[list[T]]:
    """Partition layers into chains in which each layer's only consumer is the next one."""
    consumer_counts = Counter(predecessors.values())
    successors = {
        lower: upper for upper, lower in predecessors.items() if lower in predecessors and consumer_counts[lower] == 1
    }
    for first, lower in predecessors.items():
        if lower not in successors:
            chain = [first]
            while chain[-1] in successors:
                chain.append(successors[chain[-1]])
            yield chain


@dataclass(frozen=True, eq=False, repr=False)
class EntryInfo(LayerStack):
    """One LSTM or GRU of a source. If it cannot be read, `problem` says why, and it has no layers."""

    format: str = ""  # the framework whose layout it has
    problem: str | None = None
    origin: tuple[str, ...] = ()  # by layer: an ONNX node's first output, a Keras layer's name; or torch's prefix
    outside: tuple[str, ...] = ()  # the source's other layers, operators or modules
    unconfirmed: tuple[str, ...] = ()  # the keys of `assumptions` that `read` requires confirmation for
    expected_kind: Kind = Kind.LSTM  # inferred from the tensor shapes, even if the entry cannot be read
    files: tuple[Path, ...] = ()  # from `read`: every file that was opened

    def __repr__(self) -> str:
        fields = ("name", "format", "kind", *(("problem",) if self.problem else ("layers", "assumptions")))
        return f"EntryInfo({', '.join(f'{key}={getattr(self, key)!r}' for key in fields)})"

    @property
    def default_precision(self) -> str:
        """A Keras layer has float64 weights only under a float64 policy, where its input may need that precision."""
        is_float64 = self.format == "keras" and any(cell.W.dtype.name == "float64" for cell in self.cells)
        return "float64" if is_float64 else "float32"

    @property
    def kind(self) -> Kind:
        return super().kind if self.layers else self.expected_kind
