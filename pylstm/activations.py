"""Activation functions of recurrent cells, identified by name."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pylstm.errors import InputError
from pylstm.serialization import Serializable

# Each function, with the number of parameters (alpha, then beta) that it takes.
PARAMETER_COUNTS = {
    "sigmoid": 0,
    "tanh": 0,
    "identity": 0,
    "relu": 0,
    "relu6": 0,
    "softsign": 0,  # x / (1 + |x|)
    "softplus": 0,  # log(1 + e^x)
    "silu": 0,  # x * sigmoid(x)
    "selu": 0,
    "exponential": 0,
    "leaky_relu": 1,  # alpha * x below 0
    "thresholded_relu": 1,  # x above alpha, else 0
    "elu": 1,  # alpha * (e^x - 1) below 0
    "affine": 2,  # alpha * x + beta
    "scaled_tanh": 2,  # alpha * tanh(beta * x)
    "hard_sigmoid": 2,  # alpha * x + beta, clipped to [0, 1]
}


@dataclass(frozen=True)
class Activation(Serializable):
    """A function from `PARAMETER_COUNTS`, with its parameters. Unused parameters are 0."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in PARAMETER_COUNTS:
            raise InputError(f"{self.name!r} is not a known activation. The choices are {', '.join(PARAMETER_COUNTS)}.")
        for position, field in enumerate(("alpha", "beta")):
            value = float(getattr(self, field))
            if not math.isfinite(value) or (value and position >= PARAMETER_COUNTS[self.name]):
                raise InputError(f"{field}={value} is not valid for the activation {self.name}.")
            object.__setattr__(self, field, value)

    def __str__(self) -> str:
        """The string form that `parse_activation` accepts."""
        for name, activation in _ALIASES.items():
            if activation == self:
                return name
        return ":".join([self.name, *map(repr, (self.alpha, self.beta)[: PARAMETER_COUNTS[self.name]])])


SIGMOID = Activation("sigmoid")
TANH = Activation("tanh")
IDENTITY = Activation("identity")

_ALIASES = {
    "hard_sigmoid_0.2": Activation("hard_sigmoid", 0.2, 0.5),
    "hard_sigmoid_1/6": Activation("hard_sigmoid", 1 / 6, 0.5),
}


def parse_activation(value: str | Activation, argument_name: str) -> Activation:
    """Parse a name ("relu", "hard_sigmoid_0.2"), or a name with its parameters ("leaky_relu:0.1")."""
    if isinstance(value, Activation):
        return value
    if value == "hard_sigmoid":
        raise InputError(
            f"{argument_name}='hard_sigmoid' does not specify the slope. Pass 'hard_sigmoid_0.2' (Keras 2, ONNX) "
            "or 'hard_sigmoid_1/6' (Keras 3, torch)."
        )
    text = "identity" if value == "linear" else str(value)
    if text in _ALIASES:
        return _ALIASES[text]
    name, *parameters = text.split(":")
    if PARAMETER_COUNTS.get(name) == len(parameters):
        try:
            return Activation(name, *map(float, parameters))
        except ValueError as error:
            raise InputError(f"{argument_name} is {value!r}: {error}") from None
    choices = [
        ":".join([function_name, *("ALPHA", "BETA")[:parameter_count]])
        for function_name, parameter_count in PARAMETER_COUNTS.items()
    ]
    raise InputError(f"{argument_name} is {value!r}, but must be one of {', '.join([*choices, *_ALIASES])}.")
