"""`LSTM` and `GRU`, the public model classes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from pylstm import formats
from pylstm.engines import create_engine
from pylstm.errors import InputError
from pylstm.kind import Kind
from pylstm.runtime.executor import Executor
from pylstm.runtime.gradients import Backward, Differentiator
from pylstm.runtime.streams import Streams
from pylstm.sequence import SequencePlan
from pylstm.serialization import Serializable
from pylstm.weights import Weights


class Recurrent(Serializable):
    """Weights packed for one device and precision. Calls are thread-safe.

    A pickle holds the weights and the settings. Unpickling packs the weights again.
    """

    kind: ClassVar[Kind]

    def __init__(
        self, weights: Weights, *, device: str = "cpu", precision: str = "float32", threads: int | None = None
    ) -> None:
        if not isinstance(weights, Weights):
            raise InputError(f"weights must be Weights, but it is a {type(weights).__name__}. Try pylstm.load.")
        if weights.kind != self.kind:
            required = "load_model" if weights.kind == Kind.RNN else weights.kind.name
            raise InputError(f"The weights are of kind {weights.kind!r}, so they need pylstm.{required}.")
        self.executor = Executor(weights, create_engine(device, precision, threads))  # for pylstm's own modules
        self._settings: dict[str, Any] = {"device": str(device), "precision": precision, "threads": threads}

    @staticmethod
    def from_weights(weights: Weights, **settings: Any) -> Recurrent:
        """An instance of the subclass for `weights.kind`."""
        return {Kind.LSTM: LSTM, Kind.GRU: GRU, Kind.RNN: SimpleRNN}[weights.kind](weights, **settings)

    def _to_fields(self) -> dict[str, Any]:
        return {"weights": self.weights, **self._settings}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any], version: int) -> Self:
        settings = dict(fields)
        return cls(settings.pop("weights"), **settings)

    def __repr__(self) -> str:
        settings = f"device={self.device!r}, precision={self.precision!r}, engine={self.engine!r}"
        return f"{self.kind.name}({self.weights!r}, {settings})"

    @property
    def weights(self) -> Weights:
        return self.executor.weights

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that were passed to the constructor."""
        return dict(self._settings)

    @property
    def device(self) -> str:
        return self.executor.device.name

    @property
    def precision(self) -> str:
        return self._settings["precision"]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of results."""
        return self.executor.dtype

    @property
    def engine(self) -> str:
        """The name of the implementation that runs the model, or of each one if layers use several."""
        return " + ".join(dict.fromkeys(group.name for group in self.executor.driver.groups))

    def __call__(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        offsets: Any = None,
        plan: SequencePlan | None = None,
        mask: Any = None,
        reset: Any = None,
        time_major: bool | None = None,
    ) -> tuple[Any, Any]:
        """Run sequences, and return `y, state`.

        x:        (T, I); (B, T, I), or (T, B, I) if `time_major`; a list of (T_i, I) arrays; or (N, I) with
                  `offsets` or `plan`. y has the same form and is the same kind of array.
        state:    (h, c) for an LSTM and h for a GRU, shaped (layers * directions, B, width), without B for (T, I)
                  input. None is zeros, or the initial state that the file stores.
        lengths:  each padded sequence's length. Padding is never read, and y is 0 there.
        mask:     False skips a step: the state passes through, and y is 0.
        reset:    True starts a new segment, which runs by itself from zero state.

        `time_major` defaults to `weights.time_major`. That is None if the source may take time first, as a torch state
        dict may. 3-D input then needs `time_major`, unless `lengths` or `state` fits only one order.
        """
        return self.executor.run_call(x, state, lengths, offsets, plan, mask, reset, time_major)

    def final(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        offsets: Any = None,
        plan: SequencePlan | None = None,
        mask: Any = None,
        reset: Any = None,
        time_major: bool | None = None,
    ) -> Any:
        """Return only the final state, without allocating the last layer's y. Arguments are as for `__call__`."""
        return self.executor.run_call(x, state, lengths, offsets, plan, mask, reset, time_major, False)[1]

    def trace(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        offsets: Any = None,
        plan: SequencePlan | None = None,
        mask: Any = None,
        reset: Any = None,
        time_major: bool | None = None,
    ) -> list[Any]:
        """Return each layer's `(y, cell_states)` for an LSTM, or y for a GRU. Arguments are as for `__call__`.

        The cell states of two directions are concatenated along the last axis.
        """
        return self.executor.run_trace(x, state, lengths, offsets, plan, mask, reset, time_major)

    def vjp(
        self,
        x: Any,
        state: Any = None,
        *,
        lengths: Any = None,
        offsets: Any = None,
        plan: SequencePlan | None = None,
        mask: Any = None,
        reset: Any = None,
        time_major: bool | None = None,
    ) -> tuple[Any, Any, Backward]:
        """Run the forward pass as `__call__` does, record a tape, and return `y, state, backward`.

        `backward(dy, dstate=None)` takes the gradients of a loss with respect to y and the final state, and returns
        those with respect to x, the initial state and the weights. It may be called more than once.
        """
        return self._differentiator.vjp(x, state, lengths, offsets, plan, mask, reset, time_major)

    @cached_property
    def _differentiator(self) -> Differentiator:
        return Differentiator(self.executor, self.precision)

    def step(self, frame: Any, state: Any = None, out: Any = None) -> tuple[Any, Any]:
        """Run one step of a forward-only model on an (I,) or (B, I) frame, and return `y, state`.

        `out=(y, state)` takes arrays like those of an earlier result and writes into them. Its state may be `state`.
        """
        executor = self.executor  # `Executor.run_step`, inlined to save a call
        return executor.fast_path.try_step(frame, state, out, None) or executor.run_step_fallback(frame, state, out)

    def streams(self) -> Streams:
        """A pool of live streams that share this model's weights."""
        return Streams(self.executor)


class LSTM(Recurrent):
    """A stack of LSTM layers, ready to run. Its state is `(h, c)`."""

    kind = Kind.LSTM


class GRU(Recurrent):
    """A stack of GRU layers, ready to run. Its state is h."""

    kind = Kind.GRU


class SimpleRNN(Recurrent):
    """A stack of plain RNN layers inside a whole model. Its state is h. This class is not public."""

    kind = Kind.RNN


def load(
    source: Any,
    name: str | Sequence[str] | None = None,
    *,
    device: str = "cpu",
    precision: str | None = None,
    threads: int | None = None,
    time_major: bool | None = None,
    **assume: Any,
) -> Recurrent:
    """Read an LSTM or a GRU (see `read`) and pack it for a device: "cpu", "cuda" or "cuda:N".

    The default `precision` is float32, or float64 for a Keras layer with a float64 policy.
    `time_major` sets the axis order of 3-D input for the calls that omit it: (T, B, I) if True, and (B, T, I) if False.
    """
    entry = formats.read(source, name, time_major=time_major, **assume)
    precision = entry.default_precision if precision is None else precision
    return Recurrent.from_weights(Weights.from_stack(entry), device=device, precision=precision, threads=threads)
