"""The smallest calls that pylstm runs faster than torch. A call's rows are its steps times its sequences."""

from __future__ import annotations

import torch
from torch.backends import mkldnn

from pylstm.kind import Kind
from pylstm.torch.call import BatchShape, Call
from pylstm.torch.tensors import PLAIN_TYPES

# Comparing the weights reads them twice, while torch's whole call on a few rows reads them once. The time saved on
# one row pays for comparing this many bytes a gate, which is a float32 cell of 64 -> 64.
_GATE_BYTES_PER_ROW = 1 << 15
_SUFFICIENT_ROWS = 32  # from here on, the products outweigh the comparison, or the packing in each pass of training
_HAS_ONEDNN = mkldnn.is_available()


def exceeds_inference_threshold(call: Call) -> bool:
    """For a call without gradients, which first compares the weights with the packed ones."""
    if len(call.weights) < 2 or type(W := call.weights[0]) not in PLAIN_TYPES or W.layout is not torch.strided:
        return True  # the weight cache gives the reason
    if W.ndim != 2 or not W.numel():
        return True
    (row_count, input_size), gate_count = W.shape, len(call.kind.gates)
    hidden_size = row_count // gate_count
    min_rows = min((input_size + hidden_size) * hidden_size * W.itemsize // _GATE_BYTES_PER_ROW, _SUFFICIENT_ROWS)
    return call.x.numel() >= input_size * min_rows or _uses_onednn(call)


def exceeds_training_threshold(call: Call, batch: BatchShape) -> bool:
    """For a call with gradients, which packs the weights in each pass where torch reads them in place."""
    return batch.row_count >= _SUFFICIENT_ROWS or batch.step_count > 1 or _uses_onednn(call)


def _uses_onednn(call: Call) -> bool:
    """Where torch hands an LSTM to oneDNN, it reorders the weights in every call."""
    if call.kind is not Kind.LSTM or call.is_cell or call.batch_sizes is not None:
        return False
    has_bias, layer_count, bidirectional = call.structure
    has_projection = len(call.weights) > layer_count * (1 + bidirectional) * (4 if has_bias else 2)
    return not has_projection and call.x.dtype is torch.float32 and _HAS_ONEDNN and bool(mkldnn.enabled)
