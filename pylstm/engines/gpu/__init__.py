"""The GPU engine."""

from pylstm.engines.gpu.availability import get_status
from pylstm.engines.gpu.cudnn.obstacles import cudnn_obstacle
from pylstm.engines.gpu.engine import GpuEngine

__all__ = ["GpuEngine", "cudnn_obstacle", "get_status"]
