"""`nn.LSTM` or `nn.GRU`, or its cell for a step, in inference mode. Ragged input is packed beforehand."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from pylstm.bench.backends import Backend, Variant
from pylstm.bench.case import BenchmarkCase, FlatResult
from pylstm.cell import Layer
from pylstm.sequence import SequencePlan
from pylstm.verification.torch_runtime import to_torch_module
from pylstm.weights import Weights


def create_variants(backend: Backend, case: BenchmarkCase, threads: Sequence[int]) -> Iterator[Variant]:
    rows = np.arange(len(case.x))
    if all(cell.reverse for cell in case.weights.cells) and not any(a.flip_output for a in case.weights.layers):
        case, rows = _convert_to_forward(case)
    module: Any = to_torch_module(case.weights)
    if case.is_step and module.num_layers == 1 and not module.proj_size:
        module = _convert_to_cell(module)
    if backend.precision == "int8":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the interface is deprecated, and has no successor for an LSTM
            module = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(module), dtype=torch.qint8)[0]
    call, to_result = (
        _bind_cell_call(module, case) if "Cell" in type(module).__name__ else _bind_sequence_call(module, case, rows)
    )
    has_onednn = backend.precision == "float32" and isinstance(module, torch.nn.LSTM) and not case.is_ragged
    for thread_count in threads:
        for onednn in (True, False) if has_onednn else (True,):
            name = type(module).__name__ + ("" if onednn else " without oneDNN")
            yield Variant(name, thread_count, call, to_result, partial(_configure_torch, thread_count, onednn))


@contextmanager
def _configure_torch(threads: int, onednn: bool) -> Iterator[None]:
    torch.set_num_threads(threads)
    with torch.backends.mkldnn.flags(onednn, allow_tf32=None), torch.inference_mode():
        yield


def _convert_to_forward(case: BenchmarkCase) -> tuple[BenchmarkCase, np.ndarray]:
    """torch has no reverse-only layer, so it gets each sequence already flipped. Flipping y back is not timed."""
    ends = case.offsets[:-1] + case.offsets[1:] - 1
    rows = np.repeat(ends, case.lengths) - np.arange(len(case.x))
    layers = tuple(Layer((replace(cell, reverse=False),)) for cell in case.weights.cells)
    return replace(case, weights=Weights(layers), x=case.x[rows]), rows


def _convert_to_cell(module: torch.nn.RNNBase) -> torch.nn.RNNCellBase:
    cell = {"LSTM": torch.nn.LSTMCell, "GRU": torch.nn.GRUCell}[module.mode](
        module.input_size, module.hidden_size, module.bias
    )
    cell.load_state_dict({name.removesuffix("_l0"): tensor for name, tensor in module.state_dict().items()})
    return cell.eval()


def _bind_cell_call(cell: Any, case: BenchmarkCase) -> tuple[Callable[[], Any], Callable[[Any], FlatResult]]:
    x, state = torch.tensor(case.x), _get_torch_state(case, 0)
    return (lambda: cell(x, state)), lambda result: case.to_result(case.split_state(result)[0], result)


def _get_torch_state(case: BenchmarkCase, cells: int | slice) -> Any:
    parts = [torch.tensor(part[cells]) for part in case.split_state(case.state)]
    return tuple(parts) if len(parts) > 1 else parts[0]


def _bind_sequence_call(
    module: Any, case: BenchmarkCase, rows: np.ndarray
) -> tuple[Callable[[], Any], Callable[[Any], FlatResult]]:
    state = _get_torch_state(case, slice(None)) if case.is_step else None
    order = SequencePlan.from_lengths(case.lengths).order if case.is_ragged else np.arange(len(case.lengths))
    x: Any = torch.tensor(case.pad_input(time_major=True))
    if case.is_ragged:  # sorted beforehand, so that torch does not permute the states
        x = pack_sequence([x[: case.lengths[b], b] for b in order])

    def to_result(result: Any) -> FlatResult:
        y = pad_packed_sequence(result[0])[0] if case.is_ragged else result[0]
        y, *parts = (part.numpy()[:, np.argsort(order)] for part in (y, *case.split_state(result[1])))
        return FlatResult.from_arrays(case.unpad_output(y)[rows], *parts)

    return (lambda: module(x, state)), to_result
