"""Finding a module's accelerator: the one that `accelerate` gave it, or else one from the innermost `enable`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.ao.nn.quantized import dynamic

from pylstm.torch.private_api import exclude_from_dynamo

if TYPE_CHECKING:
    from pylstm.torch.accelerator import Accelerator
    from pylstm.torch.session import Session

ATTRIBUTE = "_pylstm"  # in a module's `__dict__`. Stored pickles have this name.
_CLASSES = [getattr(package, name) for package in (nn, dynamic) for name in ("LSTM", "GRU", "LSTMCell", "GRUCell")]
sessions: list[Session] = []


def find_supported_class(module: nn.Module) -> type | None:
    return next((module_class for module_class in _CLASSES if isinstance(module, module_class)), None)


@exclude_from_dynamo
def find_accelerator(module: Any) -> Accelerator | None:
    accelerator = module.__dict__.get(ATTRIBUTE)
    if accelerator is None and sessions:
        for session in sessions[-1:]:  # another thread may have emptied the list
            return session.get_module_accelerator(module)
    return accelerator
