"""The state that pylstm adds to a module, and the decision whether pylstm or torch runs each call."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import get_num_threads, is_grad_enabled

from pylstm.errors import InputError
from pylstm.serialization import Serializable
from pylstm.torch import interception
from pylstm.torch.autograd import run_differentiable
from pylstm.torch.call import Call, check_input, check_weights
from pylstm.torch.cpu.inference import run_inference
from pylstm.torch.cpu.plans import get_plan
from pylstm.torch.cpu.thresholds import exceeds_inference_threshold, exceeds_training_threshold
from pylstm.torch.cpu.training import get_cpu_passes
from pylstm.torch.cpu.weight_cache import WeightCache
from pylstm.torch.cuda.dispatch import run_cuda_call
from pylstm.torch.private_api import (
    call_without_function_modes,
    exclude_from_dynamo,
    has_custom_function_mode,
    has_function_mode,
    is_any_autocast_enabled,
    is_tracing,
)
from pylstm.torch.tensors import CPU_PRECISIONS, PLAIN_TYPES, SlowerCall, UnsupportedCall, get_signature

_PRECISIONS = ("float32", "int16", "int8")


def check_precision(precision: str | None) -> None:
    if precision is not None and precision not in _PRECISIONS:
        raise InputError(f"precision must be None or one of {', '.join(_PRECISIONS)}, but it is {precision!r}.")


class Accelerator(Serializable):
    """A copy or a pickle of it holds only the options."""

    def __init__(self, frozen: bool, precision: str | None, calls: dict[str, int] | None = None) -> None:
        self.frozen, self.precision = bool(frozen), precision
        self.calls: dict[str, int] = defaultdict(int) if calls is None else calls
        self.cache = WeightCache(self.frozen, precision)
        self.ran_last_call = False
        # The signature and the reason of the last `SlowerCall`. Deciding again would measurably slow a small call.
        self.slower_call: tuple[Any, str] = None, ""
        interception.install_interception()

    def _to_fields(self) -> dict[str, Any]:
        return {"frozen": self.frozen, "precision": self.precision}

    @exclude_from_dynamo
    def try_call(self, call: Call, is_replay: bool = False) -> Any:
        """The operator's result, or the reason why torch must run the call. Only the first is counted in `calls`.

        `is_replay` marks checkpointing's recomputation of a call that pylstm ran, which no mode may divert to torch.
        """
        has_mode = has_function_mode()
        if not is_replay and (is_tracing() or (has_mode and has_custom_function_mode())):
            return "tracing"
        try:
            result = call_without_function_modes(self._run_call, call) if has_mode else self._run_call(call)
        except UnsupportedCall as error:
            if type(error) is SlowerCall and call.batch_sizes is None:
                self.slower_call = get_signature(call.x), error.reason
            return error.reason
        self.calls["pylstm"] += 1
        self.ran_last_call = True
        return result

    def _run_call(self, call: Call) -> Any:
        x = call.x
        if type(x) not in PLAIN_TYPES:
            raise UnsupportedCall
        if not x.is_cpu:
            self.cache.packed = None  # the module has left the CPU
            if x.is_cuda:
                return run_cuda_call(call)
            raise UnsupportedCall(f"its input is on {x.device}")
        if is_any_autocast_enabled():
            raise SlowerCall("autocast")
        if is_grad_enabled() and call.requires_grad():
            return self._run_cpu_training(call)
        if not (self.frozen or self.precision or call.quantized_module or exceeds_inference_threshold(call)):
            raise SlowerCall("too few rows to repay the check")
        return run_inference(call, self.cache)

    def _run_cpu_training(self, call: Call) -> Any:
        if call.quantized_module or self.precision not in (None, "float32"):
            raise UnsupportedCall("gradients")
        architecture, weight = check_weights(call), call.weights[0]
        batch = check_input(call, architecture, weight.dtype, weight.device)
        if not (self.precision or exceeds_training_threshold(call, batch)):
            raise SlowerCall("too few rows to repay packing")
        passes = get_cpu_passes(architecture, CPU_PRECISIONS[weight.dtype], get_num_threads())
        return run_differentiable(call, architecture, batch, get_plan(batch), passes)
