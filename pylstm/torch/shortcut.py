"""A shorter route for repeated calls. The Python in `nn.LSTM.forward` takes longer than a small step itself.

Where calling a module could only run torch's own `forward` on its registered parameters, the arguments go to the
accelerator directly. A repeated call that torch runs faster goes to torch's operator directly, which makes up
for the interception. Anything else takes the ordinary route, so every error comes from torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pylstm.kind import Kind
from pylstm.torch.bypass import call_torch, is_bypassed
from pylstm.torch.call import Call
from pylstm.torch.private_api import (
    CALL_METHOD,
    exclude_from_dynamo,
    get_cell_parameters,
    get_layer_parameters,
    get_saved_tensor_hooks,
    has_hooks,
)
from pylstm.torch.registry import ATTRIBUTE, find_accelerator, sessions
from pylstm.torch.tensors import get_signature

if TYPE_CHECKING:
    from pylstm.torch.accelerator import Accelerator


def install_shortcuts() -> None:
    _install_shortcut(nn.LSTM, Kind.LSTM, _try_layers)
    _install_shortcut(nn.GRU, Kind.GRU, _try_layers, _try_torch_gru)
    _install_shortcut(nn.LSTMCell, Kind.LSTM, _try_cell, _try_torch_lstm_cell)
    _install_shortcut(nn.GRUCell, Kind.GRU, _try_cell, _try_torch_gru_cell)


def _install_shortcut(
    module_class: Any, kind: Kind, try_call: Callable[..., Any], try_torch: Callable[..., Any] | None = None
) -> None:
    forward, call_module = module_class.forward, getattr(module_class, CALL_METHOD)
    if forward.__code__.co_filename != nn.RNNBase.__init__.__code__.co_filename:  # another library has replaced it
        return

    @exclude_from_dynamo
    def try_shortcut(accelerator: Accelerator, module: Any, x: Any, state: Any = None) -> Any:
        if type(module) is not module_class or module_class.forward is not forward or "forward" in module.__dict__:
            return None
        if has_hooks(module) or get_saved_tensor_hooks(False) or is_bypassed():
            return None
        if accelerator.ran_last_call:
            return try_call(accelerator, kind, module, x, state)
        signature, reason = accelerator.slower_call
        if try_torch is None or type(x) is not Tensor or get_signature(x) != signature:
            return None
        if (result := try_torch(module, x, state)) is not None:
            accelerator.calls[reason] += 1
        return result

    def call_with_shortcut(*arguments: Any, **options: Any) -> Any:
        if not is_dynamo_compiling():
            accelerator = arguments[0].__dict__.get(ATTRIBUTE)
            if accelerator is None and sessions and not is_bypassed():
                accelerator = find_accelerator(arguments[0])
            if accelerator is not None and not options and 1 < len(arguments) < 4:
                result = try_shortcut(accelerator, *arguments)
                if result is not None:
                    return result
        return call_module(*arguments, **options)

    setattr(module_class, CALL_METHOD, exclude_from_dynamo(call_with_shortcut, recursive=False))


def _try_layers(accelerator: Accelerator, kind: Kind, module: Any, x: Any, state: Any) -> Any:
    if isinstance(x, tuple) or (weights := get_layer_parameters(module)) is None:  # a PackedSequence is a tuple
        return None
    structure = module.bias, module.num_layers, module.bidirectional
    dropout = module.dropout if module.training and module.num_layers > 1 else 0.0
    result = accelerator.try_call(Call(kind, False, x, state, weights, structure, dropout, module.batch_first))
    return None if type(result) is str else result if len(result) == 2 else (result[0], result[1:])


def _try_cell(accelerator: Accelerator, kind: Kind, module: Any, x: Any, state: Any) -> Any:
    if (weights := get_cell_parameters(module)) is None:
        return None
    result = accelerator.try_call(Call(kind, True, x, state, weights, (len(weights) > 2, 1, False)))
    return None if type(result) is str else result


def _try_torch_gru(module: Any, x: Tensor, h: Any) -> Any:
    shape, weights = module.get_expected_hidden_size(x, None), get_layer_parameters(module)
    if weights is None or not (h is None or (type(h) is Tensor and h.shape == shape and h.dtype is x.dtype)):
        return None
    options = module.bias, module.num_layers, module.dropout, module.training, module.bidirectional, module.batch_first
    return call_torch(torch.gru, x, x.new_zeros(shape) if h is None else h, weights, *options)


def _try_torch_lstm_cell(module: Any, x: Tensor, state: Any) -> Any:
    if state is None:
        state = (x.new_zeros(x.shape[0], module.hidden_size),) * 2
    elif not (type(state) is tuple and len(state) == 2 and _is_matrix(state[0]) and _is_matrix(state[1])):
        return None
    return (weights := get_cell_parameters(module)) and torch.lstm_cell(x, state, *weights)


def _try_torch_gru_cell(module: Any, x: Tensor, h: Any) -> Any:
    if (weights := get_cell_parameters(module)) is None or not (h is None or _is_matrix(h)):
        return None
    return torch.gru_cell(x, x.new_zeros(x.shape[0], module.hidden_size) if h is None else h, *weights)


def _is_matrix(value: Any) -> bool:
    return type(value) is Tensor and value.ndim == 2
