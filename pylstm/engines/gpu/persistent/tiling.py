"""How a persistent kernel distributes a layer over thread blocks, and the fixed rule that chooses the distribution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import IntEnum, StrEnum
from functools import partial
from itertools import product
from typing import NamedTuple

from pylstm.engines.gpu.kernels.launch import GpuProperties, LaunchConfig
from pylstm.engines.gpu.kernels.source import CellConfig, build_source

_WARP_SIZE = 32
# Per thread, without spills. Tensor cores need fewer working registers, and fewest from compute capability 9.0.
_MAX_WEIGHT_REGISTERS, _MAX_FRAGMENT_REGISTERS, _MAX_FRAGMENT_REGISTERS_BEFORE_SM_90 = 128, 192, 176
_WORKING_REGISTERS, _REGISTER_FILE_SIZE = 104, 1 << 16  # per thread beside the weights; per multiprocessor
_MAX_BUSY_THREADS = 384  # per multiprocessor. Beyond it, larger tiles do the same work with fewer instructions.
_MAX_CLUSTER_SIZE = 16
_MAX_SINGLE_BLOCK_SIZE, _MAX_TENSOR_CORE_CLUSTER_SIZE = 64, 256  # hidden sizes
_CLUSTER_CAPABILITY, _TENSOR_CORE_CAPABILITY = (9, 0), (8, 0)
_CLUSTER_UTILIZATION = 0.9  # a cluster cannot span two GPCs, so some multiprocessors stay idle
_BARRIER_BYTES = 16


class Exchange(IntEnum):
    """The protocols of exchange.cuh."""

    BLOCK = 0
    CLUSTER = 1
    GLOBAL = 2


class Pass(StrEnum):
    INFERENCE = "inference"
    TRAINING = "training"  # a forward pass that saves a tape
    BACKWARD = "backward"


class Tiling(NamedTuple):
    """The compile-time constants of one kernel. layout.cuh defines them."""

    config: CellConfig
    kernel_pass: Pass
    exchange: Exchange
    blocks: int
    units: int
    slices: int
    depth: int
    batch: int
    tensor_cores: bool

    @property
    def value_count(self) -> int:
        """The values exchanged per hidden unit, sequence and step."""
        return self.config.gate_count if self.kernel_pass == Pass.BACKWARD else 1

    @property
    def weight_registers(self) -> int:
        return (2 if self.tensor_cores else self.config.gate_count) * self.depth

    @property
    def mailbox_words(self) -> int:
        """The 32-bit words of global memory that one group needs: two buffers of (value, tag) pairs."""
        return 4 * self.batch * self.value_count * self.blocks * self.units >> self.tensor_cores

    @property
    def launch_config(self) -> LaunchConfig:
        width = max(self.blocks * self.units, self.slices * self.depth)
        row_words = _round_up(width, 64) // 2 + 16 if self.tensor_cores else width
        shared_bytes = _BARRIER_BYTES + 2 * 4 * self.batch * self.value_count * row_words
        cluster_size = self.blocks if self.exchange == Exchange.CLUSTER else 1
        return LaunchConfig(self.units * self.slices, shared_bytes, cluster_size, self.exchange == Exchange.GLOBAL)

    def count_resident_groups(self, gpu: GpuProperties) -> int:
        """Return the groups in one wave. It is a guarantee for the global exchange, and otherwise an estimate."""
        if self.exchange == Exchange.GLOBAL:
            return gpu.multiprocessor_count // self.blocks
        thread_count = self.units * self.slices
        block_registers = thread_count * (self.weight_registers + _WORKING_REGISTERS)
        blocks_per_multiprocessor = min(_REGISTER_FILE_SIZE // block_registers, _MAX_BUSY_THREADS // thread_count) or 1
        utilization = _CLUSTER_UTILIZATION if self.exchange == Exchange.CLUSTER else 1
        return int(gpu.multiprocessor_count * utilization) * blocks_per_multiprocessor // self.blocks

    def count_waves(self, gpu: GpuProperties, batch: int, directions: int) -> int:
        return math.ceil(math.ceil(batch / self.batch) * directions / self.count_resident_groups(gpu))

    def build_source(self, packed: bool) -> str:
        kernel_file = "backward.cu" if self.kernel_pass == Pass.BACKWARD else "forward.cu"
        constants = {
            f"k{name.title()}": getattr(self, name) for name in ("blocks", "units", "slices", "depth", "batch")
        }
        constants |= {"kPacked": packed, "kTraining": self.kernel_pass == Pass.TRAINING}
        constants |= {"EXCHANGE": self.exchange, "TENSOR_CORES": self.tensor_cores}
        file_names = "reduce.cuh", "layout.cuh", "exchange.cuh", "product.cuh", kernel_file
        return build_source(self.config, *file_names, **constants)


def make_tiling(
    gpu: GpuProperties,
    config: CellConfig,
    kernel_pass: Pass,
    slices: int,
    max_threads: int,
    batch: int,
    allow_cluster: bool = True,
    tensor_cores: bool = False,
) -> Tiling | None:
    """Return the tiling with these parameters, or None if it exceeds the GPU's registers or shared memory."""
    hidden_size = config.hidden_size
    depth, blocks = _round_up(-(-hidden_size // slices), 4), -(-hidden_size // (max_threads // slices))
    units = _round_up(-(-hidden_size // blocks), max(4, _WARP_SIZE // slices))
    use_cluster = allow_cluster and gpu.capability >= _CLUSTER_CAPABILITY and blocks <= _MAX_CLUSTER_SIZE
    exchange = Exchange.BLOCK if blocks == 1 else Exchange.CLUSTER if use_cluster else Exchange.GLOBAL
    tiling = Tiling(config, kernel_pass, exchange, blocks, units, slices, depth, batch, tensor_cores)
    max_fragments = _MAX_FRAGMENT_REGISTERS if gpu.capability >= (9, 0) else _MAX_FRAGMENT_REGISTERS_BEFORE_SM_90
    fits = (
        tiling.weight_registers <= (max_fragments if tensor_cores else _MAX_WEIGHT_REGISTERS)
        and tiling.launch_config.shared_bytes <= gpu.max_shared_bytes
        and batch <= slices
        and blocks <= gpu.multiprocessor_count
        and tiling.count_resident_groups(gpu) > 0
    )
    return tiling if fits else None


def choose_tiling(
    gpu: GpuProperties, config: CellConfig, kernel_pass: Pass, batch: int, directions: int
) -> Tiling | None:
    """Return the first candidate with the fewest waves, preferring clusters to the global exchange, or None."""
    candidates = list(filter(None, _generate_candidates(gpu, config, kernel_pass)))
    single_block = [tiling for tiling in candidates if tiling.exchange == Exchange.BLOCK]
    return min(
        single_block or candidates,
        key=lambda tiling: (tiling.count_waves(gpu, batch, directions), tiling.exchange),
        default=None,
    )


def _generate_candidates(gpu: GpuProperties, config: CellConfig, kernel_pass: Pass) -> Iterator[Tiling | None]:
    """Yield tilings in order of their time per step on an H200: small tiles first, and then small blocks."""
    make, hidden_size = partial(make_tiling, gpu, config, kernel_pass), config.hidden_size
    if config.dtype == "float16" and hidden_size > _MAX_SINGLE_BLOCK_SIZE and gpu.capability >= _TENSOR_CORE_CAPABILITY:
        for allow_cluster in (hidden_size <= _MAX_TENSOR_CORE_CLUSTER_SIZE, False):
            yield make(8, 256, 8, allow_cluster, tensor_cores=True)
        return
    min_slices = next((slices for slices in (2, 4, 8, 16) if make(slices, 256, 1)), _WARP_SIZE)
    for tile_batch in (1, 2, 4, 8):
        slices = max(min_slices, tile_batch)
        for thread_count, allow_cluster in product((128, 256) if slices >= 8 else (256,), (True, False)):
            yield make(slices, thread_count, tile_batch, allow_cluster)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
