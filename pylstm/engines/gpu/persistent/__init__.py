"""The host side of the persistent kernels, independent of the array library.

`prepare_layer` decides whether the kernels should run a call, and returns the object that launches them. An
`ArrayBackend` supplies allocation, matrix products and the stream. A warm call neither synchronizes nor uploads, so it
can be captured in a CUDA graph.
"""

from pylstm.engines.gpu.kernels.source import CellConfig
from pylstm.engines.gpu.persistent.backend import ArrayBackend
from pylstm.engines.gpu.persistent.dispatch import prepare_layer
from pylstm.engines.gpu.persistent.layer import KernelLayer, PersistentLayer
from pylstm.engines.gpu.persistent.operands import CellWeights, RowLayout, StatePair
from pylstm.engines.gpu.persistent.selection import CallShape

__all__ = [
    "ArrayBackend",
    "CallShape",
    "CellConfig",
    "CellWeights",
    "KernelLayer",
    "PersistentLayer",
    "RowLayout",
    "StatePair",
    "prepare_layer",
]
