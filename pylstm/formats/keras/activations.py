"""Resolves Keras activations, which a configuration gives as names, functions or layers."""

from __future__ import annotations

import re
from typing import Any

from pylstm.activations import Activation, parse_activation
from pylstm.formats.common.tensors import to_shortest_decimal
from pylstm.formats.keras.tree import Version, is_keras_module, is_serialized_layer

_SAME_NAME = "sigmoid tanh relu relu6 softsign softplus silu selu exponential linear".split()
# The functions of Keras 3's `keras.activations` that cells support.
ACTIVATIONS_BY_KERAS_NAME = {name: name for name in _SAME_NAME}
ACTIVATIONS_BY_KERAS_NAME |= {"elu": "elu:1", "leaky_relu": "leaky_relu:0.2", "hard_sigmoid": "hard_sigmoid_1/6"}
_KERAS_2_HARD_SIGMOID = "hard_sigmoid_0.2"
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu"}

# Keras 1 and 2 store only the name of any function. One that the saving version did not have is the user's own.
_FIRST_VERSIONS: dict[str, Version] = dict.fromkeys(
    "linear softmax softplus softsign relu elu tanh sigmoid hard_sigmoid".split(), ()
)
_FIRST_VERSIONS |= {"selu": (2,), "exponential": (2, 2), "swish": (2, 4), "gelu": (2, 4), "mish": (2, 13)}
_FIRST_VERSIONS |= dict.fromkeys(("leaky_relu", "log_softmax", "relu6", "silu"), (2, 6))
_TF_KERAS_2_3 = (2, 3, 0, 1)  # TensorFlow 2.2, which has swish. Keras 2.3 does not.

# Other modules, such as keras.applications, have different functions with the same names.
_FUNCTION_MODULE = re.compile(r".*\.(activations|backend|ops|nn|math)\b.*")
_KERAS_2_MODULE = re.compile(r"^(tf_keras|tensorflow)\b|\._?legacy\.")  # Keras 3 keeps Keras 2's backend functions
_KERAS_OPS_MODULE = re.compile(r"keras(_core)?(\.src)?\.(ops|backend)\b")


def resolve_function(value: Any, version: Version) -> str | None:
    """Return the name of the function in Keras 3's `keras.activations` that computes the same as `value`.

    Two functions are not in that module: "gelu_approximate" (`keras.ops.gelu`) and "hard_sigmoid_0.2" (Keras 2).
    Returns None for a layer, a lambda or a user-defined function.
    """
    if isinstance(value, dict):
        name, module = value.get("config"), str(value.get("module"))
        if value.get("class_name") != "function" or not (is_keras_module(module) and _FUNCTION_MODULE.match(module)):
            return None
    else:
        name, module = "linear" if value is None else str(value), ""
        if not _is_builtin(name, version):
            return None
    if name == "hard_sigmoid" and (version < (3,) or _KERAS_2_MODULE.search(module)):
        return _KERAS_2_HARD_SIGMOID
    if name == "gelu" and _KERAS_OPS_MODULE.match(module):
        return "gelu_approximate"
    return _ALIASES.get(str(name), str(name))


def resolve_activation(value: Any, version: Version) -> Activation | None:
    """Return the activation that `value` computes, or None if cells do not support it."""
    if is_serialized_layer(value):
        return _parse_activation_layer(value, version) if is_keras_module(value.get("module", "keras")) else None
    name = resolve_function(value, version) or ""
    specification = name if name == _KERAS_2_HARD_SIGMOID else ACTIVATIONS_BY_KERAS_NAME.get(name)
    return parse_activation(specification, "activation") if specification else None


def describe_activation(value: Any, version: Version) -> str:
    """Format `value` for an error message, omitting the bytecode that a lambda's configuration contains."""
    if not isinstance(value, dict):
        origin = f"which Keras {'.'.join(map(str, version[:2]))} did not have"
        return repr(value) if resolve_function(value, version) else f"the user-defined function {value!r}, {origin}"
    if isinstance(name := value.get("config"), str):
        is_builtin = resolve_function(value, version)
        return f"{value['module']}.{name}" if is_builtin else f"the user-defined function {name!r}"
    return f"a {value['class_name']!r}" if is_serialized_layer(value) else "a lambda"


def _is_builtin(name: str, version: Version) -> bool:
    return version >= _FIRST_VERSIONS.get(name, (3,)) or (name, version) == ("swish", _TF_KERAS_2_3)


def _parse_activation_layer(layer: dict[str, Any], version: Version) -> Activation | None:
    class_name, config = layer["class_name"], layer["config"]
    if class_name == "Activation":
        return resolve_activation(config["activation"], version)
    if class_name == "ELU":
        return Activation("elu", to_shortest_decimal(config["alpha"]))
    if class_name not in ("ReLU", "LeakyReLU") or config.get("threshold"):
        return None
    slope, max_value = config.get("negative_slope", config.get("alpha")), config.get("max_value")
    if max_value is None:
        return Activation("leaky_relu", to_shortest_decimal(slope)) if slope else Activation("relu")
    return Activation("relu6") if max_value == 6 and not slope else None
