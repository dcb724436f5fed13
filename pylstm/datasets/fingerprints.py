"""The fingerprint in a Parquet output, which identifies the job and the input that produced it.

It is stored in the footer, outside the Arrow schema, so that pyarrow does not copy it into derived files. Other
programs may, so a checksum also binds it to the file's name and data size.
"""

from __future__ import annotations

import hashlib
import os
import time
from pathlib import Path

import pyarrow.parquet as pq

from pylstm.datasets.parquet_input import open_parquet
from pylstm.errors import InputError

METADATA_KEY = b"pylstm.run"
_TRAILER_BYTES = 8  # bytes after the footer: its length, and "PAR1"
_FINE_TICK, _COARSE_TICK = 0.02, 2  # timestamp resolution of file systems, in seconds


def compute_part_fingerprint(job_fingerprint: str, source: Path, metadata: pq.FileMetaData) -> str:
    """Identify a job and this version of its source, without reading the whole source.

    Any write changes a file's ctime, even one that restores mtime, unless the clock has not advanced since the
    previous write. So this waits until it has. Files created in one tick differ in path and inode.
    """
    status = source.stat()
    tick = _FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK
    if 0 < (remaining := status.st_ctime + tick - time.time()) <= tick:
        time.sleep(remaining)
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    digest = hashlib.sha256(ascii((job_fingerprint, os.path.realpath(source), version)).encode())
    with open(source, "rb") as file:  # the footer, for file systems that keep no real inodes or times
        file.seek(_get_data_size(source, metadata))
        digest.update(file.read())
    return digest.hexdigest()


def encode_fingerprint(fingerprint: str, target: Path, data_size: int) -> bytes:
    """The value to store in `target`, whose footer starts `data_size` bytes in."""
    checksum = hashlib.sha256(ascii((fingerprint, target.resolve().name, data_size)).encode())
    return f"{fingerprint} {checksum.hexdigest()}".encode()


def read_fingerprint(path: Path) -> str | None:
    """None unless `path` is the unmodified output of a run, under its original name."""
    if not path.is_file():
        return None
    try:
        with open_parquet(path) as file:
            metadata = file.metadata
    except InputError:
        return None
    value = (metadata.metadata or {}).get(METADATA_KEY, b"")
    fingerprint = value.partition(b" ")[0].decode("latin-1")
    return fingerprint if value == encode_fingerprint(fingerprint, path, _get_data_size(path, metadata)) else None


def _get_data_size(path: Path, metadata: pq.FileMetaData) -> int:
    return path.stat().st_size - metadata.serialized_size - _TRAILER_BYTES
