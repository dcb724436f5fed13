"""Resource limits for reading a file. Each is far above any real model, and is checked before the allocation."""

from __future__ import annotations

from pylstm.errors import FormatError

MAX_TENSOR_BYTES = 2**31  # one tensor: a float32 matrix with H = 11,585
MAX_METADATA_BYTES = 2**27  # a JSON header, a configuration, an index or a program
MAX_ITEMS = 2**20  # tensors or objects in one file
MAX_NODES = 2**18  # in a graph, once its functions are inlined
MAX_PICKLE_OPERATIONS = 2**23  # a checkpoint may include a vocabulary of a million words
MAX_DEPTH = 64  # nesting of dictionaries, groups, models or graphs
MAX_ARCHIVE_DEPTH = 3  # an archive, in a compressed pickle, in an archive
MAX_RANK = 32
MAX_CELLS = 4096  # layers times directions in one entry
MAX_NAME_LENGTH = 4096

# Compression, zero strides, aliases and constant graphs all let a small file describe a large array.
MAX_EXPANSION_RATIO = 256  # allocated bytes per input byte
MIN_ALLOCATION_LIMIT = 2**27  # bytes that a file of any size may allocate
OBJECT_BYTES = 64  # the accounted size of one small Python object


def check_limit(amount: int, limit: int, description: str) -> None:
    if amount > limit:
        raise FormatError(f"{description} is {amount:,}, which exceeds the limit of {limit:,}.")


class ResourceLimiter:
    """Limits the bytes that reading one source allocates, and its traversal steps through graphs and trees."""

    def __init__(self) -> None:
        self._input_bytes = self._reserved_bytes = self._step_count = 0

    def add_input_bytes(self, byte_count: int) -> None:
        self._input_bytes += byte_count

    @property
    def remaining_bytes(self) -> int:
        return self._get_allocation_limit() - self._reserved_bytes

    def reserve_bytes(self, size: int, description: str) -> None:
        if size > MAX_TENSOR_BYTES or size > self.remaining_bytes:
            check_limit(size, MAX_TENSOR_BYTES, f"The size in bytes of {description}")
            total_description = (
                f"With {description}, the number of bytes allocated for {self._input_bytes:,} input bytes"
            )
            check_limit(self._reserved_bytes + size, self._get_allocation_limit(), total_description)
        self._reserved_bytes += size

    def count_steps(self, count: int = 1) -> None:
        self._step_count += count
        check_limit(self._step_count, MAX_ITEMS, "The number of traversal steps")

    def _get_allocation_limit(self) -> int:
        return max(MIN_ALLOCATION_LIMIT, MAX_EXPANSION_RATIO * self._input_bytes)
