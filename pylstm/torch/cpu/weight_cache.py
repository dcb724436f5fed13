"""A module's packed weights, kept current."""

from __future__ import annotations

import time
from functools import cached_property

from pylstm.errors import FormatError, InputError
from pylstm.lstm import Recurrent
from pylstm.runtime.executor import Executor
from pylstm.torch.call import Call, Structure
from pylstm.torch.cpu.snapshots import Snapshot, take_snapshot
from pylstm.torch.tensors import UnsupportedCall
from pylstm.weights import Weights

# Packing costs as much as many calls. After the first few times, changed weights are packed again only once this
# multiple of the packing time has passed. torch runs the calls in between, so packing takes at most 3% of the time.
_PACKS_WITHOUT_BACKOFF, _REPACK_BACKOFF_FACTOR = 3, 32


class PackedWeights:
    """Executors for the weights of one snapshot."""

    def __init__(self, snapshot: Snapshot, structure: Structure, precision: str | None, thread_count: int) -> None:
        self.snapshot, self.structure, self.thread_count, self.dtype = snapshot, structure, thread_count, snapshot.dtype
        self.precision = precision if precision and snapshot.precision != "float64" else snapshot.precision
        architecture = snapshot.architecture
        self._layers = tuple(map(architecture.create_layer, architecture.split_by_layer(snapshot.get_arrays())))
        self.executor = self._create_executor(Weights(self._layers))
        self.try_call, self.try_step = self.executor.fast_path.try_call, self.executor.fast_path.try_step

    @cached_property
    def layer_executors(self) -> list[Executor]:
        """One for each layer, for calls with dropout between them."""
        return [self._create_executor(Weights((layer,))) for layer in self._layers]

    def _create_executor(self, weights: Weights) -> Executor:
        return Recurrent.from_weights(weights, precision=self.precision, threads=self.thread_count).executor


class WeightCache:
    """Threads may share it: `packed` is replaced in one assignment, and each call checks the one that it uses."""

    def __init__(self, frozen: bool, precision: str | None) -> None:
        self._frozen, self._precision = frozen, precision
        self.packed: PackedWeights | None = None
        self._pack_count, self._next_pack_time = 0, 0.0

    def get_packed(self, call: Call, thread_count: int) -> PackedWeights:
        packed = self.packed
        if (
            packed is not None
            and packed.thread_count >= thread_count
            and packed.structure == call.structure
            and packed.snapshot.matches_weights(call.weights)
        ):
            return packed
        self.packed, start = None, time.monotonic()
        # torch cannot stand in for an integer precision without changing the result.
        may_wait = self._precision in (None, "float32") and not call.quantized_module
        if may_wait and self._pack_count >= _PACKS_WITHOUT_BACKOFF and start < self._next_pack_time:
            raise UnsupportedCall("weights that keep changing")
        try:
            packed = PackedWeights(take_snapshot(call, self._frozen), call.structure, self._precision, thread_count)
        except (FormatError, InputError) as error:
            raise UnsupportedCall(str(error)) from None
        self.packed, self._pack_count = packed, self._pack_count + 1
        self._next_pack_time = start + (time.monotonic() - start) * _REPACK_BACKOFF_FACTOR
        return packed
