"""Every use of torch's private API. Check this file against each new release of torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import (
    DisableTorchFunction,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _will_engine_execute_node,
)
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.jit._builtins import _register_builtin
from torch.nn.modules import rnn
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

EXTENSION_PATH: str = torch._C.__file__  # the shared library through which torch's OpenMP runtime is found
OPERATOR_NAMESPACE = rnn, "_VF"  # the module global through which nn.LSTM, nn.GRU and their cells call their operators
CALL_METHOD = "_call_impl"  # the method of nn.Module that runs the hooks and `forward`

has_function_mode: Callable[[], bool] = _is_torch_function_mode_enabled
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_cudnn_enabled: Callable[[], bool] = torch._C._get_cudnn_enabled
to_writable_dlpack: Callable[[Tensor], Any] = torch._C._to_dlpack_versioned
get_saved_tensor_hooks: Callable[[bool], Any] = torch._C._autograd._top_saved_tensors_default_hooks
_get_cell_entries = itemgetter("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def is_tracing() -> bool:
    """Whether a tracer, a dispatch mode, a `torch.func` transform or forward-mode AD must see torch's operators."""
    return bool(
        _is_tracing()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def get_raw_stream(device_index: int) -> int:
    """The address of the current CUDA stream. `torch.cuda.current_stream` takes several microseconds."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_cudnn_rnn_tf32_allowed() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32"


def has_custom_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than that of `torch.set_default_device`."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def call_without_function_modes[T](function: Callable[..., T], *arguments: Any) -> T:
    # Not `with`: on Python 3.14, a KeyboardInterrupt directly after `__enter__` skips `__exit__`.
    guard: Any = DisableTorchFunction()
    try:
        guard.__enter__()
        return function(*arguments)
    finally:
        guard.__exit__(None, None, None)


def exclude_from_dynamo[F: Callable[..., Any]](function: F, recursive: bool = True) -> F:
    """Never compile the function as a frame of its own, nor, if `recursive`, its callees. It can still be inlined.

    Unlike `torch.compiler.disable`, this marks the code object, and so adds no time to a call.
    """
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)  # type: ignore[attr-defined]
    return function


def register_script_operator(function: Callable[..., Any], qualified_name: str) -> None:
    """Make TorchScript, where torch has it, compile a call of `function` as the operator."""
    _register_builtin(function, qualified_name)


def run_composite_kernel(operator: Any, *arguments: Any) -> Any:
    """Run the kernel that the dispatcher would have chosen, had pylstm registered none for this operator."""
    if torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher):
        return operator.decompose(*arguments)  # the Python decomposition, which supports symbolic shapes
    return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *arguments)


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()


def register_load_hook(hook: Callable[[], None]) -> None:
    """Call `hook` whenever `load_state_dict` has reached any recurrent module."""

    def add_hook(module_class: Any) -> None:
        def load_and_notify(module: nn.Module, *arguments: Any, **options: Any) -> None:
            super(module_class, module)._load_from_state_dict(*arguments, **options)  # type: ignore[misc]
            hook()

        module_class._load_from_state_dict = load_and_notify

    add_hook(nn.RNNBase)
    add_hook(nn.RNNCellBase)


def get_version(tensor: Tensor) -> int | None:
    """The version counter. A tensor that was created in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def is_unmodified(tensors: Sequence[Any], fingerprints: Sequence[tuple[Tensor, int | None, int, Any]]) -> bool:
    """Whether each tensor is the object that its fingerprint starts with, with the same version and address."""
    try:
        for tensor, (original, version, address, _) in zip(tensors, fingerprints):  # noqa: B905 (a keyword is slow)
            if tensor is not original or original.data_ptr() != address:
                return False
            if version is not None and original._version != version:
                return False
    except RuntimeError:  # `swap_tensors` has made it an inference tensor, or one with no storage
        return False
    return len(tensors) == len(fingerprints)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Some operators, such as `sgn`, return a gradient of zeros that has no storage."""
    return tensor._is_zerotensor()


def is_gradient_requested(node: Any) -> bool:
    """Whether the running backward pass uses the gradient that flows into this autograd node."""
    try:
        return node is not None and _will_engine_execute_node(node)
    except RuntimeError:  # raised for a leaf whose gradient `torch.autograd.grad` returns
        return True


def get_checkpoint_frame(pack_hook: Callable[..., Any]) -> tuple[Any, bool]:
    """The state of the `torch.utils.checkpoint` call that owns the hook, or None, and whether it is recomputing."""
    function = inspect.unwrap(pack_hook)
    if getattr(function, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return (cells["frame"].cell_contents if "frame" in cells else None), False


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
    )


def get_layer_parameters(module: nn.RNNBase) -> list[Any] | None:
    """The weights that `forward` would pass to its operator, or None unless they are the registered parameters."""
    parameters, weights = module._parameters, module._flat_weights
    for name, weight in zip(module._flat_weights_names, weights, strict=False):
        if parameters.get(name) is not weight:
            return None
    return weights


def get_cell_parameters(module: nn.RNNCellBase) -> Sequence[Any] | None:
    """The same for a cell."""
    try:
        weights = _get_cell_entries(module._parameters)
    except KeyError:
        return None
    return weights[:2] if weights[2] is None is weights[3] else weights
