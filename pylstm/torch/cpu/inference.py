"""Calls that need no gradients. The executor checks the shapes of x and the state, and takes unbatched input too."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, get_num_threads
from torch.utils.dlpack import to_dlpack

from pylstm.errors import InputError
from pylstm.runtime.state import map_arrays
from pylstm.torch.call import Call, get_packed_shape
from pylstm.torch.cpu.plans import get_plan
from pylstm.torch.cpu.threads import run_on_torch_threads
from pylstm.torch.cpu.weight_cache import PackedWeights, WeightCache
from pylstm.torch.tensors import UnsupportedCall, view_as_array


def run_inference(call: Call, cache: WeightCache) -> Any:
    thread_count = get_num_threads()
    packed = cache.get_packed(call, thread_count)
    try:
        return run_on_torch_threads(thread_count, _run_cell if call.is_cell else _run_layers, call, packed)
    except InputError:
        raise UnsupportedCall from None


def _run_layers(call: Call, packed: PackedWeights) -> tuple[Tensor, ...]:
    is_transposed = call.batch_first and call.x.ndim == 3  # torch's y is then a transposed view of a time-major tensor
    result = None
    if not (is_transposed or call.dropout) and call.batch_sizes is None and (capsules := _export_capsules(call)):
        result = packed.try_call(*capsules, None, None, True, True)
    y, state = result or _run_layers_on_arrays(call, packed, is_transposed)
    y = from_numpy(y.swapaxes(0, 1) if is_transposed else y)
    return (y, from_numpy(state[0]), from_numpy(state[1])) if type(state) is tuple else (y, from_numpy(state))


def _run_layers_on_arrays(call: Call, packed: PackedWeights, is_transposed: bool) -> tuple[Any, Any]:
    x, state = view_as_array(call.x, packed.dtype), _view_state(call, packed.dtype)
    if not x.size:
        raise UnsupportedCall
    x = x.swapaxes(0, 1) if is_transposed else x
    plan = None if call.batch_sizes is None else get_plan(get_packed_shape(call.batch_sizes, len(x)))
    if call.dropout:
        return _run_with_dropout(packed, call.dropout, x, state, plan)
    return packed.executor.run_call(x, state, plan=plan, time_major=plan is None)


def _run_with_dropout(packed: PackedWeights, dropout: float, x: np.ndarray, state: Any, plan: Any) -> tuple[Any, Any]:
    """Apply `torch.dropout` to tensors of the shapes that torch's operator uses, so one seed gives the same masks."""
    architecture = packed.snapshot.architecture
    count, final_states = architecture.direction_count, []
    parts = () if state is None else state if type(state) is tuple else (state,)
    if any(part.shape[:1] != (count * architecture.layer_count,) for part in parts):
        raise UnsupportedCall
    for index, executor in enumerate(packed.layer_executors):
        if index:
            x = torch.dropout(from_numpy(x), dropout, True).numpy()
        initial = None if state is None else map_arrays(itemgetter(slice(index * count, (index + 1) * count)), state)
        x, final = executor.run_call(x, initial, plan=plan, time_major=plan is None)
        final_states.append(final)
    is_pair = type(final) is tuple
    return x, tuple(map(np.concatenate, zip(*final_states, strict=True))) if is_pair else np.concatenate(final_states)


def _run_cell(call: Call, packed: PackedWeights) -> Any:
    """A cell's state has no axis for the layers, so the engine gets each part as a tuple with one entry."""
    result = None
    if capsules := _export_capsules(call):
        x, state = capsules
        result = packed.try_step(x, state and (((state[0],), (state[1],)) if type(state) is tuple else (state,)), None)
    if result is None:
        state = None if call.state is None else map_arrays(itemgetter(None), _view_state(call, packed.dtype))
        result = packed.executor.run_step(view_as_array(call.x, packed.dtype), state)
    y, state = result
    return (from_numpy(y), from_numpy(state[1][0])) if type(state) is tuple else from_numpy(y)


def _export_capsules(call: Call) -> tuple[Any, Any] | None:
    """x and the state as DLPack capsules for the engine's fast paths, which check dtype, device, shape and strides.

    NumPy views would take as long as a small step.
    """
    x, state = call.x, call.state
    try:
        if x.is_neg():
            return None
        if type(state) is tuple:
            h, c = state
            if type(h) is Tensor is type(c) and call.kind == "lstm" and not (h.is_neg() or c.is_neg()):
                return to_dlpack(x), (to_dlpack(h), to_dlpack(c))
        elif state is None or (type(state) is Tensor and not state.is_neg()):
            return to_dlpack(x), state if state is None else to_dlpack(state)
    except (ValueError, RuntimeError, BufferError):  # not a pair, or a tensor that is sparse, nested or meta
        pass
    return None


def _view_state(call: Call, dtype: torch.dtype) -> Any:
    if call.state is None:
        return None
    parts = [view_as_array(part, dtype) for part in call.get_state_parts()]
    return tuple(parts) if len(parts) > 1 else parts[0]
