"""Runs a graph over any number of samples, in batches of bounded size, so that memory use is constant."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pylstm.errors import InputError
from pylstm.models.arguments import get_argument_name
from pylstm.models.backend import Backend
from pylstm.models.executor import bind_graph
from pylstm.models.graph import Graph
from pylstm.models.operations.base import Context, Shape, ShapeMismatchError
from pylstm.models.samples import Samples, create_batch_converter
from pylstm.models.time_axis import TimeAxisAnalysis
from pylstm.runtime.state import flatten_arrays, map_arrays
from pylstm.support.arrays import HOST, Array, to_host

# A batch's largest array has at most this many elements, unless a single sample needs more.
MAX_HOST_ELEMENTS, MAX_GPU_ELEMENTS = 1 << 21, 1 << 26
_MAX_CACHED_SHAPES = 4096
_NO_LENGTHS_OR_STATE = Context()

type InputShapes = tuple[Shape, ...]


class BatchLayout(NamedTuple):
    output_shapes: list[Shape]
    batch_size: int


class Pipeline:
    """A graph that is bound to a backend. It is thread-safe."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph, self._device, self._dtype = graph, backend.device, backend.dtype
        analysis = TimeAxisAnalysis(graph)
        self._supports_padding, self._output_sources = analysis.supports_padding, analysis.get_output_sources()
        self._converters = [
            create_batch_converter(spec, get_argument_name(graph, spec), backend) for spec in graph.inputs
        ]
        with backend.device.use_context():
            self._run_graph = bind_graph(graph, backend)
        self._layouts: dict[InputShapes, BatchLayout] = {}
        self._validated_batch_sizes: dict[InputShapes, int] = {}

    @np.errstate(all="ignore")
    def try_run_validated(self, inputs: Sequence[Any], context: Context = _NO_LENGTHS_OR_STATE) -> list[Array] | None:
        """The fast path, for one batch of NumPy arrays whose shapes have already run as a dense batch on the CPU."""
        x = inputs[0]
        if len(inputs) == 1:
            if type(x) is not np.ndarray or x.dtype.kind not in "fiu" or not x.ndim:
                return None
            is_validated = len(x) <= self._validated_batch_sizes.get((x.shape[1:],), -1)
            return self._run_graph(context, [self._converters[0](x)]) if is_validated else None
        shapes: InputShapes = ()
        for item in inputs:
            if type(item) is not np.ndarray or item.dtype.kind not in "fiu" or not item.ndim or len(item) != len(x):
                return None
            shapes += (item.shape[1:],)
        is_validated = len(x) <= self._validated_batch_sizes.get(shapes, -1)
        return self._run_graph(context, self._convert_inputs(inputs)) if is_validated else None

    @np.errstate(all="ignore")
    def run_samples(self, inputs: Sequence[Samples], state: list[Any] | None) -> list[Any]:
        """Return the outputs in the caller's array type, and replace the entries of `state`."""
        first, shapes = inputs[0], tuple(samples.shape for samples in inputs)
        if any(samples.lengths is not None for samples in inputs):
            return self._run_ragged(inputs, state)
        count, (output_shapes, batch_size) = len(first.x), self._get_layout(shapes)
        has_text = any(spec.vectorizer for spec in self._graph.inputs)
        if self._device is HOST and not has_text and shapes in self._layouts:
            self._validated_batch_sizes[shapes] = batch_size
        if count <= batch_size:
            results = self._run_graph(Context((), state), self._convert_inputs([samples.x for samples in inputs]))
        else:
            results = [first.xp.empty((count, *shape), self._dtype) for shape in output_shapes]
            batches = (slice(start, start + batch_size) for start in range(0, count, batch_size))
            for rows, outputs in self._run_batches(inputs, batches, state):
                for result, y in zip(results, outputs, strict=True):
                    result[rows] = y
        return [first.convert_result(result) for result in results]

    def _run_ragged(self, inputs: Sequence[Samples], state: list[Any] | None) -> list[Any]:
        first, count = inputs[0], len(inputs[0].x)
        lengths = np.stack([samples.lengths for samples in inputs if samples.lengths is not None], axis=1)
        keys = list(map(tuple, lengths.tolist()))
        layouts = {key: self._get_layout(_replace_lengths(inputs, key)) for key in set(keys)}
        shapes = {key: layout.output_shapes for key, layout in layouts.items()}
        results = [
            self._allocate_result(inputs, index, list(shapes.values())) for index in range(len(self._output_sources))
        ]
        for rows, outputs in self._run_batches(
            inputs, self._plan_batches(inputs, lengths) if count else iter(()), state
        ):
            for index, (result, y) in enumerate(zip(results, outputs, strict=True)):
                if self._output_sources[index] is None:
                    result[rows] = y
                    continue
                for row, sample in zip(rows.tolist(), y, strict=True):
                    valid_region = tuple(map(slice, shapes[keys[row]][index]))
                    if isinstance(result, list):
                        result[row] = first.convert_result(sample[valid_region])
                    else:
                        result[row, *valid_region] = sample[valid_region]
        return [result if isinstance(result, list) else first.convert_result(result) for result in results]

    def _allocate_result(self, inputs: Sequence[Samples], index: int, output_shapes: list[list[Shape]]) -> Any:
        """Return a list for a sequence output that follows a list of sequences, and otherwise a zeroed array."""
        source, count = self._output_sources[index], len(inputs[0].x)
        shapes = {shapes[index] for shapes in output_shapes}
        if source is None and len(shapes) > 1:
            name = self._graph.outputs[index].name
            raise InputError(f"Output {name!r} does not have time as its first axis, so all lengths must be equal.")
        if source is not None and isinstance(inputs[source].x, list):
            return [None] * count
        if source is not None or not shapes:  # the result is as long as the padded input
            shapes.add(self._get_layout(tuple(samples.shape for samples in inputs)).output_shapes[index])
        return inputs[0].xp.zeros((count, *map(max, zip(*shapes, strict=True))), self._dtype)

    def _plan_batches(self, inputs: Sequence[Samples], lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each batch's rows. `lengths` is (N, ragged inputs). Sorting by length minimizes the padding."""
        order = np.lexsort(-lengths.T[::-1])
        lengths, start = lengths[order], 0
        group_ends = np.append(np.flatnonzero((lengths[1:] != lengths[:-1]).any(axis=1)) + 1, len(order))
        while start < len(order):
            stop = len(order) if self._supports_padding else group_ends[group_ends.searchsorted(start, "right")]
            stop = min(stop, start + self._get_layout(_replace_lengths(inputs, lengths[start].tolist())).batch_size)
            padded_shapes = _replace_lengths(inputs, lengths[start:stop].max(axis=0).tolist())
            stop = min(stop, start + self._get_layout(padded_shapes).batch_size)
            yield order[start:stop]
            start = stop

    def _run_batches(
        self, inputs: Sequence[Samples], batches: Iterator[Any], state: list[Any] | None
    ) -> Iterator[tuple[Any, list[Array]]]:
        """Yield each batch's rows and outputs, and scatter its final state into `state`."""
        count, initial_state = len(inputs[0].x), list(state or ())
        for array in _flatten_state(initial_state):
            if array.shape[-2:-1] != (count,):
                raise InputError(f"x has {count} samples, but state has an array of shape {array.shape}.")
        for batch_index, rows in enumerate(batches):
            batch_state = _map_state(partial(_select_rows, rows), initial_state)
            batch, lengths = zip(*(samples.gather_rows(rows) for samples in inputs), strict=True)
            outputs = self._run_graph(Context(lengths, batch_state), self._convert_inputs(batch))
            if state is not None:
                if not batch_index:
                    state[:] = _map_state(partial(self._allocate_state, count), batch_state)
                for target, source in zip(_flatten_state(state), _flatten_state(batch_state), strict=True):
                    target[..., rows, :] = source
            yield rows, [to_host(y, "y") for y in outputs] if inputs[0].xp is np else outputs

    def _convert_inputs(self, batch: Sequence[Array]) -> list[Array]:
        return list(map(operator.call, self._converters, batch))

    def _get_layout(self, shapes: InputShapes) -> BatchLayout:
        if layout := self._layouts.get(shapes):
            return layout
        try:
            output_shapes = self._graph.infer_output_shapes(shapes)
        except ShapeMismatchError as error:
            expected = " and ".join(str(spec.value_shape) for spec in self._graph.inputs)
            actual = " and ".join(map(str, shapes))
            raise InputError(f"The model takes samples of {expected}, and cannot run {actual}: {error}.") from None
        max_elements = MAX_HOST_ELEMENTS if self._device is HOST else MAX_GPU_ELEMENTS
        layout = BatchLayout(output_shapes, max(max_elements // max(self._graph.count_peak_elements(shapes), 1), 1))
        if len(self._layouts) < _MAX_CACHED_SHAPES:
            self._layouts[shapes] = layout
        return layout

    def _allocate_state(self, count: int, array: Array) -> Array:
        return self._device.xp.empty((*array.shape[:-2], count, array.shape[-1]), array.dtype)


def _replace_lengths(inputs: Sequence[Samples], lengths: Sequence[int]) -> InputShapes:
    """Return the sample shapes, with `lengths` as those of the ragged inputs."""
    remaining = iter(lengths)
    return tuple(item.shape if item.lengths is None else (next(remaining), *item.shape[1:]) for item in inputs)


def _map_state(function: Callable[[Array], Array], state: list[Any]) -> list[Any]:
    return [entry if entry is None else map_arrays(function, entry) for entry in state]


def _flatten_state(state: list[Any]) -> list[Array]:
    return list(flatten_arrays(tuple(entry for entry in state if entry is not None)))


def _select_rows(rows: Any, array: Array) -> Array:
    return array[..., rows, :]
