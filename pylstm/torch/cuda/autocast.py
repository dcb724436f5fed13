"""Calls under autocast. They compute in the weights' dtype, which spares casting them, and return torch's dtype."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pylstm.kind import Kind
from pylstm.torch.bypass import call_torch
from pylstm.torch.call import Call
from pylstm.torch.private_api import is_cudnn_enabled
from pylstm.torch.tensors import PLAIN_TYPES, SlowerCall, UnsupportedCall

_CASTABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def run_under_autocast(call: Call, run_call: Callable[[Call], Any]) -> tuple[Tensor, ...]:
    # Outside cuDNN, torch's results have a mixture of dtypes.
    if call.is_cell:
        raise SlowerCall("autocast")
    if not is_cudnn_enabled() or not call.weights:
        raise UnsupportedCall("autocast")
    inputs = call.x, *(() if call.state is None else call.get_state_parts())
    if any(type(t) not in PLAIN_TYPES or t.dtype not in _CASTABLE_DTYPES for t in (call.weights[0], *inputs)):
        raise UnsupportedCall("autocast")
    x, *state = (tensor.to(call.weights[0].dtype) for tensor in inputs)
    result = run_call(replace(call, x=x, state=(state if call.kind is Kind.LSTM else state[0]) if state else None))
    dtype = _find_result_dtype(x.device, torch.get_autocast_dtype(x.device.type))
    return tuple([tensor.to(dtype) for tensor in result])


@cache
def _find_result_dtype(device: torch.device, autocast_dtype: torch.dtype) -> torch.dtype:
    """Ask torch, since some releases run cuDNN's recurrent layers in float16 whatever autocast's dtype is."""
    with torch.no_grad():
        module = nn.GRU(1, 1, device="meta", dtype=torch.float32).to_empty(device=device)
        return call_torch(module, torch.zeros(1, 1, 1, dtype=torch.float32, device=device))[0].dtype
