"""NumPy arrays and bytes, as each pickle protocol and joblib encode them."""

from __future__ import annotations

import math
from typing import Any

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.tensors import Tensor, parse_shape
from pylstm.formats.containers import unpickler
from pylstm.formats.containers.unpickler import PickledList, PickledObject

_JOBLIB = "joblib.numpy_pickle.NumpyArrayWrapper"
_OLD_JOBLIB = ("joblib.numpy_pickle.NDArrayWrapper", "joblib.numpy_pickle.ZNDArrayWrapper")


def to_tensor(record: Any, limiter: limits.ResourceLimiter) -> Tensor | None:
    """The array that `record` represents, or None if it is not a numeric NumPy array."""
    if not (stored := get_array_fields(record)):
        return None
    data, dtype, extents, order = stored
    if order not in ("C", "F"):
        return Tensor.make_unreadable(f"The array's memory order is {order!r}, but must be 'C' or 'F'.")
    shape = parse_shape(extents)

    def load() -> Any:
        kind = dtype.args[0]
        name = kind.name.removeprefix("ml_dtypes.") if isinstance(kind, PickledObject) else dtype.state[1] + kind
        array = to_byte_range(data, limiter).as_tensor(name, shape[::-1] if order == "F" else shape).load()
        return array.T if order == "F" else array

    return Tensor(shape, load)


def get_array_fields(record: Any) -> tuple[Any, ...] | None:
    """An array's data, dtype, shape and order, still undecoded."""
    if not isinstance(record, PickledObject):
        return None
    if record.name.endswith(_JOBLIB):
        fields = tuple(record.state[key] for key in ("data", "dtype", "shape", "order"))
        return fields if isinstance(fields[0], ByteRange) else None
    if not record.name.startswith("numpy.") or not record.args:
        return None
    if record.name.endswith("._frombuffer"):
        return tuple(record.args[:4])
    if record.name.endswith(("._reconstruct", ".ndarray")) and isinstance(record.state, PickledList):
        *_, extents, dtype, fortran, data = record.state
        is_dense = len(record.state) == 5 and not isinstance(data, PickledList)  # a masked array has more
        return (data, dtype, extents, "F" if fortran else "C") if is_dense else None
    return None


def to_byte_range(data: Any, limiter: limits.ResourceLimiter) -> ByteRange:
    """Bytes in any protocol's encoding. Before protocol 3 they are stored as Latin-1 text."""
    if isinstance(data, PickledObject) and data.name == "_codecs.encode" and data.args:
        data = data.args[0]
    if isinstance(data, PickledObject) and data.name == "text" and data.args:
        data = data.args[0].read_bytes().decode()
    if isinstance(data, ByteRange):
        return data.get_subrange(0, data.size)
    return ByteRange.from_bytes(data.encode("latin-1") if isinstance(data, str) else b"" + data, limiter)


def skip_joblib_data(record: PickledObject, file: ByteRange) -> None:
    """joblib writes an array's data inside the pickle stream, after its description. Record its range and skip it."""
    if record.name.endswith(_OLD_JOBLIB):
        raise FormatError(
            "The file is from joblib 0.9 or older, which stores arrays in separate files and is not supported. "
            "Open it with joblib.load, and pass the result."
        )
    if not record.name.endswith(_JOBLIB):
        return
    state, dtype = record.state, record.state["dtype"]
    code, (size, _, flags) = dtype.args[0], (*dtype.state[5:8], 0, 0, 0)[:3]
    if flags & 1:  # NumPy's flag for a type that holds objects. Such an array is a pickle of its own.
        state["data"] = unpickler.load_pickle(file)
        return
    if state.get("numpy_array_alignment_bytes") is not None:
        file.take_range(*file.read_struct("B"))
    state["data"] = file.take_range(math.prod(parse_shape(state["shape"])) * (size if size >= 0 else int(code[1:])))
