"""What every command shares: exit statuses, messages in place of tracebacks, and plain text."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pylstm
from pylstm.cli import _options
from pylstm.formats.common import read_options
from tests import models

ROOT = Path(__file__).parents[2]
CONTROL_CHARACTER_NAME = "[bold red]x :smile: \x1b[2J\x1b]0;title\x07\u202e\x9b"


def test_module_and_script_entry_points(tmp_path):
    models.make_model(3, 4).save(tmp_path / "m.safetensors")
    environment = os.environ | {"PYTHONPATH": str(Path(pylstm.__file__).parents[1])}
    for arguments in (
        [ROOT / "scripts/convert_weights.py", "m.safetensors", "n.pylstm"],
        ["-m", "pylstm", "inspect", "n.pylstm"],
    ):
        assert b"3 -> 4" in subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment)


def test_help_imports_no_framework():
    code = "import sys, pylstm.cli; pylstm.cli._build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "keras", "onnx", "onnxruntime", "h5py", "pyarrow", "dask"} & set(loaded)


@pytest.mark.parametrize("name", ["bench", "convert", "info", "inspect", "run"])
def test_each_command_has_help(command, name):
    assert name in command("--help").out
    assert command(name, "--help").out.startswith(f"usage: pylstm {name}")


def test_usage_error_exits_with_2(command):
    assert command().status == command("frobnicate").status == command("bench", "m", "--batch", "0").status == 2


def test_every_keyword_of_read_has_a_flag():
    flags = {name for group in _options._READ_OPTIONS.values() for name in group}
    assert flags == {"format", "assume_defaults", *read_options.OPTIONS, *read_options.SIZES}


def write_invalid_files():
    models.make_model(3, 4).save("whole.safetensors")
    Path("cut.safetensors").write_bytes(Path("whole.safetensors").read_bytes()[:-9])
    Path("empty.pt").touch()
    Path("picture.onnx").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(200)))
    Path("pointer.pt").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    np.savez("rnn.npz", weight_ih_l0=np.ones((4, 3)), weight_hh_l0=np.ones((4, 4)))
    np.savez("partial.npz", weight_ih_l0=np.ones((16, 3)), weight_hh_l0=np.ones((16, 4)), bias_ih_l0=np.ones(16))
    return {
        "cut.safetensors": "truncated",
        "empty.pt": "empty",
        "picture.onnx": "picture.onnx",
        "pointer.pt": "LFS",
        "rnn.npz": "RNN",
        "partial.npz": "bias_hh_l0",
        "absent.pt": "absent.pt",
    }


@pytest.mark.parametrize("arguments", [("inspect",), ("convert", "out.onnx"), ("bench",)], ids=lambda a: a[0])
def test_invalid_file_reports_cause_and_writes_nothing(command, arguments):
    causes, before = write_invalid_files(), sorted(os.listdir())
    for name, cause in causes.items():
        status, out, err = command(arguments[0], name, *arguments[1:])
        assert (status, out) == (1, "") and cause in err and "Unexpected" not in err and "Traceback" not in err
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, ""),
        (MemoryError(), 1, "Out of memory"),
        (PermissionError(13, "Permission denied", "m.pt"), 1, "m.pt: Permission denied"),
        (ZeroDivisionError("oops"), 1, "PYLSTM_TRACEBACK"),
    ],
)
def test_errors_print_no_traceback(command, monkeypatch, error, status, message):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr("pylstm.formats.inspect", raise_error)
    result = command("inspect", "m.pt")
    assert result.status == status and message in result.err


def test_escapes_control_characters_in_names(command):
    arrays = models.make_model(3, 4).export("torch")
    np.savez(
        "m.npz",
        **{f"{prefix}.{name}": array for prefix in (CONTROL_CHARACTER_NAME, "b") for name, array in arrays.items()},
    )
    for arguments in [
        ("inspect", "m.npz"),
        ("convert", "m.npz", "o.pylstm"),
        ("convert", "m.npz", "o.pylstm", "--name", "red"),
    ]:
        text = "".join(command(*arguments)[1:])
        assert "[bold red]x :smile:" in text and text.replace("\n", "").isprintable()
    assert command("inspect", CONTROL_CHARACTER_NAME).err.strip().isprintable()
    out = command("inspect", "m.npz", "--json").out
    assert out.isascii() and "\x1b" not in out and len(json.loads(out)) == 2


def test_broken_pipe_prints_nothing(tmp_path):
    models.make_model(3, 4).save(tmp_path / "m.safetensors")
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "pylstm", "inspect", tmp_path / "m.safetensors"]
    result = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_each_command_works_or_names_the_missing_library(tmp_path):
    """Only the required dependencies are available, as on a Python version that is new."""
    keras_path = str(ROOT / "tests/whole/saved/normalised_gru/model.keras")
    models.make_model(3, 4).save(tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.ones((2, 6, 3)))
    (tmp_path / "x.parquet").touch()
    missing_by_command = [
        (["info"], None),
        (["inspect", keras_path], None),
        (["convert", "m.onnx", "m.pt"], None),
        (["convert", "m.onnx", "m.keras"], "h5py"),
        (["convert", keras_path, "whole.onnx", "--whole"], "onnxruntime"),
        (["run", keras_path, "x.npy", "y.npy", "--whole"], None),
        (["run", "m.onnx", "x.parquet", "y.parquet"], "pyarrow"),
        (["bench", keras_path, "--whole", "--precision=float32", "--rounds=1"], None),
        (["bench", "m.onnx", "--whole"], "onnxruntime"),
    ]
    script = """
import contextlib, io, json, sys
sys.modules.update(dict.fromkeys("onnxruntime h5py torch pyarrow keras openvino distributed".split()))
from pylstm.cli import main
for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(arguments)
    print(json.dumps([status, errors.getvalue()]))
"""
    commands = json.dumps([arguments for arguments, _ in missing_by_command])
    environment = os.environ | {"PYTHONPATH": str(Path(pylstm.__file__).parents[1])}
    lines = subprocess.check_output([sys.executable, "-c", script, commands], cwd=tmp_path, env=environment)
    for (arguments, missing), (status, err) in zip(
        missing_by_command, map(json.loads, lines.splitlines()), strict=True
    ):
        assert status == bool(missing) and (missing or "") in err and "Unexpected" not in err, (arguments, err)
