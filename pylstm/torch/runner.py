"""Pickles from pylstm 0.1 and 0.2 name this module and its constructor."""

from pylstm.torch.accelerator import Accelerator


def Runner(frozen: bool, precision: str | None) -> Accelerator:
    return Accelerator(frozen, precision)
