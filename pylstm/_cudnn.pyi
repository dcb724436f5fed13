"""cuDNN 9's LSTM and GRU calls. The library is loaded at run time, and device memory is passed by address."""

from enum import Enum
from typing import Any

import numpy as np

from pylstm.errors import DeviceError

type _Buffer = tuple[int, int]  # address, bytes
type _State = list[int]  # the address of h, then of an LSTM's c
type _Data = tuple[DataType, Layout, int, int, list[int]]  # ..., steps, width, lengths
type _Tensor = tuple[DataType, list[int], list[int]]  # ..., shape, strides

class CudnnError(DeviceError):
    status: int  # cuDNN's, or 0 if the library could not be loaded
    unsupported: bool  # cuDNN only rejected these settings, so another algorithm or layout may work

class CellMode(Enum):
    lstm = 2
    gru = 3

class Algorithm(Enum):
    standard = 0
    static = 1
    small_h = 3

class DataType(Enum):
    float32 = 0
    float64 = 1
    float16 = 2
    bfloat16 = 9

class MathType(Enum):
    default = 0
    tensor_op = 1
    fma = 3

class Layout(Enum):
    time_major = 0
    packed = 1

def load(path: str, loaded_only: bool = False) -> Library:
    """With `loaded_only`, only a library that the process has already loaded is accepted."""

class Library:
    @property
    def path(self) -> str: ...
    @property
    def version(self) -> int: ...
    def create_handle(self) -> Handle: ...
    def create_rnn(
        self,
        handle: Handle | None,
        *,
        cell: CellMode,
        algorithm: Algorithm,
        data: DataType,
        arithmetic: DataType,
        math: MathType,
        input_size: int,
        hidden_size: int,
        output_size: int,
        layers: int,
        bidirectional: bool,
        padded: bool,
    ) -> Rnn:
        """`output_size == hidden_size` means no projection. `padded` selects the time-major layout."""

class Handle:
    """Belongs to the GPU that was current when it was created, and serves one thread at a time."""

    def set_stream(self, stream: int) -> None: ...

class Rnn:
    """A stack's descriptors, for one thread at a time. Without a handle they can be set and read, but not run.

    The forward and backward calls queue their work on the handle's stream, without the GIL. cpp/cudnn/rnn.h has the
    shapes of their arguments.
    """

    def get_weight_bytes(self, handle: Handle) -> int: ...
    def get_weight_blocks(self, handle: Handle, weights: _Buffer) -> list[tuple[int, int, bool, int, int]]:
        """Each block's cell, index, whether it is a bias, offset in bytes, and count of elements."""
    def set_batch(self, layout: Layout, lengths: np.ndarray) -> None:
        """Describe the next calls' batch. `lengths` is int32."""
    def get_space_bytes(self, handle: Handle, training: bool) -> tuple[int, int]:
        """The sizes of the workspace and the reserve space, for the described batch."""
    def forward(
        self,
        handle: Handle,
        x: int,
        y: int,
        initial: _State,
        final: _State,
        weights: _Buffer,
        workspace: _Buffer,
        reserve: _Buffer | None,
    ) -> None:
        """Write y and the `final` state. With a reserve space, it runs in training mode."""
    def backward_data(
        self,
        handle: Handle,
        y: int,
        dy: int,
        dx: int,
        initial: _State,
        d_final: _State,
        d_initial: _State,
        weights: _Buffer,
        workspace: _Buffer,
        reserve: _Buffer,
    ) -> None:
        """Write dx and `d_initial`. It follows a training `forward`, and changes the reserve space."""
    def backward_weights(
        self, handle: Handle, x: int, y: int, initial: _State, d_weights: _Buffer, workspace: _Buffer, reserve: _Buffer
    ) -> None:
        """Add to `d_weights`. It follows `backward_data`, on the same reserve space."""
    def read_settings(self) -> dict[str, Any]:
        """The keyword arguments of `create_rnn`, read back from cuDNN."""
    def read_batch(self) -> tuple[_Data, _Data, list[_Tensor]]:
        """The descriptors of x, y and each part of the state, read back from cuDNN."""
