"""A group of layers on the GPU, with the fast path for dense input that is already there: no plan and no copies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from pylstm.cell import Layer
from pylstm.engines.base import State
from pylstm.engines.gpu.backends import CupyBackend, TensorBackend
from pylstm.engines.gpu.cudnn.call import WorkspaceLimitError
from pylstm.engines.gpu.cudnn.runner import CudnnRunner
from pylstm.engines.gpu.dense import DenseShape
from pylstm.engines.gpu.dispatch import DispatchingRunner, GpuSettings
from pylstm.engines.gpu.persistent_runner import PersistentRunner
from pylstm.engines.runner import RunnerGroup
from pylstm.sequence import SequencePlan
from pylstm.support.arrays import Array, is_tensor

_MAX_CACHED_SHAPES = 1024

type _DenseCall = tuple[DenseShape, PersistentRunner | CudnnRunner]


class GpuGroup(RunnerGroup):
    """`name` is that of the implementation that ran the latest call."""

    def __init__(self, layers: Sequence[Layer], settings: GpuSettings, trace: bool, paired: bool) -> None:
        self._names: dict[bool, str] = {}
        super().__init__(layers, partial(DispatchingRunner, settings=settings, trace=trace, names=self._names), paired)
        self._layers, self._device, self._dtype = layers, settings.device, settings.dtype
        self._backends = CupyBackend(self._device), TensorBackend(self._device)
        self._dense_calls: dict[tuple[Any, ...], _DenseCall | None] = {}

    def run_chunk(
        self,
        x: Array,
        plan: SequencePlan,
        steps: range | None,
        state: State,
        y: Array | None,
        cell_states: Array | None,
    ) -> None:
        super().run_chunk(x, plan, steps, state, y, cell_states)
        self.name = " + ".join(dict.fromkeys(self._names.values()))

    def try_step(self, frame: Any, state: Any, out: Any, slots: Any = None) -> tuple[Any, Any] | None:
        return self._try_dense(frame, state, False, True, True) if out is None and slots is None else None

    def try_call(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        offsets: Any,
        time_major: bool,
        output: bool,
        mask: Any = None,
        reset: Any = None,
    ) -> tuple[Any, Any] | None:
        is_dense = lengths is None and offsets is None and mask is None and reset is None
        return self._try_dense(x, state, True, time_major, output) if is_dense else None

    def _try_dense(
        self, x: Any, state: Any, has_time_axis: bool, time_major: bool, output: bool
    ) -> tuple[Any, Any] | None:
        backend = self._backends[is_tensor(x)]
        if not backend.is_resident(x, self._dtype):
            return None
        with self._device.use_context(x):
            dense_call = self._get_dense_call(x.shape, has_time_axis, time_major)
            if dense_call is None:
                return None
            shape, runner = dense_call
            parts = None if state is None else (state,) if len(shape.state_shapes) == 1 else state
            if parts is not None and self._get_resident_shapes(backend, parts) != shape.state_shapes:
                return None
            try:
                y, last = runner.run_dense(backend, shape, x, parts, output)
            except (MemoryError, WorkspaceLimitError):
                return None  # the general path splits the call
        self.name = runner.name
        return y, tuple(last) if len(last) > 1 else last[0]

    def _get_resident_shapes(self, backend: CupyBackend, parts: Any) -> list[Any]:
        """Return the shape of each part of a state, or False for one that needs a conversion."""
        return [backend.is_resident(part, self._dtype) and part.shape for part in parts] if type(parts) is tuple else []

    def _get_dense_call(self, *key: Any) -> _DenseCall | None:
        try:
            return self._dense_calls[key]
        except KeyError:
            dense_call = self._prepare_dense_call(*key)
        if not self._device.gpu.is_capturing(self._backends[0].get_stream()):  # a capture defers new kernels
            if len(self._dense_calls) >= _MAX_CACHED_SHAPES:
                self._dense_calls.clear()
            self._dense_calls[key] = dense_call
        return dense_call

    def _prepare_dense_call(self, x_shape: Sequence[int], has_time_axis: bool, time_major: bool) -> _DenseCall | None:
        shape = DenseShape.from_input(self._layers, tuple(x_shape), has_time_axis, time_major)
        if shape is None or not isinstance(self._combined_runner, DispatchingRunner):
            return None
        steps, batch = shape.rows.steps, shape.rows.batch
        if steps > self.max_steps or steps * batch > self.max_rows:
            return None
        runner = self._combined_runner.select_runner(batch, True, steps == 1)
        if isinstance(runner, CudnnRunner):
            return (shape, runner) if runner.splitter.fits_one_call(steps, batch) else None
        return (shape, runner) if isinstance(runner, PersistentRunner) else None
