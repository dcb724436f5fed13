"""Non-reentrant activation checkpointing, whose recomputation must save the same tensors as the forward pass.

pylstm and torch save different tensors, and a mode or an `enable` block may cover only one of the two passes. So the
forward pass records who ran each call, and the recomputation replays that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pylstm.torch.call import Call
from pylstm.torch.private_api import get_checkpoint_frame

if TYPE_CHECKING:
    from pylstm.torch.accelerator import Accelerator


def try_call_or_replay(accelerator: Accelerator | None, call: Call, hooks: Any) -> Any:
    """As `Accelerator.try_call`, given the active saved-tensor hooks. Without an accelerator, the reason is empty."""
    frame, is_recomputing = get_checkpoint_frame(hooks[0]) if hooks else (None, False)
    history = [] if frame is None else vars(frame).setdefault("pylstm_history", [])
    if is_recomputing:  # each recomputation has a hook of its own, which holds the iterator
        original = next(vars(hooks[0]).setdefault("pylstm_replay", iter(history)), None)
        return original.try_call(call, True) if original else "checkpoint recomputation of a call that torch ran"
    index = len(history)
    history.append(None)
    result = accelerator.try_call(call) if accelerator else ""
    if type(result) is not str:
        history[index] = accelerator
    return result
