"""The CPU kernels and thread pool. Every argument is validated, and an invalid one raises ValueError or TypeError."""

from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from pylstm.engines.base import LayerWeights
from pylstm.engines.cpu.backward_strategy import BackwardStrategy
from pylstm.engines.cpu.panels import PackedCell
from pylstm.engines.cpu.panels import PackedMatrix as MatrixDescription
from pylstm.engines.cpu.strategy import ParallelStrategy

MAX_THREADS: int

def get_instruction_sets() -> dict[str, tuple[int, int, bool, bool]]:
    """The instruction sets that this CPU supports, fastest first, each with the fields of `machine.InstructionSet`."""

def find_openmp(library: str) -> bool:
    """Resolve the OpenMP entry points through `library`, which must already be loaded."""

def batched_matmul(
    isa: str, float64: bool, a: np.ndarray, transpose_a: bool, b: np.ndarray, transpose_b: bool, threads: int, /
) -> np.ndarray:
    """`a @ b` for contiguous, non-empty batches of matrices, each of which may be stored transposed."""

def compute_attention(
    isa: str,
    float64: bool,
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    head_count: int,
    scale: float,
    average_queries: bool,
    threads: int,
    /,
) -> np.ndarray:
    """softmax(scale * query @ key.T) @ value for each sample and head, as (B, Tq, Dv), or averaged to (B, 1, Dv)."""

def borrow_openmp(threads: int) -> None:
    """Run the calling thread's jobs on `threads` OpenMP threads, or on pylstm's thread pool if `threads` is 0."""

def run_peak_loop(isa: str, dtype: int, round_count: int) -> int:
    """Run multiply-adds with no memory access, and return the operation count."""

@final
class Cell:
    def __init__(self, isa: str, float64: bool, description: PackedCell, /) -> None: ...

@final
class Plan:
    def __init__(
        self,
        lengths: np.ndarray,
        starts: np.ndarray,
        row_indices: np.ndarray | None,
        stride: int,
        rows: int,
        /,
    ) -> None: ...

@final
class Matrix:
    def __init__(
        self, isa: str, float64: bool, description: MatrixDescription, input_size: int, output_size: int, /
    ) -> None: ...
    def try_apply(self, x: Any, threads: int, /) -> np.ndarray | None: ...

@final
class Autotuner:
    """Selects among a group's parallel strategies by timing calls. Exposed so that tests can simulate the timings."""

    def __init__(self, candidate_count: int, /) -> None: ...
    def get_candidate_index(self) -> int: ...
    def record_timing(self, seconds: float, work: float, /) -> None: ...

@final
class Group:
    def __init__(
        self,
        cells: Sequence[Cell],
        get_candidates: Callable[[int, int, int], Sequence[ParallelStrategy]],
        max_steps: int,
        max_rows: int,
        /,
    ) -> None: ...
    def run_chunk(
        self,
        x: np.ndarray,
        plan: Plan,
        first_step: int,
        end_step: int,
        state: Any,
        y: np.ndarray | None,
        cell_states: np.ndarray | None,
        /,
    ) -> None: ...
    def try_step(self, frame: Any, state: Any, out: Any, slots: Any = None) -> tuple[Any, Any] | None: ...
    def try_call(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        offsets: Any,
        time_major: bool,
        output: bool,
        mask: Any = None,
        reset: Any = None,
    ) -> tuple[Any, Any] | None: ...

@final
class OnnxNode:
    """One layer for ONNX Runtime's custom operator (cpp/onnxruntime), which looks it up by `id`."""

    def __init__(self, group: Group, /) -> None: ...
    @property
    def id(self) -> int: ...
    @property
    def calls(self) -> int: ...
    @property
    def directions(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...

@final
class DifferentiableLayer:
    """Forward and backward passes of one layer, with weights passed per call. See cpp/cpu/python/differentiable.h."""

    def __init__(
        self,
        isa: str,
        float64: bool,
        descriptions: Sequence[PackedCell],
        column_orders: Sequence[Sequence[int]],
        get_candidates: Callable[[int, int, int], Sequence[ParallelStrategy]],
        threads: int,
        /,
    ) -> None: ...
    def get_tape_size(self, plan: Plan, /) -> int: ...
    def forward(
        self, weights: LayerWeights, x: np.ndarray, plan: Plan, state: Any, y: np.ndarray, tape: np.ndarray, /
    ) -> None: ...
    def backward(
        self,
        weights: LayerWeights,
        x: np.ndarray,
        plan: Plan,
        tape: np.ndarray,
        dy: np.ndarray | None,
        dstate: Any,
        dx: Sequence[np.ndarray | None],
        gradients: LayerWeights,
        split: BackwardStrategy,
        /,
    ) -> None: ...
