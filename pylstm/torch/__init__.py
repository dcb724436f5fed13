"""Running the LSTM and GRU modules of an existing torch program on pylstm."""

from __future__ import annotations

import re

from torch import nn

from pylstm.errors import InputError
from pylstm.torch.accelerator import Accelerator, check_precision
from pylstm.torch.registry import ATTRIBUTE, find_supported_class
from pylstm.torch.report import Report
from pylstm.torch.session import disable, enable
from pylstm.torch.tensors import find_unsupported_weight

__all__ = ["Report", "accelerate", "disable", "enable", "restore"]


def accelerate(model: nn.Module, *, frozen: bool = False, precision: str | None = None) -> Report:
    """Run the model's LSTM and GRU modules on pylstm. torch still runs any call that needs its own operators.

    frozen:     skip the comparison of the weights' bytes in each call. A change is then detected only through torch's
                version counters, the tensors' addresses, optimizer steps and `load_state_dict`.
    precision:  "float32", "int16" or "int8", for modules that take float32 input on the CPU. By default a module
                computes in its own dtype, and one that torch has quantized to qint8 computes in int8.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, but it is a {type(model).__name__}.")
    check_precision(precision)
    report = Report()
    for name, module in model.named_modules():
        if reason := _get_skip_reason(module):
            report.skipped[name] = reason
        elif find_supported_class(module):
            accelerator = vars(module)[ATTRIBUTE] = Accelerator(frozen, precision)
            report.replaced.append(name)
            report.calls[name] = accelerator.calls
    return report


def restore(model: nn.Module) -> None:
    """Undo `accelerate`, in place."""
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)


def _get_skip_reason(module: nn.Module) -> str | None:
    module_class = type(module)
    if find_supported_class(module):
        return find_unsupported_weight(module.parameters())
    if module_class.__module__.startswith("torch.jit."):
        return "it is compiled TorchScript" if re.search("LSTM|GRU", getattr(module, "original_name", "")) else None
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) or re.fullmatch("(LSTM|GRU|RNN)(Cell)?", module_class.__name__):
        return f"it is a {module_class.__module__}.{module_class.__name__}"
    return None
