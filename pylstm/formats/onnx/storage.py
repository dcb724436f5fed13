"""An ONNX file's structure, with its large tensors left on the disk until they are needed."""

from __future__ import annotations

import math
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.tensors import parse_dtype, parse_shape
from pylstm.formats.containers import protobuf

_MAX_INLINE_BYTES = 2**14  # a smaller message is read whole
# The fields through which a tensor can be reached: message type -> field number -> nested message type.
_NESTED_MESSAGE_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_DATA_FIELDS = (4, 9, 10)  # float_data, raw_data and double_data: all are packed little-endian elements
DTYPES = {1: "<f4", 2: "u1", 3: "i1", 4: "<u2", 5: "<i2", 6: "<i4", 7: "<i8", 9: "bool", 10: "<f2", 11: "<f8"}
DTYPES |= {12: "<u4", 13: "<u8", 16: "bfloat16"}


class OnnxFile:
    """`model` is the structure, and `read_tensor` loads one tensor. External data is resolved relative to `path`."""

    def __init__(self, source: ByteRange | onnx.ModelProto, path: Path | None, source_files: SourceFiles) -> None:
        self.limiter = source_files.limiter
        self._open_external_file = cache(partial(source_files.open_sibling, path)) if path else _reject_external_file
        if isinstance(source, ByteRange):
            self._file, self.model = source, onnx.ModelProto.FromString(_strip_tensor_data(source, "model", 0))
        else:
            self._file, self.model = ByteRange.from_bytes(b"", source_files.limiter), source
            self.limiter.add_input_bytes(limits.MAX_TENSOR_BYTES)  # an upper bound: ByteSize() would copy the message
        if not self.model.HasField("graph") or (self.model.ir_version >= 3 and not self.model.opset_import):
            raise FormatError("The ONNX model is truncated or corrupt: it lacks a graph or an opset_import.")

    def read_tensor(self, tensor: TensorProto) -> np.ndarray:
        shape = parse_shape(tensor.dims)
        limits.check_limit(
            _get_byte_count(tensor), limits.MAX_TENSOR_BYTES, f"The size in bytes of the tensor {tensor.name!r}"
        )
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self.get_external_data(tensor)
            if tensor.data_type in DTYPES:
                return data.as_tensor(DTYPES[tensor.data_type], shape).load()
            tensor = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.read_bytes())
        if tensor.data_type in DTYPES and (raw := tensor.raw_data):
            return np.frombuffer(raw, parse_dtype(DTYPES[tensor.data_type])).reshape(shape)
        return numpy_helper.to_array(tensor)

    def get_external_data(self, tensor: TensorProto) -> ByteRange:
        """Return the byte range, in an external file or in this one, that holds a tensor's data."""
        reference = {entry.key: entry.value for entry in tensor.external_data}
        file = self._open_external_file(reference["location"]) if reference["location"] else self._file
        return file.get_subrange(
            int(reference.get("offset", 0)), int(reference.get("length", 0)) or _get_byte_count(tensor)
        )


def _get_byte_count(tensor: TensorProto) -> int:
    return math.prod(parse_shape(tensor.dims)) * parse_dtype(DTYPES.get(tensor.data_type, "u1")).itemsize


def _reject_external_file(name: str) -> ByteRange:
    raise FormatError(f"A model in memory cannot locate its external data file {name!r}. Pass the model's path.")


def _strip_tensor_data(message: ByteRange, message_type: str, depth: int) -> bytes:
    """Re-encode the message with each large tensor's data replaced by its offset and length in this file."""
    limits.check_limit(depth // 3, limits.MAX_DEPTH, "The depth of nesting")
    fields, encoded_reference = [], b""  # a reference goes last, to override any data_location
    for number, encoded_field, payload in protobuf.iterate_fields(message):
        if payload.size > _MAX_INLINE_BYTES and message_type == "tensor" and number in _DATA_FIELDS:
            reference = TensorProto(data_location=TensorProto.EXTERNAL)
            for key, value in {"location": "", "offset": payload.start, "length": payload.size}.items():
                reference.external_data.add(key=key, value=str(value))
            encoded_reference = reference.SerializeToString()
        elif payload.size > _MAX_INLINE_BYTES and number in _NESTED_MESSAGE_FIELDS.get(message_type, ()):
            fields.append(
                protobuf.encode_field(
                    number, _strip_tensor_data(payload, _NESTED_MESSAGE_FIELDS[message_type][number], depth + 1)
                )
            )
        else:
            fields.append(encoded_field.read_bytes())
    return b"".join([*fields, encoded_reference])
