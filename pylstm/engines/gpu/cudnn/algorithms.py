"""Which of cuDNN's algorithms to try for a batch of equal lengths. A ragged batch always uses the standard one.

The persistent algorithms keep the recurrent weights on the chip for a whole sequence. The standard one launches
kernels at every step. The rule is torch's.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from pylstm._cudnn import Algorithm
from pylstm.cell import Layer
from pylstm.engines.gpu.kernels.launch import GpuProperties
from pylstm.kind import Kind

_MAX_SMALL_H, _MAX_SMALL_H_BACKWARD = 192, 128  # the hidden sizes up to which torch uses the small-H algorithm


class Phase(Enum):
    INFERENCE = "inference"
    TRAINING = "training"  # a forward call that fills a reserve space
    BACKWARD = "backward"  # its algorithm may differ from the forward call's


class StackShape(NamedTuple):
    """The shape of the layers in one cuDNN call."""

    kind: Kind
    input_size: int
    hidden_size: int
    output_size: int  # of one direction
    layer_count: int
    directions: int

    @classmethod
    def from_layers(cls, layers: Sequence[Layer]) -> StackShape:
        cell = layers[0].cells[0]
        return cls(cell.kind, cell.input_size, cell.hidden_size, cell.output_size, len(layers), len(layers[0].cells))

    def can_split(self, steps: int, batch: int) -> bool:
        """Whether a call can be split into smaller ones. A bidirectional call cannot be split in time."""
        return batch > 1 or (steps > 1 and self.directions == 1)


def get_persistent_algorithms(
    shape: StackShape, batch: int, dtype: str, gpu: GpuProperties, phase: Phase
) -> list[Algorithm]:
    """Return the algorithms to try before the standard one, fastest first."""
    # cuDNN rejects them in float64. In bfloat16 it accepts them, but runs the standard algorithm.
    if shape.output_size != shape.hidden_size or dtype not in ("float32", "float16"):
        return []
    is_small = shape.hidden_size <= (_MAX_SMALL_H_BACKWARD if phase == Phase.BACKWARD else _MAX_SMALL_H)
    return [Algorithm.small_h] * is_small + [Algorithm.static] * uses_static_algorithm(shape, batch, dtype, gpu)


def uses_static_algorithm(shape: StackShape, batch: int, dtype: str, gpu: GpuProperties) -> bool:
    """Whether torch uses the static algorithm. The conditions on the GPU select large ones, such as the A100."""
    major, minor = gpu.capability
    return (
        dtype == "float16"
        and shape.kind == Kind.LSTM
        and shape.layer_count == shape.directions == 1
        and shape.hidden_size <= 1024
        and shape.hidden_size % 128 == shape.input_size % 128 == batch % 8 == 0
        and batch <= 128
        and major >= 8
        and minor != 6
        and gpu.multiprocessor_count >= 98
    )
