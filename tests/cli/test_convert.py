"""`pylstm convert` verifies the target in the real frameworks before it commits the file."""

import json
import os
import pickle
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import pylstm
from pylstm.cli._formatting import format_flags
from pylstm.lstm import Recurrent
from tests import models

GOLDEN = Path(__file__).parents[1] / "golden"
RUNTIMES = {"torch": "PyTorch", "onnx": "ONNX Runtime", "keras": "Keras", "paddle": "Paddle"}
PACKAGES = {"torch": "torch", "onnx": "onnxruntime", "keras": "keras", "paddle": "paddle"}
# The golden files that their own framework cannot safely or faithfully run.
FALLBACK_CASES = {
    "torch_legacy_nobias",  # torch.load(weights_only=True) reads only the ZIP format
    "torch_whole_module",
    "keras224_cudnnlstm",
    "keras3_gru",
    "paddle2_inference",
    "paddle2onnx_stacked",
    "paddle3_inference",
}


def get_runtime_name(out, side):
    return next(line.removeprefix(f"{side} ran in").strip() for line in out.splitlines() if line.startswith(side))


def assert_same_results(a, b):
    x = models.random_normal(2, 9, a.input_size)
    np.testing.assert_allclose(Recurrent.from_weights(a)(list(x))[0], Recurrent.from_weights(b)(list(x))[0], atol=1e-6)


@pytest.mark.parametrize("case", sorted(path.parent for path in GOLDEN.glob("*/case.json")), ids=lambda path: path.name)
def test_golden_source_runs_in_its_framework(command, case):
    description = json.loads((case / "case.json").read_text())
    source, options = case / description["source"], description["checks"][0]["load"] | {"assume_defaults": True}
    names = np.atleast_1d(options.pop("name", [])).tolist()
    names = names or [pylstm.read(source, **options).name]
    status, out, err = command(
        "convert", source, "m.safetensors", *format_flags(options).split(), *(f"--name={n}" for n in names)
    )
    assert (status, err) == (0, "")
    assert_same_results(pylstm.read("m.safetensors"), pylstm.read(source, name=names, **options))
    for format, runtime in RUNTIMES.items():
        if case.name.startswith(format) and case.name not in FALLBACK_CASES and find_spec(PACKAGES[format]):
            assert get_runtime_name(out, "source").startswith((runtime, "pylstm (the layer is decomposed"))


@pytest.mark.parametrize(
    ("target", "format", "weights", "options"),
    [
        ("m.pt", "torch", models.make_model(3, 5, 2, "both", P=2), ()),
        ("m.onnx", "onnx", models.make_model(3, 5, 2, "both", peepholes=True), ()),
        ("m.onnx", "onnx", models.make_model(3, [5, 4], direction=["both", "reverse"]), ("--lengths", "--state")),
        ("m.onnx", "onnx", models.make_cell(3, 5, reverse=True, flip_output=True), ("--lengths",)),
        ("m.onnx", "onnx", models.make_model(3, 5, 2, "both", merge="mul", forget_bias=1), ("--state",)),
        ("m.keras", "keras", models.make_model(3, [5, 4], direction="both", gate_activation="hard_sigmoid_1/6"), ()),
        ("m.weights.h5", "keras", models.make_model(3, 5, 2, biases=0), ()),
        ("m.h5", "keras", models.make_cell(3, 5, reverse=True, flip_output=True), ()),
        ("m.pdparams", "paddle", models.make_model(3, 5, 2, "both"), ()),
        ("m.pdparams", "paddle", models.make_model(3, 5, P=2), ()),
        ("m.pt", "torch", models.make_model(3, 5, 2, "both", kind="gru"), ()),
        ("m.onnx", "onnx", models.make_model(3, 5, 2, kind="gru", reset_after=False), ("--lengths", "--state")),
        ("m.keras", "keras", models.make_model(3, 5, direction="both", kind="gru"), ()),
    ],
)
def test_target_runs_in_its_framework(command, target, format, weights, options):
    pytest.importorskip(PACKAGES[format])
    weights.save("source.safetensors")
    status, out, _ = command("convert", "source.safetensors", target, *options)
    assert status == 0 and get_runtime_name(out, "target").startswith(RUNTIMES[format])
    assert "in the final state" in out and sorted(os.listdir()) == sorted([target, "source.safetensors"])
    names = [entry.name for entry in pylstm.inspect(target)]
    assert_same_results(pylstm.read(target, names, assume_defaults=True), weights)


