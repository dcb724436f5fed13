"""`Model`, the object that users call for predictions."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from pylstm.errors import InputError
from pylstm.models import arguments, migration, serialization
from pylstm.models.backend import Backend
from pylstm.models.graph import Graph, LayerSummary
from pylstm.models.operations.base import Context
from pylstm.models.pipeline import Pipeline
from pylstm.models.time_axis import TimeAxisAnalysis
from pylstm.runtime.state import map_arrays
from pylstm.serialization import Serializable
from pylstm.support import arrays

_OMITTED: Any = object()


class Model(Serializable):
    """A whole Keras model, packed for one device and precision. It is thread-safe.

    `pylstm.load_model` creates one. It pickles as its graph and its settings.
    """

    def __init__(
        self, graph: Graph, *, device: str = "cpu", precision: str | None = None, threads: int | None = None
    ) -> None:
        graph = migration.migrate_chain(graph) if isinstance(graph, migration.LegacyRecord) else graph
        self.graph = graph  # for pylstm's own modules
        self._backend = Backend(device, graph.dtype if precision is None else precision, threads)
        self._predictor = None if graph.stateful_layer else Pipeline(graph, self._backend)

    def __repr__(self) -> str:
        kinds, settings = ", ".join(layer.kind for layer in self.layers), f"device={self.device!r}"
        return f"Model({self.input_shape} -> {kinds} -> {self.output_shape}, {settings}, precision={self.precision!r})"

    @property
    def layers(self) -> tuple[LayerSummary, ...]:
        """Each layer's name, kind and output shape, in execution order."""
        return self.graph.layers

    @property
    def input_names(self) -> list[str]:
        return [spec.name for spec in self.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.graph.outputs]

    @property
    def input_shape(self) -> Any:
        """The shape of one sample, or a list of them for several inputs. None is an axis of any length."""
        shapes = [spec.shape for spec in self.graph.inputs]
        return shapes[0] if len(shapes) == 1 else shapes

    @property
    def output_shape(self) -> Any:
        """The shape of one sample of each output, in the structure that `predict` returns."""
        return arguments.pack_outputs(self.graph.output_structure, self.graph.output_shapes)

    @property
    def settings(self) -> dict[str, Any]:
        """Its `device`, `precision` and `threads`."""
        return dict(self._backend.settings)

    @property
    def device(self) -> str:
        return self._backend.device.name

    @property
    def precision(self) -> str:
        return self._backend.settings["precision"]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of predictions."""
        return self._backend.dtype

    def with_settings(self, **settings: Any) -> Model:
        """Return the same model on another device, or with another precision or thread count."""
        return Model(self.graph, **self.settings | settings)

    def digest(self) -> str:
        """Return a hash of the layers and their weights, which is independent of the settings."""
        return self.graph.digest()

    def predict(
        self, x: Any, *, lengths: Any = None, batch_size: Any = None, verbose: Any = None, steps: Any = None
    ) -> Any:
        """Return what Keras's `predict` returns, in the array type of x.

        x:        (B, *input_shape), or a list of sequences of any lengths, each of which runs as if it were alone.
                  For several inputs, a list, a tuple or a dict by input name. Or a generator or dataset of batches.
        lengths:  each padded sequence's length. Padding is ignored, and output steps past the end are 0.
                  For several inputs, a list or a dict.
        steps:    the number of batches to take from a generator or dataset.

        `verbose` has no effect. `batch_size` only sets how a TextVectorization without an output length pads.
        """
        graph = self.graph
        if type(x) in (np.ndarray, list) and lengths is None and steps is None:
            outputs = self.predict_flat(arguments.split_inputs(graph, x), None, batch_size)
        elif (batches := arguments.iter_dataset_batches(x, steps)) is None:
            if steps is not None:
                raise InputError(
                    f"steps applies to a generator or a dataset, but x is {arguments.describe_container(x)}."
                )
            outputs = self.predict_flat(
                arguments.split_inputs(graph, x), arguments.split_lengths(graph, lengths), batch_size
            )
        elif lengths is None:
            results = [self.predict_flat(arguments.split_inputs(graph, batch), None, sys.maxsize) for batch in batches]
            if not results:
                raise InputError(f"x is {arguments.describe_container(x)} that yields no batches.")
            outputs = [arguments.concatenate_batches(output) for output in zip(*results, strict=True)]
        else:
            raise InputError("lengths cannot be combined with a generator or a dataset.")
        return outputs[0] if graph.output_structure == 0 else arguments.pack_outputs(graph.output_structure, outputs)

    def predict_flat(
        self, inputs: Sequence[Any], lengths: Sequence[Any] | None = None, batch_size: Any = None
    ) -> list[Any]:
        """Like `predict`, with one item per input in `inputs` and `lengths`, and one per output in the result."""
        if (predictor := self._predictor) is None:
            raise InputError(
                f"Layer {self.graph.stateful_layer!r} is stateful, but predict keeps no state. "
                "Call `p, state = model(x, state)`, with None for the first state."
            )
        if lengths is None and (outputs := predictor.try_run_validated(inputs)):
            return outputs
        with self._backend.device.use_context(inputs[0]):
            parsed = arguments.parse_inputs(self.graph, self._backend.device, inputs, lengths, batch_size)
            arguments.check_step_counts(self.graph, parsed)
            return predictor.run_samples(parsed, None)

    def __call__(self, x: Any, state: Any = _OMITTED, *, lengths: Any = None, training: bool | None = None) -> Any:
        """Continue from `state`, and return `predictions, state`. x and `lengths` are as for `predict`.

        The state has one entry per recurrent layer: `(h, c)` for an LSTM and otherwise h, each (cells, B, H).
        None, for the state or for an entry, is zeros. A layer that restarts in every call returns None.

        Keras's call, `model(x, training=False)` without a state, returns only the predictions, as it does in Keras.
        """
        if training:
            raise InputError(f"training must be False, because a Model only runs inference, but got {training!r}.")
        if training is not None and state is _OMITTED:
            return self.predict(x, lengths=lengths)
        graph = self.graph
        inputs = arguments.split_inputs(graph, x)
        lengths = None if lengths is None else arguments.split_lengths(graph, lengths)
        outputs, state = self.call_flat(inputs, None if state is _OMITTED else state, lengths)
        return arguments.pack_outputs(graph.output_structure, outputs), state

    def call_flat(
        self, inputs: Sequence[Any], state: Any, lengths: Sequence[Any] | None = None
    ) -> tuple[list[Any], Any]:
        """Like a call, with one item per input in `inputs` and `lengths`, and a list of outputs."""
        pipeline, device, entries = self._stateful_pipeline, self._backend.device, self._parse_state(state)
        if lengths is None and (outputs := pipeline.try_run_validated(inputs, Context((), entries))):
            return outputs, tuple(entries)
        with device.use_context(inputs[0]):
            parsed = arguments.parse_inputs(self.graph, device, inputs, lengths)
            outputs, convert = pipeline.run_samples(parsed, entries), parsed[0].convert_result
            return outputs, tuple(entry if entry is None else map_arrays(convert, entry) for entry in entries)

    def save(self, path: str | os.PathLike[str], format: str | None = None, *, state: bool = False) -> None:
        """Write the whole model atomically as ONNX, with a dynamic batch axis.

        `state` adds inputs and outputs for the state, which a model with a stateful layer requires.
        """
        from pylstm.models.onnx import writer

        writer.save_model(self.graph, path, format, state, self.precision)

    def _to_fields(self) -> dict[str, Any]:
        return {"graph": serialization.encode_value(self.graph), **self.settings}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any], version: int) -> Self:
        return cls(**fields | {"graph": serialization.decode_value(fields["graph"])})

    @cached_property
    def _time_axes(self) -> TimeAxisAnalysis:
        return TimeAxisAnalysis(self.graph)

    @cached_property
    def _stateful_pipeline(self) -> Pipeline:
        return Pipeline(self._time_axes.assign_state(), self._backend)

    def _parse_state(self, state: Any) -> list[Any]:
        count = len(self.graph.recurrences)
        if state is None:
            return [None] * count
        self._time_axes.check_supports_state()
        if not isinstance(state, tuple | list) or len(state) != count:
            actual = arguments.describe_container(state)
            raise InputError(f"state must have one entry for each of the {count} recurrent layers, but got {actual}.")
        return [_parse_state_entry(entry) for entry in state]


def _parse_state_entry(entry: Any) -> Any:
    if isinstance(entry, tuple | list):
        return tuple([_parse_state_entry(item) for item in entry])
    return entry if entry is None else arrays.as_array(entry, "state")
