"""One call of a layer: its tensors, arguments, options and weights, read so that none is ignored by accident."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.keras.calls import decode_value
from pylstm.formats.keras.tree import LayerNode
from pylstm.models.builder import GraphBuilder, Tensor
from pylstm.models.keras import versions
from pylstm.models.keras.connectivity import flatten_structure
from pylstm.models.operations.base import Operation, Shape

# These affect training or initialization, or repeat the input's shape.
_IGNORED_OPTIONS = {"name", "trainable", "dtype", "autocast", "synchronized", "fused", "sparse", "input_length"}
_IGNORED_OPTIONS |= {"dropout", "seed", "function"}
_IGNORED_SUFFIXES = ("_initializer", "_regularizer", "_constraint", "momentum", "input_shape")


@dataclass
class ConversionContext:
    builder: GraphBuilder
    carry_masks: bool | None
    weights: dict[LayerNode, Any] = field(default_factory=dict)  # loaded once, however often a layer is called
    stateful_layers: set[LayerNode] = field(default_factory=set)  # those that have been called
    call_counter: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def count_call(self) -> None:
        """Shared nested models can expand to exponentially many calls."""
        limits.check_limit(next(self.call_counter), limits.MAX_NODES, "The number of layer calls")


class LayerCall:
    """`check_all_read` rejects any option or argument that is set and that the converter did not read."""

    def __init__(
        self, layer: LayerNode, first_argument: Any, arguments: Mapping[str, Any], context: ConversionContext
    ) -> None:
        self.layer, self.name, self.version = layer, layer.name, layer.version
        self.first_argument, self.arguments, self.context = first_argument, arguments, context
        self.builder = context.builder
        self._read_options, self._read_arguments = set(_IGNORED_OPTIONS), {"mask", "name"}

    def get_inputs(self, min_count: int = 1, max_count: float = np.inf) -> list[Tensor]:
        inputs = flatten_structure(self.first_argument)
        if not min_count <= len(inputs) <= max_count:
            self.fail(f"is called with {len(inputs)} inputs")
        if not all(isinstance(item, Tensor) for item in inputs):
            self.fail("is called with a constant input")
        return inputs

    @property
    def x(self) -> Tensor:
        """The only input."""
        return self.get_inputs(1, 1)[0]

    @property
    def shape(self) -> Shape:
        return self.x.shape

    def apply_operation(self, operation: Operation, x: Tensor | None = None) -> Tensor:
        return self.builder.add_real(operation, x or self.x)

    def get_argument(self, name: str, position: int = 0, default: Any = None) -> Any:
        """Return an argument of the call. Keras 3 records a positional one by its `position`, counted from 1."""
        keys = name, f"argument {position}"
        self._read_arguments.update(keys)
        return next((self.arguments[key] for key in keys if key in self.arguments), default)

    def get_mask_argument(self, name: str = "mask", position: int = 0) -> Any:
        """Return an explicit mask, or a list of masks and None."""

        def convert_mask(mask: Any) -> Tensor | None:
            if mask is not None and not isinstance(mask, Tensor):
                self.fail(f"is called with a constant {name}")
            return mask and self.builder.to_boolean(mask)

        value = self.get_argument(name, position)
        return list(map(convert_mask, value)) if isinstance(value, list) else convert_mask(value)

    def get_input_mask(self) -> Tensor | None:
        """Return the mask that the layer reads: the explicit one, or else that of its first input."""
        return flatten_structure(self.get_mask_argument())[0] or self.get_inputs()[0].mask

    def get_propagated_mask(self) -> Tensor | None:
        """Return the mask that a layer which supports masking attaches to its output."""
        if versions.KERAS_3 <= self.version < versions.MASK_ARGUMENT_PROPAGATES:
            return self.get_inputs()[0].mask
        return self.get_input_mask()

    def get_carried_mask(self) -> Tensor | None:
        """Like `get_propagated_mask`, for a recurrent layer or a TimeDistributed."""
        mask, carry_masks = self.get_propagated_mask(), self.context.carry_masks
        if mask and carry_masks is None and self.version > versions.RECURRENT_LAYERS_DROP_MASKS:
            error = (
                f"The output depends on a mask that passes through layer {self.name!r}, which drops it in Keras 3.16.0 "
                "and propagates it in earlier versions. A later Keras saved this model. Pass carry_masks=True if that "
                "version propagates it, and otherwise carry_masks=False."
            )
            return replace(mask, error=error)
        is_carried = self.version != versions.RECURRENT_LAYERS_DROP_MASKS if carry_masks is None else carry_masks
        return mask if is_carried else None

    def get_option(self, key: str, default: Any = None) -> Any:
        self._read_options.add(key)
        value = decode_value(self.layer.config.get(key))
        return default if value is None else value

    def get_sizes(self, key: str, count: int, default: Any = None, minimum: int = 1) -> tuple[int, ...]:
        """Return `count` integers. Keras stores them as a list, or as one integer for all."""
        value = self.get_option(key, default)
        sizes = tuple(value) if isinstance(value, list | tuple) else (value,) * count
        if len(sizes) != count or not all(type(size) is int and size >= minimum for size in sizes):
            self.reject_option(key)
        return sizes

    def get_size(self, key: str, default: int | None = None) -> int:
        return self.get_sizes(key, 1, default)[0]

    def get_choice(self, key: str, *choices: Any) -> Any:
        """The first choice is the default."""
        value = self.get_option(key, choices[0])
        return value if value in choices else self.reject_option(key)

    def get_axes(self, default: int | None = -1) -> tuple[int, ...]:
        """Return the option "axis" as sorted non-negative indices."""
        value = self.get_option("axis", default)
        return () if value is None else self.normalize_axes(value, len(self.shape))

    def normalize_axes(self, value: Any, sample_rank: int) -> tuple[int, ...]:
        axes = value if isinstance(value, list) else [value]
        if not all(type(axis) is int and 0 < abs(axis) <= sample_rank for axis in axes):
            self.fail(f"has axis={value!r} for an input of rank {sample_rank + 1}, whose axis 0 is the batch")
        return tuple(sorted({axis % (sample_rank + 1) for axis in axes}))

    def get_weights(self, layer: LayerNode | None = None) -> dict[str, np.ndarray]:
        """Return the weights of this layer, or of a sublayer, by role."""
        self._read_options |= {"use_bias", "center", "scale"}
        if (layer := layer or self.layer) not in self.context.weights:
            self.context.weights[layer] = {role: np.array(array) for role, array in layer.load_arrays().items()}
        return self.context.weights[layer]

    def get_weight(self, role: str, *shape: Any, layer: LayerNode | None = None) -> np.ndarray:
        """Return a weight of the given shape, or zeros if the configuration omits it."""
        if role not in (weights := self.get_weights(layer)):
            weights[role] = np.zeros(shape, np.float32)
        if weights[role].shape != shape:
            raise FormatError(f"Layer {self.name!r} requires a {role} of shape {shape}, but has {weights[role].shape}.")
        return weights[role]

    def align_weight(self, axes: tuple[int, ...], array: Any) -> np.ndarray:
        """Return an array with one element per position on `axes`, in float64 and of sample rank."""
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.shape, 1)]
        array = np.asarray(array, np.float64)
        if None in shape or array.size != np.prod(shape):
            raise FormatError(f"Layer {self.name!r} has a weight of shape {array.shape}, but an input of {self.shape}.")
        return array.reshape(shape)

    def align_constant(self, value: Any, sample_rank: int) -> np.ndarray:
        """Return a constant operand as a scalar or an array of sample rank, by NumPy's broadcasting rule."""
        array = np.asarray(value)
        if array.dtype.kind not in "fiub" or array.shape[: max(array.ndim - sample_rank, 0)] not in ((), (1,)):
            self.fail(f"has the constant {value!r:.60}, which is not numeric or not the same for every sample")
        shape = ((1,) * sample_rank + array.shape)[array.ndim :] if array.ndim else ()
        return array.astype(np.float64).reshape(shape)

    def check_not_integers(self, *operands: Any) -> None:
        """Reject integer arithmetic, which in floating point would round above 2^24, and neither wrap nor truncate."""
        if all(map(is_integer_operand, operands)):
            self.fail("computes on integers without a cast to a floating-point dtype")

    def reject_option(self, key: str) -> NoReturn:
        self.fail(f"has {key}={self.layer.config.get(key)!r:.200}")

    def fail(self, predicate: str) -> NoReturn:
        raise FormatError(self.describe_unsupported(predicate))

    def describe_unsupported(self, predicate: str) -> str:
        return f"Layer {self.name!r} ({self.layer.class_name}) {predicate}, which is not supported."

    def ignore_options(self) -> None:
        self._read_options.update(self.layer.config)

    def check_all_read(self) -> None:
        for key, value in self.layer.config.items():
            if value and key not in self._read_options and not key.endswith(_IGNORED_SUFFIXES):
                self.reject_option(key)
        for key, value in self.arguments.items():
            if key not in self._read_arguments and value is not False:
                is_tensor = isinstance(value, Tensor)
                self.fail(f"is called with {key}={f'<output of {value.producer}>' if is_tensor else value!s:.80}")


def is_integer_operand(operand: Any) -> bool:
    return operand.is_integer if isinstance(operand, Tensor) else np.asarray(operand).dtype.kind in "iu"


def get_policy_dtype(layer: LayerNode) -> str:
    """Return "float64" if that is the layer's dtype policy. pylstm widens any other policy to "float32"."""
    policy = layer.config.get("dtype")
    name = policy.get("config", {}).get("name") if isinstance(policy, dict) else policy
    return "float64" if name == "float64" else "float32"
