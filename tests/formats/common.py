"""Helpers for the format tests."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

import pylstm
from tests.compare import assert_identical

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = {path.parent.name: json.loads(path.read_text()) for path in sorted(GOLDEN.glob("*/case.json"))}


def get_source_path(case, root=GOLDEN):
    return root / case / CASES[case]["source"]


def copy_case(case, directory):
    """A writable copy of a golden case's directory."""
    return Path(shutil.copytree(GOLDEN / case, directory / case, ignore=shutil.ignore_patterns("*.npz", "case.json")))


def read_first_check(source, case):
    """The weights of a golden case's first check, from another copy of it."""
    return pylstm.read(source, **CASES[case]["checks"][0]["load"], assume_defaults=True)


def make_zip(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def get_entry_names(source, **options):
    return [entry.name for entry in pylstm.inspect(source, **options)]


def assert_rejected(source, pattern, **arguments):
    with pytest.raises(pylstm.FormatError, match=pattern) as caught:
        pylstm.read(source, **arguments)
    return str(caught.value)


def assert_same_weights(actual, expected):
    """Two `Weights` have the same layers, options, dtypes and bits."""
    assert [(layer.merge, layer.flip_output, len(layer.cells)) for layer in actual.layers] == [
        (layer.merge, layer.flip_output, len(layer.cells)) for layer in expected.layers
    ]
    for actual_cell, expected_cell in zip(actual.cells, expected.cells, strict=True):
        assert (actual_cell.options, list(actual_cell.tensors)) == (expected_cell.options, list(expected_cell.tensors))
        assert_identical(list(actual_cell.tensors.values()), list(expected_cell.tensors.values()))
