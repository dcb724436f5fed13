"""Intercepting the operators that torch's recurrent modules call.

The modules find their operators through a global of their Python module, which is replaced by a proxy. By then torch
has applied hooks, parametrizations and argument checks. A kernel in torch's dispatcher would see the same arguments,
but would make a small call that it declines 1.5 times as slow. The functions here find the module in their caller's
frame, since a hook would also slow the call, and `module.forward(x)` runs no hooks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.ao.nn.quantized.dynamic.modules import rnn as quantized_rnn
from torch.compiler import is_dynamo_compiling

from pylstm.kind import Kind
from pylstm.torch import private_api
from pylstm.torch.bypass import call_torch, is_bypassed
from pylstm.torch.call import KINDS, Call, parse_cell_arguments, parse_layer_arguments
from pylstm.torch.checkpointing import try_call_or_replay
from pylstm.torch.private_api import get_saved_tensor_hooks
from pylstm.torch.registry import ATTRIBUTE, find_accelerator, sessions
from pylstm.torch.shortcut import install_shortcuts
from pylstm.torch.tensors import get_signature

_get_frame = sys._getframe


@cache
def install_interception() -> None:
    """Runs once, and is never undone: a copy of an accelerated module may exist anywhere."""
    owner, name = private_api.OPERATOR_NAMESPACE
    namespace = getattr(owner, name)
    layers, cells, quantized_layers, quantized_cells = (dict[str, Any]() for _ in range(4))
    for kind in KINDS:
        layers |= _intercept_operator(namespace, f"aten::{kind}", kind, parse_layer_arguments)
        cells |= _intercept_operator(namespace, f"aten::{kind}_cell", kind, parse_cell_arguments)
        quantized_layers |= _intercept_operator(torch, f"aten::quantized_{kind}", kind, parse_layer_arguments)
        quantized_cells |= _intercept_operator(
            torch.ops.quantized, f"quantized::quantized_{kind}_cell_dynamic", kind, _parse_quantized_cell_arguments
        )
    setattr(owner, name, _create_proxy(namespace, **layers, **cells))
    operators = _create_proxy(torch.ops, quantized=_create_proxy(torch.ops.quantized, **quantized_cells))
    vars(quantized_rnn)["torch"] = _create_proxy(torch, ops=operators, **quantized_layers)
    install_shortcuts()


def _create_proxy(namespace: Any, **overrides: Any) -> ModuleType:
    proxy = ModuleType(namespace.__name__)
    vars(proxy).update(overrides, __getattr__=partial(getattr, namespace))
    return proxy


def _parse_quantized_cell_arguments(kind: Kind, x: Any, state: Any, W: Any, R: Any, *biases: Any) -> Call:
    return parse_cell_arguments(kind, x, state, W, R, None, None)  # the operator uses the biases inside W and R


def _intercept_operator(namespace: Any, qualified_name: str, kind: Kind, parse: Callable[..., Call]) -> dict[str, Any]:
    """The operator's name, and its replacement."""
    name = qualified_name.partition("::")[2]
    operator, is_quantized = getattr(namespace, name), name.startswith("quantized")

    @private_api.exclude_from_dynamo
    def run_operator(*arguments: Any, **options: Any) -> Any:
        # Calls that pylstm does not run stay in this frame: each further Python call would cost a small cell 1%.
        if is_dynamo_compiling() or (module := _get_frame(1).f_locals.get("self")) is None:
            return operator(*arguments, **options)
        accelerator, hooks = module.__dict__.get(ATTRIBUTE), get_saved_tensor_hooks(False)
        if not (accelerator or hooks or sessions) or is_bypassed():
            return operator(*arguments, **options)
        accelerator, x = accelerator or find_accelerator(module), arguments[0]
        signature, result = accelerator.slower_call if accelerator else (None, "")
        if hooks or type(x) is not Tensor or get_signature(x) != signature:
            call = parse(kind, *arguments)
            call.quantized_module = module if is_quantized else None
            result = try_call_or_replay(accelerator, call, hooks)
            if type(result) is not str:
                return result
        if accelerator:
            accelerator.calls[result] += 1
            accelerator.ran_last_call = False
        # During `enable`, the dispatcher would offer the call again.
        return call_torch(operator, *arguments, **options) if sessions else operator(*arguments, **options)

    private_api.register_script_operator(run_operator, qualified_name)
    return {name: run_operator}
