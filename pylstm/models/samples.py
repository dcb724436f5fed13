"""Parses and validates one input of a model, in any of its forms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.models.backend import Backend
from pylstm.models.graph import InputSpec
from pylstm.models.operations.base import Shape, get_valid_steps
from pylstm.models.operations.linear import parse_token_ids
from pylstm.sequence.counts import parse_lengths
from pylstm.support import arrays
from pylstm.support.arrays import Array, Device


@dataclass(slots=True)
class Samples:
    x: Array | list[Array]  # (N, *shape), N sequences, or N strings in an object array
    shape: Shape  # of one sample: for a list, of the longest
    lengths: np.ndarray | None  # (N,), if they may differ
    xp: Any  # the library that holds x
    convert_result: Callable[[Array], Any]  # to the caller's array type

    def gather_rows(self, rows: np.ndarray | slice) -> tuple[Array, np.ndarray | None]:
        """Return those samples, padded with zeros, and their lengths if those differ."""
        if self.lengths is None:
            return self.x[rows], None
        xp, lengths = self.xp, self.lengths[rows]
        valid_steps = get_valid_steps(lengths, step_count := lengths.max())
        if isinstance(self.x, list):
            steps = xp.concatenate([self.x[row] for row in np.asarray(rows).tolist()])
            batch = xp.zeros(valid_steps.shape + steps.shape[1:], steps.dtype)
            batch[valid_steps] = steps
        else:
            mask = xp.asarray(valid_steps.reshape(valid_steps.shape + (1,) * (self.x.ndim - 2)))
            batch = xp.where(mask, self.x[rows, :step_count], 0)
        return batch, None if lengths.min() == step_count else lengths


def parse_samples(spec: InputSpec, device: Device, x: Any, lengths: Any, name: str) -> Samples:
    """`name` identifies x in error messages."""
    if spec.has_time and _is_sequence_list(spec, x):
        if lengths is not None:
            raise InputError(f"{name} is a list of sequences, which have their own lengths: omit lengths.")
        return _parse_sequence_list(spec, device, x, name)
    array = _parse_array(spec, device, x, name, is_batched=True)
    if lengths is not None:
        if not spec.has_time:
            raise InputError(f"lengths requires a time axis, but the samples of {name} have shape {spec.shape}.")
        check_padded(lengths := parse_lengths(lengths), array.shape)
    return Samples(array, array.shape[1:], lengths, arrays.get_namespace(array), arrays.get_result_converter(x))


def parse_texts(spec: InputSpec, x: Any, name: str, batch_size: int) -> Samples:
    """Without an output length, Keras pads the token ids of each `batch_size` strings to the longest of them."""
    texts, vectorizer = np.asarray(x, object), spec.vectorizer
    if texts.shape[1:] not in ((), (1,)) or not texts.ndim:
        raise InputError(f"{name} must be a list of strings, or an array of (batch, 1), but has shape {texts.shape}.")
    texts = np.array([_decode_text(text, f"{name}[{index}]") for index, text in enumerate(texts.ravel())], object)
    assert vectorizer
    convert_result = arrays.get_result_converter(None)
    if vectorizer.output_size or not len(texts):
        return Samples(texts, (vectorizer.output_size or 1,), None, np, convert_result)
    batches = [
        vectorizer.encode_batch(texts[start : start + batch_size].tolist())
        for start in range(0, len(texts), batch_size)
    ]
    if len({batch.shape[1] for batch in batches}) == 1:
        return Samples(np.concatenate(batches), batches[0].shape[1:], None, np, convert_result)
    sequences = [sequence for batch in batches for sequence in batch]
    lengths = np.array(list(map(len, sequences)))
    return Samples(sequences, (int(lengths.max()),), lengths, np, convert_result)


def create_batch_converter(spec: InputSpec, name: str, backend: Backend) -> Callable[[Array], Array]:
    """Return the function that validates one batch of an input, and moves it to the device."""
    to_device = backend.device.to_device
    dtype = np.dtype(np.int64 if spec.token_count else bool if spec.dtype == "bool" else backend.dtype)
    if not (spec.vectorizer or spec.token_count or "int" in spec.dtype):
        return lambda x: to_device(x, dtype)

    def convert_batch(x: Array) -> Array:
        if spec.vectorizer and x.dtype == object:
            x = spec.vectorizer.encode_batch(x)
        if spec.token_count:
            x = parse_token_ids(x, spec.token_count, name)
        elif not spec.vectorizer:
            x = arrays.to_host(x, name)
            if (is_invalid := x.astype(spec.dtype).astype(dtype) != x).any():
                expected = f"{spec.dtype} values that {dtype} represents exactly"
                raise InputError(f"{name} must contain {expected}, but has {x[is_invalid][0]}.")
        return to_device(x, dtype)

    return convert_batch


def check_padded(lengths: np.ndarray, shape: Shape) -> None:
    """Raise unless `lengths` is valid for a padded batch of `shape`."""
    if len(lengths) != shape[0]:
        raise InputError(f"lengths must have an entry for each of the {shape[0]} sequences, but has {len(lengths)}.")
    if lengths.max(initial=0) > shape[1]:
        raise InputError(f"lengths[{lengths.argmax()}] is {lengths.max()}, but the input has only {shape[1]} steps.")


def _decode_text(text: Any, name: str) -> str:
    text = text.numpy() if hasattr(text, "numpy") else text  # a TensorFlow string
    try:
        return text if isinstance(text, str) else str(text, "utf-8")
    except (TypeError, UnicodeDecodeError):
        raise InputError(f"{name} must be a string or UTF-8 bytes, but got {text!r:.80}.") from None


def _is_sequence_list(spec: InputSpec, x: Any) -> bool:
    """Nested lists of equal length are one array, as in Keras."""
    if isinstance(x, list | tuple):
        if len(x) > 1 and all(_is_single_step(spec, getattr(item, "shape", ())) for item in x):
            return False
        lengths = {len(item) if isinstance(item, list | tuple) else None for item in x}
        return len(lengths) != 1 or getattr(x[0], "ndim", 0) > 0
    return getattr(x, "ndim", 0) == 1 and x.dtype == object


def _parse_sequence_list(spec: InputSpec, device: Device, items: Any, name: str) -> Samples:
    sequences = [_parse_array(spec, device, item, f"{name}[{index}]", False) for index, item in enumerate(items)]
    lengths = np.array([len(sequence) for sequence in sequences], np.int64)
    xp = np if all(isinstance(sequence, np.ndarray) for sequence in sequences) else device.xp
    if len(step_shapes := {sequence.shape[1:] for sequence in sequences}) > 1:
        raise InputError(f"The sequences in {name} may differ only in length, but have steps of {sorted(step_shapes)}.")
    shape = sequences[lengths.argmax()].shape if sequences else spec.shape
    convert_result = arrays.get_result_converter(next(iter(items), None))
    return Samples([xp.asarray(sequence) for sequence in sequences], shape, lengths, xp, convert_result)


def _parse_array(spec: InputSpec, device: Device, value: Any, name: str, is_batched: bool) -> Array:
    """Return `value` as an array of the input's rank. As in Keras, a last axis of size 1 is added or removed."""
    array, expected = arrays.as_array(value, name), spec.shape
    device.check_device(array, name)
    original_shape, missing_rank = array.shape, len(expected) + is_batched - array.ndim
    if missing_rank == 1 and expected[-1:] == (1,) and not (is_batched and _is_single_step(spec, array.shape[1:])):
        array = array[..., None]
    elif missing_rank == -1 and array.shape[-1] == 1:
        array = array[..., 0]
    sizes = list(zip(expected, array.shape[is_batched:], strict=False))[spec.has_time :]
    if array.ndim != len(expected) + is_batched or any(size not in (None, actual) for size, actual in sizes):
        axes = ", ".join(["batch"] * is_batched + ["any" if size is None else str(size) for size in expected])
        hint = f" For one sample, pass {name}[None]." * (is_batched and missing_rank == 1)
        raise InputError(f"{name} must be ({axes}) for this model, but has shape {original_shape}.{hint}")
    return array


def _is_single_step(spec: InputSpec, shape: Shape) -> bool:
    """For samples of (60, 1), 60 arrays of shape (1,) are one sample's steps, and not 60 sequences of one step."""
    return shape == (1,) and spec.shape[1:] == (1,) and spec.shape[0] not in (1, None)
