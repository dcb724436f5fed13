"""safetensors: the size of a JSON header, the header, then raw tensors."""

from __future__ import annotations

import json

from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.tensors import Tensors

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16", "BOOL": "bool"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}


def read_tensors(file: ByteRange) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the metadata."""
    header = json.loads(file.take_range(*file.read_struct("Q")).read_metadata())
    data = file.take_range(file.size - file.position)
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, record in header.items():
        start, end = record["data_offsets"]
        dtype = _DTYPES.get(record["dtype"], f"safetensors {record['dtype']}")
        tensors[name] = data.get_subrange(start, end - start).as_tensor(dtype, record["shape"])
    return tensors, metadata
