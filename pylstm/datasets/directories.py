"""The data files of a Parquet directory."""

from __future__ import annotations

from pathlib import Path

SUCCESS_MARKER = "_SUCCESS"  # the file with which Spark and Hadoop mark a complete directory

_DOCUMENT_SUFFIXES = (".md", ".txt", ".json", ".yaml", ".yml")
# Metadata of Spark, Hive, Impala and Delta Lake. Some of these are or contain Parquet files, but not the table's rows.
_METADATA_NAMES = {
    "_metadata",
    "_common_metadata",
    "_temporary",
    "_spark_metadata",
    "_impala_insert_staging",
    "_delta_log",
    "_change_data",
}


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """The data files under `directory`, and the ignored entries other than success markers and checksums.

    Arrow and Spark skip every name that starts with "_". Here such a file is data if it is a Parquet file.
    """
    data_files, ignored = [], []
    for path in sorted(directory.iterdir()):
        if path.name == SUCCESS_MARKER or path.match(".*.crc"):
            continue
        if path.name.startswith(".") or path.name in _METADATA_NAMES:
            ignored.append(path)
        elif path.is_dir():
            nested_files, nested_ignored = list_directory(path)
            data_files += nested_files
            ignored += nested_ignored
        elif (path.name.startswith("_") or path.suffix in _DOCUMENT_SUFFIXES) and not _is_parquet(path):
            ignored.append(path)
        else:
            data_files.append(path)
    return data_files, ignored


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"
