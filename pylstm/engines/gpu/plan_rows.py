"""A plan's rows as the persistent kernels take them: in place where they are close together, and otherwise gathered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pylstm.engines.gpu.persistent import ArrayBackend, RowLayout
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array


class PlanRows:
    """The rows stay in place if the plan has no mask and they span at most `max_span` rows."""

    def __init__(self, backend: ArrayBackend, plan: SequencePlan, max_span: int) -> None:
        self._backend, self._index = backend, None
        self._span = span = plan.get_cached("row span", lambda: _find_span(plan))
        if plan.kept_rows is None and span.stop - span.start <= max_span:
            create_layout = partial(RowLayout.from_plan, backend, plan, span.start)
            self.layout = plan.get_cached_on_device("row layout", create_layout)
        else:
            create_compact_layout = partial(_upload_compact_layout, backend, plan)
            self._index, self.layout = plan.get_cached_on_device("compact row layout", create_compact_layout)

    def read_rows(self, array: Array) -> Array:
        return array[self._span] if self._index is None else array.take(self._index, axis=0)

    @contextmanager
    def open_outputs(self, *outputs: Array | None) -> Iterator[list[Array | None]]:
        """Yield a buffer for each output, or None for None. Compact buffers are scattered back afterwards."""
        index, allocate = self._index, self._backend.allocate_empty
        if index is None:
            yield [None if output is None else output[self._span] for output in outputs]
            return
        buffers = [None if out is None else allocate((len(index), out.shape[1]), out.dtype.name) for out in outputs]
        yield buffers
        for output, buffer in zip(outputs, buffers, strict=True):
            if output is not None:
                output[index] = buffer


def _upload_compact_layout(backend: ArrayBackend, plan: SequencePlan) -> tuple[Array, RowLayout]:
    """Return the gather's index and the gathered rows' layout. They are in processing order, so it runs forward."""
    compact_plan = SequencePlan.from_lengths(plan.lengths)
    return backend.upload_array(plan.visited_rows), RowLayout.from_plan(backend, compact_plan)


def _find_span(plan: SequencePlan) -> slice:
    """Return the rows from the first that the plan runs to the last."""
    if plan.total_steps == plan.row_count:
        return slice(0, plan.row_count)
    starts, lengths = plan.starts[plan.lengths > 0], plan.lengths[plan.lengths > 0]
    return slice(int(starts.min()), int((starts + (lengths - 1) * plan.stride).max()) + 1)
