"""Maps the arguments of `predict` to a graph's inputs, and the graph's outputs to Keras's result structure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.models.graph import Graph, InputSpec
from pylstm.models.samples import Samples, parse_samples, parse_texts
from pylstm.support import arrays
from pylstm.support.arrays import Device

_KERAS_BATCH_SIZE = 32
_INDEXED_DATASET_CLASSES = {"PyDataset", "Sequence"}  # of Keras 3 and Keras 2
_ITERABLE_DATASET_CLASSES = {"DataLoader", "DatasetV2"}  # of torch and TensorFlow


def split_inputs(graph: Graph, x: Any) -> Sequence[Any]:
    """Return one item of x for each input. For a model with one input, a list is a list of samples."""
    if type(x) is np.ndarray and len(graph.inputs) == 1:  # the two most frequent forms come first, for speed
        return (x,)
    if type(x) is list and len(x) == len(graph.inputs) > 1 and not graph.requires_input_names:
        return x
    if isinstance(x, Mapping):
        if missing := [spec.name for spec in graph.inputs if spec.name not in x]:
            raise InputError(f"x has no entry for the input {missing[0]!r}. Its keys are {list(x)}.")
        return [x[spec.name] for spec in graph.inputs]
    if len(graph.inputs) == 1:
        is_input_list = isinstance(x, list | tuple) and len(x) == 1
        return x if is_input_list and getattr(x[0], "ndim", 0) == len(graph.inputs[0].shape) + 1 else [x]
    if graph.requires_input_names or not isinstance(x, list | tuple) or len(x) != len(graph.inputs):
        forms = "dict" if graph.requires_input_names else "list, tuple or dict"
        raise InputError(f"x must be a {forms} of the inputs {_get_names(graph)}, but got {describe_container(x)}.")
    return x


def split_lengths(graph: Graph, lengths: Any) -> Sequence[Any] | None:
    """Return the lengths, or None, for each input. A single array is accepted if one input has a time axis."""
    if lengths is None:
        return None
    names = _get_names(graph)
    if isinstance(lengths, Mapping):
        if unknown := [key for key in lengths if key not in names]:
            raise InputError(f"lengths has the key {unknown[0]!r}, but the inputs are {names}.")
        return [lengths.get(name) for name in names]
    if len(names) == 1:
        return [lengths]
    if isinstance(lengths, list | tuple) and len(lengths) == len(names):
        if all(item is None or isinstance(item, list | tuple) or getattr(item, "ndim", 0) for item in lengths):
            return lengths
    if sum(spec.has_time for spec in graph.inputs) != 1:
        raise InputError(f"lengths must be a dict by input name, or a list with an array or None for each of {names}.")
    return [lengths if spec.has_time else None for spec in graph.inputs]


def parse_inputs(
    graph: Graph, device: Device, inputs: Sequence[Any], lengths: Sequence[Any] | None, batch_size: Any = None
) -> list[Samples]:
    parsed = []
    for index, (spec, x) in enumerate(zip(graph.inputs, inputs, strict=True)):
        name, input_lengths = get_argument_name(graph, spec), lengths[index] if lengths else None
        if not spec.vectorizer:
            samples = parse_samples(spec, device, x, input_lengths, name)
            is_empty_list = isinstance(samples.x, list) and not samples.x
            parsed.append(replace(samples, shape=graph.example_shapes[index]) if is_empty_list else samples)
        elif input_lengths is None:
            parsed.append(parse_texts(spec, x, name, _parse_count(batch_size, "batch_size") or _KERAS_BATCH_SIZE))
        else:
            raise InputError(f"lengths does not apply to {name}, which consists of strings.")
    if len(set(counts := [len(samples.x) for samples in parsed])) > 1:
        raise InputError(f"The inputs {_get_names(graph)} must have the same number of samples, but have {counts}.")
    return parsed


def check_step_counts(graph: Graph, inputs: Sequence[Samples]) -> None:
    """Reject a dense batch whose number of steps Keras would reject."""
    for spec, samples in zip(graph.inputs, inputs, strict=True):
        if (
            spec.enforces_length
            and samples.lengths is None
            and spec.value_shape[:1] not in ((None,), samples.shape[:1])
        ):
            raise InputError(
                f"{get_argument_name(graph, spec)} has shape {samples.x.shape}, but the model was built for "  # type: ignore[union-attr]
                f"{spec.shape[0]} steps. To run another number of steps, pass a list of sequences, or lengths=."
            )


def get_argument_name(graph: Graph, spec: InputSpec) -> str:
    return "x" if len(graph.inputs) == 1 else f"x[{spec.name!r}]"


def iter_dataset_batches(x: Any, steps: Any) -> Iterator[Any] | None:
    """Return the inputs of up to `steps` batches, or None if x is not a generator or a dataset."""
    if isinstance(x, (np.ndarray, list, tuple, dict)):
        return None
    class_names = {base.__name__ for base in type(x).__mro__ if base.__module__ != "collections.abc"}
    if class_names & _INDEXED_DATASET_CLASSES:
        batch_count = x.num_batches if hasattr(x, "num_batches") else len(x)
        if batch_count is None and steps is None:
            raise InputError("x is an infinite dataset, so steps must give the number of batches.")
        x = map(x.__getitem__, range(_parse_count(steps, "steps") if batch_count is None else batch_count))
    elif not (isinstance(x, Iterator) or class_names & _ITERABLE_DATASET_CLASSES):
        return None
    return map(_get_batch_inputs, islice(x, _parse_count(steps, "steps")))


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Join one output's batches into an array, or into a list of samples if their shapes differ."""
    if any(isinstance(batch, list) or batch.shape[1:] != batches[0].shape[1:] for batch in batches):
        return [sample for batch in batches for sample in batch]
    parts = [arrays.as_array(batch, "y") for batch in batches]
    return arrays.get_result_converter(batches[0])(arrays.get_namespace(parts[0]).concatenate(parts))


def pack_outputs(structure: Any, outputs: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return outputs[structure]
    if isinstance(structure, dict):
        return {key: pack_outputs(item, outputs) for key, item in structure.items()}
    return [pack_outputs(item, outputs) for item in structure]


def describe_container(value: Any) -> str:
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list) else "")


def _get_batch_inputs(batch: Any) -> Any:
    if not isinstance(batch, tuple | list):
        return batch
    if not 1 <= len(batch) <= 3:
        raise InputError(f"A batch must be x, (x,), (x, y) or (x, y, weights), but got {describe_container(batch)}.")
    return batch[0]


def _parse_count(value: Any, name: str) -> Any:
    if value is not None and not (isinstance(value, int | np.integer) and value > 0):
        raise InputError(f"{name} must be a positive integer or None, but got {value!r}.")
    return value


def _get_names(graph: Graph) -> list[str]:
    return [spec.name for spec in graph.inputs]
