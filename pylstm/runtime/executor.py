"""A packed model and its general path: validate the input, make a plan, run the driver and format the result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pylstm.engines.base import Engine
from pylstm.errors import InputError
from pylstm.runtime.driver import Driver
from pylstm.runtime.fast_path import FastPath
from pylstm.runtime.state import StateLayout
from pylstm.sequence import SequencePlan
from pylstm.sequence.axis_order import infer_time_major
from pylstm.sequence.batch import Batch, get_dense_shape, parse_batch
from pylstm.sequence.counts import parse_lengths
from pylstm.sequence.plan import get_dense_plan
from pylstm.support import arrays
from pylstm.weights import Weights


class Executor:
    """Runs calls for `LSTM`, `GRU`, streams and the framework integrations, on arrays in the user's own forms."""

    def __init__(self, weights: Weights, engine: Engine) -> None:
        self.weights, self.engine, self.device, self.dtype = weights, engine, engine.device, engine.dtype
        with self.device.use_context():
            self.driver = Driver(engine, weights.layers)
        self.state_layout = StateLayout(weights.cells, engine.device, engine.dtype)
        self.forward_only = not any(cell.reverse for cell in weights.cells)
        groups, last_layer = self.driver.groups, weights.layers[-1]
        is_single_group = (
            len(groups) == 1
            and self.state_layout.starts_at_zero
            and last_layer.merge == "concat"
            and not last_layer.flip_output
        )
        self.fast_path = FastPath(groups[0] if is_single_group else None, engine, self.forward_only)

    def run_call(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        offsets: Any = None,
        plan: SequencePlan | None = None,
        mask: Any = None,
        reset: Any = None,
        time_major: bool | None = False,
        output: bool = True,
    ) -> tuple[Any, Any]:
        """Return y and the final state. If `output` is False, y may be None."""
        if time_major is None and (time_major := self.weights.time_major) is None:
            time_major = self._infer_time_major(x, state, lengths, offsets, plan)
        fast_path, time_major = self.fast_path, bool(time_major)
        if plan is None and (
            result := fast_path.try_call(x, state, lengths, offsets, time_major, output, mask, reset)
            or fast_path.try_converted(fast_path.try_call, x, state, lengths, offsets, time_major, output, mask, reset)
        ):
            return result
        with self.device.use_context(x):
            batch = self.parse_input(x, state, lengths, offsets, plan, mask, reset, time_major)
            y, state = self.run_batch(partial(self.driver.run_layers, output=output), batch, state)
            return batch.restore_layout(y) if output else None, state

    def parse_input(
        self, x: Any, state: Any, lengths: Any, offsets: Any, plan: Any, mask: Any, reset: Any, time_major: bool | None
    ) -> Batch:
        """Validate a call's input. If `time_major` is None, the weights or else the other arguments determine it."""
        if time_major is None and (time_major := self.weights.time_major) is None:
            time_major = self._infer_time_major(x, state, lengths, offsets, plan)
        layout = lengths, offsets, plan, mask, reset, bool(time_major)
        return parse_batch(self.weights.input_size, self.device, self.dtype, x, *layout)

    def _infer_time_major(self, x: Any, state: Any, lengths: Any, offsets: Any, plan: Any) -> bool:
        """The axis order that fits the batch size of `lengths` or the state. Masks and resets fit either order."""
        shape = get_dense_shape(x)
        if len(shape) != 3 or shape[2] != self.weights.input_size or offsets is not None or plan is not None:
            return False  # x has no axis order, or is invalid in both
        if lengths is None:
            return infer_time_major(shape, self.state_layout.get_batch_size(state))
        return infer_time_major(shape, len(lengths if type(lengths) is list else parse_lengths(lengths)))

    def run_trace(self, x: Any, state: Any, *layout: Any) -> list[Any]:
        """Each layer's y at every step, paired with its c if it has one. `layout` is a call's other arguments."""
        with self.device.use_context(x):
            batch = self.parse_input(x, state, *layout)
            layers, restore = self.run_batch(self.driver.trace_layers, batch, state)[0], batch.restore_layout
            return [restore(y) if c is None else (restore(y), restore(c)) for y, c in layers]

    def run_step(self, frame: Any, state: Any = None, out: Any = None) -> tuple[Any, Any]:
        return self.fast_path.try_step(frame, state, out, None) or self.run_step_fallback(frame, state, out)

    def run_step_fallback(self, frame: Any, state: Any, out: Any) -> tuple[Any, Any]:
        """Run a step that the fast path declined."""
        if not self.forward_only:
            raise InputError("step needs a forward-only model, but a cell is reversed. Call it on whole sequences.")
        if out is None and (result := self.fast_path.try_converted(self.fast_path.try_step, frame, state, None)):
            return result
        with self.device.use_context(frame):
            x, width = arrays.as_array(frame, "frame"), self.weights.input_size
            self.device.check_device(x, "frame")
            if x.ndim not in (1, 2) or x.shape[-1] != width:
                raise InputError(f"frame must be ({width},) or (B, {width}), but it is {x.shape}.")
            plan = get_dense_plan(x.size // width, 1, False)
            batch = Batch(x, plan, x.shape[:-1], arrays.get_result_converter(frame))
            y, state = self.run_batch(self.driver.run_layers, batch, state)
            result = batch.restore_layout(y), state
            return result if out is None else _copy_into(out, result)

    def run_batch[T](self, run: Callable[..., T], batch: Batch, state: Any) -> tuple[T, Any]:
        """Call `run(x, plan, parts)`, which updates the parts, and return its result and the caller's new state."""
        layout, segments = self.state_layout, batch.segments
        parts = layout.parse_state(state, batch.batch_shape)
        if segments is None:
            result = run(batch.x, batch.plan, parts)
        else:
            segment_states = layout.scatter_to_segments(parts, segments, batch.plan.sequence_count)
            result = run(batch.x, batch.plan, segment_states)
            parts = layout.gather_from_segments(segment_states, segments)
        return result, layout.format_state(parts, batch.batch_shape, batch.convert_result)


def _copy_into(out: Any, result: Any) -> Any:
    """Copy a step's result into the arrays of `out`, after validating all of them."""
    pairs = _pair_arrays(out, result, "out")
    targets = [arrays.as_array(target, "out") for target, _ in pairs]
    for k, target in enumerate(targets):
        if isinstance(target, np.ndarray) and any(np.shares_memory(target, other) for other in targets[:k]):
            raise InputError("The arrays in out must not overlap, but two of them share memory.")
    for target, source in pairs:
        target[...] = source
    return out[0], tuple(out[1]) if isinstance(out[1], list) else out[1]


def _pair_arrays(out: Any, result: Any, name: str) -> list[tuple[Any, Any]]:
    if isinstance(result, tuple):
        if not isinstance(out, tuple | list) or len(out) != len(result):
            raise InputError(f"{name} must be a tuple of {len(result)}, as in the result of a step: (y, state).")
        return [pair for k, part in enumerate(result) for pair in _pair_arrays(out[k], part, f"{name}[{k}]")]
    if not isinstance(out, type(result)) or out.shape != result.shape or out.dtype != result.dtype:
        expected, received = (
            f"{type(a).__name__} of {getattr(a, 'dtype', None)} {tuple(getattr(a, 'shape', ()))}" for a in (result, out)
        )
        raise InputError(f"{name} must be a {expected}, but it is a {received}.")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise InputError(f"{name} must be writable, but it is read-only.")
    return [(out, result)]
