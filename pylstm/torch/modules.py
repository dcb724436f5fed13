"""Pickles from pylstm 0.1 and 0.2 name this module and its function."""

from torch import nn


def _blank(module_class: type[nn.Module]) -> nn.Module:
    """An instance for pickle to fill in. Its stored attributes include the accelerator."""
    return object.__new__(module_class)
