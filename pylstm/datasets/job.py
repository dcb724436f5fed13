"""`Job`: a model and the options of a run, in a form that can be sent to a worker."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pylstm.datasets.roles import Role
from pylstm.datasets.sequences import Sequences
from pylstm.errors import InputError
from pylstm.support.locks import CallLock

type Progress = Callable[[int, int], object]  # completed rows, total rows
type Shape = tuple[int | None, ...]

BATCH_VALUES = 1 << 22  # the approximate element count of a batch, in the input or in any layer's output

_packing_lock = CallLock()


@dataclass(frozen=True)
class Summary:
    """The result of `run`."""

    rows: int  # in the output, including skipped parts
    parts: int = 1
    skipped: int = 0  # parts that an identical run had completed
    ignored: tuple[Path, ...] = field(default=(), compare=False)  # entries of an input directory that are not data


class RunOptions(NamedTuple):
    """The arguments of `run` that affect the output."""

    columns: tuple[tuple[str, ...], ...]  # for each input of the model
    roles: Mapping[Role, str | bool | None]
    flat: bool = False
    time_major: bool | None = None
    final: bool = False
    prefix: str = ""


class InputSpec(NamedTuple):
    """One input of a model."""

    name: str
    shape: Shape  # of one sample
    is_sequence: bool = True  # the first axis of a sample is time
    is_integer: bool = False
    is_text: bool = False
    required_steps: int | None = None  # the step count of a dense batch, where Keras enforces it

    @property
    def step_width(self) -> int:
        """The number of values in one step of a Parquet row."""
        if len(self.shape) > 2 or None in self.shape[1:]:
            raise InputError(
                f"A Parquet row contains steps of one fixed width, but input {self.name!r} has the sample shape "
                f"{self.shape}. Use a .npy or .npz file."
            )
        return count_elements(self.shape[1:])


@dataclass
class Job(ABC):
    """Pickles without the packed model. Each process packs it once, on first use."""

    description: Any  # the device-independent model
    settings: dict[str, Any]
    options: RunOptions
    _model: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:  # noqa: B027
        """A subclass validates the options here."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.description, self.settings, self.options)

    @property
    def model(self) -> Any:
        return _packing_lock.run(self._get_or_create_model)

    def _get_or_create_model(self) -> Any:
        if self._model is None:
            self._model = self._create_model()
        return self._model

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the results in a file. Neither Parquet nor .npy supports bfloat16."""
        return self.model.dtype if self.model.dtype.kind == "f" else np.dtype(np.float32)

    @property
    def primary_index(self) -> int:
        """The input that determines batch sizes, and that `lengths` describes: the first with a time axis."""
        return next((k for k, spec in enumerate(self.inputs) if spec.is_sequence), 0)

    @property
    def batch_steps(self) -> int:
        """The maximum total step count of a batch."""
        return max(1, BATCH_VALUES // self._get_values_per_step())

    @property
    def batch_rows(self) -> int:
        """The maximum sequence count of a batch."""
        return max(1, BATCH_VALUES // self._get_values_per_row())

    @property
    def batch_bytes(self) -> int:
        """The maximum size of a batch's rows in the input file, including columns that the model does not use."""
        return 8 * BATCH_VALUES

    def split_batches(self, offsets: np.ndarray) -> Iterator[tuple[int, int]]:
        """The [start, stop) range of sequences in each batch. There is at least one batch."""
        start, count, max_steps, max_rows = 0, len(offsets) - 1, self.batch_steps, self.batch_rows
        while True:
            max_stop = int(np.searchsorted(offsets, offsets[start] + max_steps, side="right")) - 1
            stop = min(max(max_stop, start + 1), start + max_rows, count)
            yield start, stop
            if stop == count:
                return
            start = stop

    def compute_fingerprint(self) -> str:
        """Differs between any two jobs whose results may differ by more than the rounding of an engine.

        Outputs store a hash of this text, so a change of its format makes them require `force`.
        """
        columns = self.options.columns
        options = columns[0] if len(columns) == 1 else columns, self.options.final, self.options.prefix
        return repr((self._compute_model_digest(), self.settings.get("precision", "float32"), options))

    @property
    @abstractmethod
    def inputs(self) -> Sequence[InputSpec]: ...

    @property
    @abstractmethod
    def result_names(self) -> list[str]:
        """The columns or arrays that the output adds."""

    @property
    @abstractmethod
    def supported_roles(self) -> frozenset[Role]: ...

    @abstractmethod
    def compute_outputs(self, inputs: Sequence[Sequences], arguments: Mapping[Role, np.ndarray]) -> list[Sequences]:
        """Each output for a batch of table rows. An output's first axis takes the place of the steps."""

    @abstractmethod
    def _create_model(self) -> Any: ...

    @abstractmethod
    def _compute_model_digest(self) -> str: ...

    @abstractmethod
    def _get_values_per_step(self) -> int: ...

    @abstractmethod
    def _get_values_per_row(self) -> int: ...


def count_elements(shape: Shape) -> int:
    """A dynamic axis counts as 1."""
    return math.prod(size or 1 for size in shape)


def create_exists_error(path: Path, detail: str = "") -> InputError:
    return InputError(f"{path} exists{detail}. Choose another output, or pass force=True to replace it.")
