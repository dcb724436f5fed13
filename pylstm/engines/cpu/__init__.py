"""The CPU engine."""

from pylstm.engines.cpu.affine import Affine
from pylstm.engines.cpu.attention import AttentionKernels
from pylstm.engines.cpu.engine import CpuEngine
from pylstm.engines.cpu.machine import get_default_thread_count, get_supported_isas, measure_peak_flops

__all__ = [
    "Affine",
    "AttentionKernels",
    "CpuEngine",
    "get_default_thread_count",
    "get_supported_isas",
    "measure_peak_flops",
]
