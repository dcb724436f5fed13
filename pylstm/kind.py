"""Cell kinds, with the gates, state parts and options of each."""

from __future__ import annotations

from enum import StrEnum
from typing import NoReturn

from pylstm.errors import InputError

_COMMON_FIELDS = (
    "W",
    "R",
    "bias",
    "recurrent_bias",
    "initial_h",
    "activation",
    "gate_clip",
    "reverse",
)
_PROJECTION_FIELDS = ("projection", "proj_activation", "proj_clip")
_LSTM_FIELDS = (
    *_PROJECTION_FIELDS,
    "gate_activation",
    "peepholes",
    "initial_c",
    "forget_bias",
    "output_activation",
    "cell_clip",
    "coupled",
)


class Kind(StrEnum):
    """A cell kind. Members compare equal to their names: `Kind.GRU == "gru"`."""

    gates: str  # one letter for each block of rows in W, R and the biases, in order
    state_names: tuple[str, ...]  # the names of the state's parts. The first part is also the output.
    field_names: frozenset[str]  # the fields of `Cell` that apply to this kind

    LSTM = "lstm", "ifgo", ("h", "c"), _LSTM_FIELDS
    GRU = "gru", "rzn", ("h",), ("gate_activation", "reset_after")
    RNN = "rnn", "h", ("h",)  # Keras's SimpleRNN, supported only inside a whole model

    def __new__(cls, name: str, gates: str = "", state: tuple[str, ...] = (), fields: tuple[str, ...] = ()) -> Kind:
        kind = str.__new__(cls, name)
        kind._value_, kind.gates, kind.state_names, kind.field_names = (
            name,
            gates,
            state,
            frozenset(("kind", *_COMMON_FIELDS, *fields)),
        )
        return kind

    __repr__ = str.__repr__

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise InputError(f"kind must be one of {', '.join(map(repr, cls))}, but it is {value!r}.")


STANDALONE_KINDS = (Kind.LSTM, Kind.GRU)  # the kinds that can be read, run and saved outside a whole model


def parse_standalone_kind(value: str) -> Kind:
    if value not in STANDALONE_KINDS:
        raise InputError(f"kind must be one of {', '.join(map(repr, STANDALONE_KINDS))}, but it is {value!r}.")
    return Kind(value)
