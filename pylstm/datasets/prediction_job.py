"""The job of a whole Keras model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pylstm.datasets.job import InputSpec, Job, Shape, count_elements
from pylstm.datasets.roles import Role
from pylstm.datasets.sequences import Sequences, lengths_to_offsets
from pylstm.errors import InputError
from pylstm.models import Model
from pylstm.models.graph import Graph


class PredictionJob(Job):
    """A model bounds the memory of its own layers, so only its inputs and outputs determine the batch size."""

    description: Graph

    def __post_init__(self) -> None:
        if self.options.final or self.options.time_major:
            raise InputError("A whole model is batch-major and gives predictions, so omit final and time_major.")
        if name := self.description.stateful_layer:
            raise InputError(
                f"Layer {name!r} is stateful, so its predictions depend on previous calls, but the rows of a data set "
                "are independent. Call `p, state = model(x, state)` from Python."
            )

    @cached_property
    def inputs(self) -> list[InputSpec]:
        return [
            InputSpec(
                spec.name,
                spec.shape,
                is_sequence=spec.has_time and not spec.vectorizer,
                is_integer=bool(spec.token_count),
                is_text=bool(spec.vectorizer),
                required_steps=spec.shape[0] if spec.enforces_length and spec.shape else None,
            )
            for spec in self.description.inputs
        ]

    @property
    def result_names(self) -> list[str]:
        return [self.options.prefix + name for name in get_result_names(len(self.description.outputs))]

    @property
    def supported_roles(self) -> frozenset[Role]:
        return frozenset([Role.LENGTHS] if sum(spec.is_sequence for spec in self.inputs) == 1 else [])

    def predict_outputs(self, inputs: Sequence[Any], lengths: np.ndarray | None) -> list[Any]:
        """`inputs` has an array or a list of sequences for each input. `lengths` describes the primary input."""
        input_lengths = [lengths if k == self.primary_index else None for k in range(len(inputs))]
        # With batch_size=1, a text is not padded to the length of its neighbors, so rows stay independent.
        return self.model.predict_flat(inputs, None if lengths is None else input_lengths, batch_size=1)

    def compute_outputs(self, inputs: Sequence[Sequences], arguments: Mapping[Role, np.ndarray]) -> list[Sequences]:
        """A row that is null in any input is null in every output."""
        is_null, lengths = np.any([x.is_null for x in inputs], axis=0), arguments.get(Role.LENGTHS)
        rows, stored_lengths = np.flatnonzero(~is_null), inputs[self.primary_index].lengths
        if not len(rows):
            return [self._create_empty_output(shape, is_null) for shape in self.description.output_shapes]
        if lengths is None or np.array_equal(lengths[rows], stored_lengths[rows]):
            groups, lengths = [rows], None
        else:  # padded rows: each padded length is one dense batch
            groups = [rows[stored_lengths[rows] == length] for length in np.unique(stored_lengths[rows])]
        group_outputs = [self._predict_rows(inputs, group, lengths) for group in groups]
        order = np.argsort(np.concatenate(groups))
        outputs = []
        for chunks in zip(*group_outputs, strict=True):
            y, step_counts = Sequences.concatenate_rows(chunks).take_rows(order), np.zeros(len(is_null), np.int64)
            step_counts[rows] = y.lengths
            outputs.append(Sequences(y.steps.astype(self.dtype, copy=False), lengths_to_offsets(step_counts), is_null))
        return outputs

    def _predict_rows(
        self, inputs: Sequence[Sequences], rows: np.ndarray, lengths: np.ndarray | None
    ) -> list[Sequences]:
        is_padded = lengths is not None
        samples = [_to_samples(spec, x.take_rows(rows), is_padded) for spec, x in zip(self.inputs, inputs, strict=True)]
        return list(map(_to_sequences, self.predict_outputs(samples, None if lengths is None else lengths[rows])))

    def _create_empty_output(self, shape: Shape, is_null: np.ndarray) -> Sequences:
        if None in shape[1:]:
            raise InputError(f"In Parquet, only an output's first axis may be dynamic, got {shape}. Use a .npz file.")
        steps = np.empty([0, *(size or 0 for size in shape[1:])], self.dtype)
        return Sequences(steps, np.zeros(len(is_null) + 1, np.int64), is_null)

    def _create_model(self) -> Model:
        return Model(self.description, **self.settings)

    def _compute_model_digest(self) -> str:
        return self.description.digest()

    def _get_values_per_step(self) -> int:
        shapes = [spec.shape for spec in self.inputs] + self.description.output_shapes
        return max(count_elements(shape[1:]) for shape in shapes)

    def _get_values_per_row(self) -> int:
        return sum(map(count_elements, self.description.output_shapes))


def get_result_names(output_count: int) -> list[str]:
    """Outputs are numbered, because a layer with several outputs gives them all its own name."""
    return ["y"] if output_count == 1 else [f"y_{k}" for k in range(output_count)]


def _to_samples(spec: InputSpec, x: Sequences, is_padded: bool) -> np.ndarray | list[np.ndarray]:
    """A dense batch if the rows have the input's shape or are padded, and otherwise a list of sequences."""
    lengths, steps = x.lengths, x.steps.reshape(len(x.steps), *[spec.step_width] * (len(spec.shape) > 1))
    if not spec.is_sequence:
        return steps.reshape(len(lengths), *(size or 1 for size in spec.shape))
    if is_padded or (lengths == (spec.shape[0] or lengths[0])).all():
        return steps.reshape(len(lengths), lengths[0], *steps.shape[1:])
    return np.split(steps, x.offsets[1:-1])


def _to_sequences(y: np.ndarray | list[np.ndarray]) -> Sequences:
    if isinstance(y, list):
        return Sequences(np.concatenate(y), lengths_to_offsets(np.array(list(map(len, y)))), np.zeros(len(y), bool))
    return Sequences.from_dense(y if y.ndim > 1 else y[:, None])
