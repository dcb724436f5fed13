"""Detects a file's format from its content. The file name is used only for error messages."""

from __future__ import annotations

import re
from pathlib import Path

from pylstm.formats import unsupported_formats
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.containers import compression, mxnet, tensorflow

_SIGNATURES = {
    "zip": rb"PK\x03\x04",
    "hdf5": rb"\x89HDF\r\n",
    "npy": rb"\x93NUMPY",
    "mxnet": re.escape(mxnet.MAGIC),
    "safetensors": rb'....\0\0\0\0\{["}\s]',
    "tar": rb".{257}ustar[\0 ]",
    "pickle": rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\0\1]|c[\w.]+\n\w+\n[pq]",
    "msgpack": rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]",
    "saved_model": rb"\x08\x01\x12[\x80-\xff]*[^\x80-\xff]\n",
    "onnx": rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
    "paddle": rb'\n[\x80-\xff]*[^\x80-\xff]\x08\0\x10|\{"base_code":',
    "json": rb"(\xef\xbb\xbf)?\s*\{",
    "compressed": compression.COMPRESSED_SIGNATURE,
}
_LEGACY_TORCH = rb"\x80\x02\x8a\nl\xfc"
_CHECKPOINT_FOOTER_BYTES = 48


def detect_container(file: ByteRange, path: Path, source_files: SourceFiles) -> str:
    """A key of `_SIGNATURES`, or "checkpoint"."""
    header = file.read_prefix(512)
    if _is_checkpoint_index(file):
        return "checkpoint"
    if path.name == "saved_model.pb" and source_files.has_file(path.parent / "variables" / "variables.index"):
        return "saved_model"
    for container, signature in _SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            if container in ("saved_model", "onnx"):
                unsupported_formats.check_protobuf(file)
            return container
    raise unsupported_formats.make_unknown_file_error(file, path, source_files)


def is_array_file(file: ByteRange) -> bool:
    """Whether `file` has a signature that is too long to occur by chance in raw values."""
    signatures = [*(_SIGNATURES[name] for name in ("zip", "hdf5", "npy", "mxnet", "safetensors")), _LEGACY_TORCH]
    return _is_checkpoint_index(file) or any(
        re.match(signature, file.read_prefix(64), re.DOTALL) for signature in signatures
    )


def _is_checkpoint_index(file: ByteRange) -> bool:
    return file.size > _CHECKPOINT_FOOTER_BYTES and file.get_subrange(file.size - 8, 8).read_bytes() == tensorflow.MAGIC
