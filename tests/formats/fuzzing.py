"""Fuzzes the parsers, starting from the golden files. Every outcome must be a model or a `FormatError`.

    pip install atheris
    python -m tests.formats.fuzzing -runs=100000 CORPUS_DIRECTORY

An input is a byte that selects a target, followed by that target's new content. A target is a file of a golden case,
or a member of one that is a zip archive: mutating the archive itself would only break a checksum.
"""

import io
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import h5py

import pylstm
from tests.formats.common import CASES, copy_case, get_source_path

_FUZZED_MEMBERS = ("data.pkl", "config.json")


class FuzzTarget(NamedTuple):
    source: Path
    file: Path
    content: bytes
    member: str = ""


def list_targets(directory):
    """An HDF5 file is a target, and so is the Keras configuration inside it."""
    targets = []
    for case in CASES:
        for file in sorted(path for path in copy_case(case, directory).rglob("*") if path.is_file()):
            source, content = get_source_path(case, directory), file.read_bytes()
            if zipfile.is_zipfile(file):
                with zipfile.ZipFile(file) as archive:
                    targets += [
                        FuzzTarget(source, file, archive.read(n), n)
                        for n in archive.namelist()
                        if n.endswith(_FUZZED_MEMBERS)
                    ]
            if h5py.is_hdf5(file):
                with h5py.File(file) as tree:
                    text = tree.attrs.get("model_config", "")
                    targets += [
                        FuzzTarget(source, file, text.encode() if isinstance(text, str) else text, "model_config")
                    ] * bool(text)
            if content and file.suffix != ".keras":
                targets.append(FuzzTarget(source, file, content))
    return targets


def try_read(target, content):
    """Read the case with the target's content replaced, and return whether that gave a model."""
    original = target.file.read_bytes()
    target.file.write_bytes(_replace_member(original, target.member, content) if target.member else content)
    try:
        entries = pylstm.inspect(target.source)
        assert all(item.name.isprintable() and bool(item.layers) != bool(item.problem) for item in entries)
        return True
    except pylstm.FormatError as error:
        assert str(error).isprintable()
        return False
    finally:
        target.file.write_bytes(original)


def _replace_member(original, member, content):
    if member == "model_config":
        with h5py.File(buffer := io.BytesIO(original), "a") as tree:
            tree.attrs[member] = content.replace(b"\0", b"").decode(errors="replace")
        return buffer.getvalue()
    with zipfile.ZipFile(io.BytesIO(original)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, content if name == member else old.read(name))
    return buffer.getvalue()


def main():
    import atheris

    with tempfile.TemporaryDirectory() as directory:
        with atheris.instrument_imports(include=["pylstm.formats"]):
            targets = list_targets(Path(directory))
            assert all(try_read(target, target.content) for target in targets)
        (corpus := Path(sys.argv[-1])).mkdir(exist_ok=True)
        for k, target in enumerate(targets):
            (corpus / f"seed-{k}").write_bytes(bytes([k]) + target.content)
        arguments = [sys.argv[0], "-timeout=10", "-rss_limit_mb=1500", "-max_len=50000", *sys.argv[1:]]
        atheris.Setup(arguments, lambda data: data and try_read(targets[data[0] % len(targets)], data[1:]))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