@pytest.mark.parametrize(
    ("format", "weights"),
    [
        ("cudnn", models.make_model(3, 5, 2, "both", P=2)),
        ("cudnn", models.make_model(3, 5, 2, kind="gru")),
        ("anakin", models.make_model(3, 5, peepholes=True)),
    ],
)
def test_prints_read_flags_for_headerless_format(command, format, weights):
    weights.save("source.safetensors")
    status, out, _ = command("convert", "source.safetensors", "m.bin", "--to", format)
    assert status == 0 and "Both ran in pylstm" in out
    assert command("convert", "m.bin", "back.safetensors", *out.partition("Read it with:")[2].split()).status == 0
    assert_same_results(pylstm.read("back.safetensors"), weights)


def test_detects_bug_shared_by_reader_and_writer(command, monkeypatch):
    pytest.importorskip("onnxruntime")
    weights = models.make_model(3, 5)
    weights.save("source.safetensors")
    weights.save("right.onnx")
    monkeypatch.setitem(pytest.importorskip("pylstm.formats.onnx.operator").GATE_ORDERS, "lstm", "ifog")
    weights.save("wrong.onnx")
    assert_same_results(pylstm.read("wrong.onnx"), weights)  # the round trip sees nothing
    for source, target in (("source.safetensors", "out.onnx"), ("right.onnx", "out.safetensors")):
        status, _, err = command("convert", source, target)
        assert status == 1 and "differ" in err and "step" in err and not os.path.exists(target)


def test_reports_missing_framework(command, monkeypatch):
    monkeypatch.setattr("pylstm.verification.conversion.find_spec", lambda package: None)
    models.make_model(3, 5).save("m.pt")
    status, out, _ = command("convert", "m.pt", "m.onnx")
    assert status == 0 and get_runtime_name(out, "source") == "pylstm (torch is not installed)"
    assert get_runtime_name(out, "target") == "pylstm (onnxruntime is not installed)" and "Both ran in pylstm" in out


@pytest.mark.parametrize("target", ["m.pt", "m.keras", "m.weights.h5", "m.h5", "m.pdparams", "m.params", "m.npz"])
def test_reads_target_back_without_framework(command, monkeypatch, target):
    monkeypatch.setattr("pylstm.verification.conversion.find_spec", lambda package: None)
    models.make_model(3, 5, 3, "both").save("m.safetensors")
    status, out, _ = command("convert", "m.safetensors", target)
    assert status == 0 and get_runtime_name(out, "target").startswith("pylstm (")


def test_symlinked_directory_runs_in_its_framework(command):
    pytest.importorskip("onnxruntime")
    os.mkdir("snapshot")
    for name in ("model.onnx", "model.onnx.data"):
        os.symlink(GOLDEN / "onnx_reverse_external_nobias" / name, f"snapshot/{name}")
    status, out, _ = command("convert", "snapshot", "m.safetensors")
    assert status == 0 and get_runtime_name(out, "source").startswith("ONNX Runtime")


def test_flags_override_source_options(command):
    weights = models.make_model(3, 5)
    weights.save("m.pt")
    status, out, _ = command("convert", "m.pt", "m.onnx", "--gate-activation", "hard_sigmoid_0.2", "--reverse")
    assert status == 0 and "override" in get_runtime_name(out, "source")
    assert_same_results(pylstm.read("m.onnx"), pylstm.read(weights, gate_activation="hard_sigmoid_0.2", reverse=True))


