"""Run a trained LSTM or GRU, from any framework, on the CPU or through cuDNN."""

from typing import TYPE_CHECKING, Any

from pylstm import packing
from pylstm.activations import Activation
from pylstm.errors import DeviceError, Error, FormatError, InputError
from pylstm.formats import inspect, read_tensors
from pylstm.lstm import GRU, LSTM, load
from pylstm.sequence import SequencePlan
from pylstm.serialization import from_serialized
from pylstm.weights import Weights, bidirectional, from_arrays, read, stack

if TYPE_CHECKING:
    from pylstm import onnx as onnx
    from pylstm import torch as torch
    from pylstm.models import Model, load_model
    from pylstm.verification import verify

__version__ = "0.3.0"
__all__ = [
    "GRU",
    "LSTM",
    "Activation",
    "DeviceError",
    "Error",
    "FormatError",
    "InputError",
    "Model",
    "SequencePlan",
    "Weights",
    "bidirectional",
    "from_arrays",
    "from_serialized",
    "inspect",
    "load",
    "load_model",
    "packing",
    "read",
    "read_tensors",
    "stack",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Lazily import the submodules that are slow to import or that require a framework."""
    if name == "torch":
        import pylstm.torch

        return pylstm.torch
    if name == "onnx":
        import pylstm.onnx

        return pylstm.onnx
    if name in ("Model", "load_model"):
        from pylstm import models

        return getattr(models, name)
    if name == "verify":
        from pylstm.verification import verify

        return verify
    raise AttributeError(f"module 'pylstm' has no attribute {name!r}")
