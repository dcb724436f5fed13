"""Each framework's tensor names and gate order. Any container may have any layout."""

from __future__ import annotations

from pylstm.formats import flax, mxnet, tensorflow, torch
from pylstm.formats.common import limits
from pylstm.formats.common.entries import SourceItems
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.keras import weights_only
from pylstm.formats.paddle import layout as paddle


def find_entries(tensors: Tensors) -> SourceItems:
    limits.check_limit(len(tensors), limits.MAX_ITEMS, "The number of tensors")
    limits.check_limit(max(map(len, tensors), default=0), limits.MAX_NAME_LENGTH, "The length of a name")
    yield from paddle.find_entries(tensors) if paddle.is_paddle(tensors) else torch.find_entries(tensors)
    yield from mxnet.find_entries(tensors)
    yield from flax.find_entries(tensors)
    yield from tensorflow.find_entries(tensors)
    yield from weights_only.find_entries(tensors)


def decode_tensors(tensors: Tensors) -> Tensors:
    """The tensors as their framework loads them, where that differs from the stored encoding."""
    return paddle.decode_tensors(tensors) if paddle.is_paddle(tensors) else tensors