def test_name_flags_select_and_stack_entries(command):
    torch = pytest.importorskip("torch")
    torch.save(
        {"model": torch.nn.ModuleDict({"low": torch.nn.LSTM(3, 5), "top": torch.nn.LSTMCell(5, 2)}).state_dict()},
        "m.pt",
    )
    assert all(name in command("convert", "m.pt", "o.onnx").err for name in ("low", "top"))
    status, out, _ = command("convert", "m.pt", "o.onnx", "--name", "low", "--name", "top")
    assert status == 0 and get_runtime_name(out, "source").startswith("PyTorch")
    assert_same_results(pylstm.read("o.onnx"), pylstm.read("m.pt", name=["low", "top"]))


def test_verification_executes_no_source_code(command):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch = pytest.importorskip("torch")
    torch.save({"lstm": torch.nn.LSTM(3, 5).state_dict(), "extra": Trap()}, "m.pt")
    Path("m.pdparams").write_bytes(pickle.dumps({**models.make_model(3, 5).export("paddle"), "extra": Trap()}))
    for source in ("m.pt", "m.pdparams"):
        assert command("convert", source, "o.safetensors", "--force").status == 0 and not os.path.exists("sprung")


def test_overwrite_requires_force(command):
    models.make_model(3, 5).save("m.safetensors")
    Path("old.pylstm").write_text("precious")
    Path("link.pylstm").symlink_to("nowhere.pylstm")
    for target in ("old.pylstm", "link.pylstm", "m.safetensors"):
        status, _, err = command("convert", "m.safetensors", target)
        assert status == 1 and "--force" in err
    assert Path("old.pylstm").read_text() == "precious" and not os.path.exists("nowhere.pylstm")
    assert command("convert", "m.safetensors", "old.pylstm", "--force").status == 0
    assert pylstm.read("old.pylstm").input_size == 3


def test_failure_preserves_existing_target(command):
    (layer,) = models.make_model(3, 5).layers
    poisoned = replace(layer.cells[0], bias=np.full(20, np.nan, np.float32))
    pylstm.Weights((replace(layer, cells=(poisoned,)),)).save("nan.safetensors")
    models.make_model(3, 5, peepholes=True).save("peepholes.safetensors")
    Path("old.pt").write_text("precious")
    for arguments, message in [
        (["nan.safetensors"], "NaN"),
        (["peepholes.safetensors"], "cannot hold"),
        (["nan.safetensors", "--lengths"], "no option 'lengths'"),
    ]:
        status, _, err = command("convert", arguments[0], "old.pt", "--force", *arguments[1:])
        assert status == 1 and message in err
    assert Path("old.pt").read_text() == "precious" and len(os.listdir()) == 3


def test_error_names_invalid_target(command):
    models.make_model(3, 5).save("m.safetensors")
    assert "suffix" in command("convert", "m.safetensors", "m.xyz").err
    assert "no/m.onnx" in command("convert", "m.safetensors", "no/m.onnx").err


def test_never_overwrites_source(command):
    shutil.copytree(GOLDEN / "onnx_reverse_external_nobias", "source")
    os.symlink("source/model.onnx", "soft.onnx")
    os.link("source/model.onnx", "hard.onnx")
    before = {path: path.read_bytes() for path in Path("source").iterdir()}
    for source in ("source/model.onnx", "source"):
        for target in ("source/model.onnx", "source/model.onnx.data", "soft.onnx", "hard.onnx"):
            status, _, err = command("convert", source, target, "--to", "onnx", "--force")
            assert status == 1 and "never overwritten" in err
    assert {path: path.read_bytes() for path in Path("source").iterdir()} == before


def test_required_options_error_names_flags(command):
    models.make_model(3, 5, biases=1).save("m.weights.h5")
    status, _, err = command("convert", "m.weights.h5", "m.pylstm")
    assert status == 1 and "pass --assume-defaults" in err and "=" not in err and not os.path.exists("m.pylstm")
    assert "--assume-defaults" in command("inspect", "m.weights.h5").out
    for extra_arguments, activation in ((["--assume-defaults"], "tanh"), (["--activation", "relu"], "relu")):
        assert command("convert", "m.weights.h5", "m.pylstm", "--force", *extra_arguments).status == 0
        assert pylstm.read("m.pylstm").cells[0].activation.name == activation
