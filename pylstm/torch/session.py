"""`enable` and `disable`: accelerating every LSTM and GRU call in the process."""

from __future__ import annotations

import weakref
from collections import defaultdict
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from pylstm.kind import Kind
from pylstm.torch import private_api
from pylstm.torch.accelerator import Accelerator, check_precision
from pylstm.torch.bypass import is_bypassed
from pylstm.torch.call import KINDS, Call, check_weights, parse_layer_arguments
from pylstm.torch.interception import install_interception
from pylstm.torch.registry import find_supported_class, sessions
from pylstm.torch.report import Report
from pylstm.torch.tensors import UnsupportedCall

_DISPATCH_KEYS = ("AutogradCPU", "CPU", "AutogradCUDA", "CUDA")
_libraries: list[torch.library.Library] = []


class Session(Report):
    """The report of one `enable`, and a context manager that ends it."""

    def __init__(self, frozen: bool, precision: str | None) -> None:
        super().__init__()
        self._options = frozen, precision
        self._accelerators: dict[int | str, Accelerator] = {}  # by the id of their owner, or by layer description
        self._owners: dict[int, weakref.ref[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        sessions[:] = [session for session in sessions if session is not self]
        self._accelerators.clear()
        self._owners.clear()
        _update_kernels()

    def get_module_accelerator(self, module: Any) -> Accelerator:
        if accelerator := self._accelerators.get(id(module)):
            return accelerator
        name = (find_supported_class(module) or type(module)).__name__
        options: list[Any] = [getattr(module, option, 0) for option in ("num_layers", "bidirectional", "proj_size")]
        return self._add_accelerator(module, _describe_layer(name, module.input_size, module.hidden_size, *options))

    def get_operator_accelerator(self, call: Call) -> Accelerator:
        """For a direct call of `torch.lstm` or `torch.gru`, where only a parameter can identify the layer."""
        sizes, owner = check_weights(call), call.weights[0]
        projection_size = 0 if sizes.output_size == sizes.hidden_size else sizes.output_size
        options = sizes.layer_count, sizes.direction_count == 2, projection_size
        description = _describe_layer(call.kind.name, sizes.input_size, sizes.hidden_size, *options)
        if type(owner) is nn.Parameter:
            return self._accelerators.get(id(owner)) or self._add_accelerator(owner, description)
        return self._accelerators.get(description) or self._add_accelerator(None, description)

    def _add_accelerator(self, owner: Any, description: str) -> Accelerator:
        counts: dict[str, int] = defaultdict(int)
        if self.calls.setdefault(description, counts) is counts:
            self.replaced.append(description)
        accelerator = Accelerator(*self._options, self.calls[description])
        if owner is not None:
            self._owners[id(owner)] = weakref.ref(owner, partial(self._remove_accelerator, id(owner)))
        self._accelerators[description if owner is None else id(owner)] = accelerator
        return accelerator

    def _remove_accelerator(self, owner_id: int, reference: weakref.ref[Any]) -> None:
        self._accelerators.pop(owner_id, None)
        self._owners.pop(owner_id, None)


def enable(*, frozen: bool = False, precision: str | None = None) -> Session:
    """Accelerate every LSTM and GRU call in the process, until `disable` or the end of the `with` block.

    The options are those of `accelerate`. A module that `accelerate` has taken keeps its own options and report.
    """
    check_precision(precision)
    install_interception()
    session = Session(frozen, precision)
    sessions.append(session)
    _update_kernels()
    return session


def disable() -> None:
    """End every `enable`."""
    for session in sessions[:]:
        session.__exit__()


def _describe_layer(
    name: str, input_size: int, hidden_size: int, layer_count: int, bidirectional: bool, projection_size: int
) -> str:
    options = f", num_layers={layer_count}" * (layer_count > 1) + ", bidirectional=True" * bool(bidirectional)
    return f"{name}({input_size}, {hidden_size}{options}{f', proj_size={projection_size}' * bool(projection_size)})"


def _update_kernels() -> None:
    """Keep kernels in torch's dispatcher while a session is active, for code that calls the operators itself."""
    if sessions and not _libraries:
        _libraries.append(library := torch.library.Library("aten", "IMPL"))
        for kind in KINDS:
            packet = getattr(torch.ops.aten, kind)
            for operator in (packet.input, packet.data):
                for key in _DISPATCH_KEYS:
                    library.impl(operator, partial(_run_kernel, kind, operator), key)
    while _libraries and not sessions:
        private_api.destroy_library(_libraries.pop())


@private_api.exclude_from_dynamo
def _run_kernel(kind: Kind, operator: Any, *arguments: Any) -> Any:
    for session in () if is_bypassed() else sessions[-1:]:
        call = parse_layer_arguments(kind, *arguments)
        try:
            accelerator = session.get_operator_accelerator(call)
        except UnsupportedCall:
            break
        # A checkpoint may be recomputed after the session has ended, when nothing intercepts the operator.
        result = "saved-tensor hooks" if private_api.get_saved_tensor_hooks(False) else accelerator.try_call(call)
        if type(result) is not str:
            return result
        accelerator.calls[result] += 1
    return private_api.run_composite_kernel(operator, *arguments)
