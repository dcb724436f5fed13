"""Paths, names and assumptions, and files that are not what they should be."""

import os
import shutil

import numpy as np
import pytest

import pylstm
from tests import models
from tests.compare import assert_close
from tests.formats.common import (
    CASES,
    GOLDEN,
    assert_rejected,
    assert_same_weights,
    copy_case,
    get_entry_names,
    get_source_path,
    make_zip,
    read_first_check,
)

SINGLE_FILE_CASES = [case for case in CASES if get_source_path(case).is_file() and len(os.listdir(GOLDEN / case)) == 3]


def make_state_dict(**parts):
    return {f"{key}.{name}": array for key, part in parts.items() for name, array in part.export("torch").items()}


@pytest.mark.parametrize("case", SINGLE_FILE_CASES)
def test_detects_format_by_content(tmp_path, case):
    for name in ("download", "mödel (1).ONNX", "model.h5", "model.safetensors"):
        assert_same_weights(
            read_first_check(shutil.copy(get_source_path(case), tmp_path / name), case),
            read_first_check(get_source_path(case), case),
        )


@pytest.mark.parametrize("case", CASES)
def test_reads_directory(tmp_path, case):
    assert_same_weights(
        read_first_check(copy_case(case, tmp_path), case), read_first_check(get_source_path(case), case)
    )


@pytest.mark.parametrize(
    "path",
    [
        "tf1_basic_stacked/model.ckpt.index",
        "tf1_basic_stacked/model.ckpt.data-00000-of-00001",
        "tf1_basic_stacked/checkpoint",
        "fluid_reverse_relu/__params__",
        "paddle2_inference/model",
        "paddle3_inference/model.pdiparams",
        "mxnet_fused_flat/model-symbol.json",
        "tfkeras_savedmodel/keras_metadata.pb",
    ],
)
def test_reads_any_file_of_multi_file_model(path):
    case = path.partition("/")[0]
    assert_same_weights(read_first_check(str(GOLDEN / path), case), read_first_check(get_source_path(case), case))


def test_rejects_paths_without_model(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt") as caught:
        pylstm.read(tmp_path / "absent.pt")
    assert isinstance(caught.value, pylstm.FormatError)
    assert_rejected(tmp_path, "no model file")
    for name in ("a.pt", "b.onnx"):
        models.make_cell_k().save(tmp_path / name)
    assert_rejected(tmp_path, "several models: 'a.pt', 'b.onnx'")
    os.mkfifo(tmp_path / "pipe")
    assert_rejected(tmp_path / "pipe", "not a regular file")
    for source in (None, 3, np.ones(3), [1]):
        with pytest.raises(pylstm.InputError, match="source must be"):
            pylstm.read(source)


def test_selects_entry_by_name():
    a, b = models.make_cell(5, 4), models.make_cell(4, 3)
    source = make_state_dict(enc=a, enc2=b, decoder=b)
    assert get_entry_names(source) == ["enc", "enc2", "decoder"]
    assert_same_weights(pylstm.read(source, name="enc"), a)
    assert pylstm.read(source, name="deco").name == "decoder"
    assert_same_weights(pylstm.read(source, name=["enc", "2"]), pylstm.stack(a, b))
    assert_rejected(source, "3 LSTMs: 'enc', 'enc2', 'decoder'. Pass name=")
    assert_rejected(source, "matches 2 LSTMs: 'enc', 'enc2'", name="en")
    assert_rejected(source, "has output_size 3, but layer 1 has input_size 5", name=["enc2", "enc"])
    assert_rejected(source, "matches none of 3 LSTMs: 'enc'", name="x")
    for name in ([], 3, [None]):
        with pytest.raises(pylstm.InputError, match="name must be"):
            pylstm.read(source, name=name)


def test_inspect_lists_readable_and_unreadable_entries():
    source = make_state_dict(good=models.make_model(5, 4, 2, "both", P=3), bad=models.make_cell(5, 4)) | {
        "bad.norm.weight": np.ones(4)
    }
    good, bad = pylstm.inspect(source)
    assert (good.format, good.input_size, good.hidden_size, good.output_size) == ("torch", 5, 4, 6)
    assert (good.num_layers, good.bidirectional, good.options, good.problem) == (2, True, {"projection": 3}, None)
    assert "bad.norm.weight" in bad.problem and not bad.layers
    assert pylstm.read(source, name="good").output_size == 6


def test_assumptions_are_reported_and_can_be_overridden():
    assumed = pylstm.read(get_source_path("tf1_basic_stacked"), assume_defaults=True).assumptions
    assert assumed.items() >= {"forget_bias": 1.0, "activation": "tanh", "cell_clip": None}.items()
    weights = pylstm.read(get_source_path("tf1_basic_stacked"), forget_bias=0, activation="relu", reverse=True)
    assert weights.cells[1].options == {"activation": "relu", "output_activation": "relu", "reverse": True}
    assert weights.assumptions == assumed | {"forget_bias": 0.0, "activation": "relu", "reverse": True}
    lowered = models.make_cell_k(b=(0.1, -0.4, -0.1, 0.2)).export("torch")
    assert_close(pylstm.load(lowered, forget_bias=1)(models.K_X)[0].ravel(), np.float32(models.K_Y))


def test_merge_override_preserves_lower_layer_widths():
    weights = pylstm.read(get_source_path("torch_stacked_bidir"), merge="sum")
    assert [layer.merge for layer in weights.layers] == ["concat", "sum"]
    assert_rejected(weights, "one direction", reverse=True)


@pytest.mark.parametrize(
    "invalid_option",
    [{"gate_activation": "hard_sigmoid"}, {"cell_clip": -1}, {"merge": "max"}, {"reverse": "no"}, {"hiden": 3}],
)
def test_error_names_invalid_option(invalid_option):
    with pytest.raises(pylstm.InputError, match=next(iter(invalid_option))):
        pylstm.read(get_source_path("torch_basic"), **invalid_option)


UNSUPPORTED_FILES = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n",
    "is empty": b"",
    "web page": b"\n<!DOCTYPE html><html>Not found</html>",
    "Unpack it": b"Rar!\x1a\x07",
    "no model file with a known name. Its members are 'notes.txt'": make_zip({"notes.txt": "hello", "more.txt": ""}),
    "Core ML model": b"\x08\x04\x12\x05\n\x03\n\x01x\xa2\x1f\x00",
    "OpenVINO IR": b'<?xml version="1.0"?>\n<net name="m" version="11">',
    "TensorFlow.js model.*tensorflowjs_converter": b'{"modelTopology": {}, "weightsManifest": []}',
    "configuration in JSON": b'{"class_name": "Sequential", "config": {}}',
    "LZ4.*joblib.load": b"\x04\x22\x4d\x18",
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(40),
    "JSON file has no arrays of unquoted numbers": b'{"error": "unauthorized"}',
    "unknown format": b"just some text",
}


@pytest.mark.parametrize("reason", UNSUPPORTED_FILES)
@pytest.mark.parametrize("name", ["model.onnx", "model.pt", "model.h5"])
def test_error_names_unsupported_format(tmp_path, name, reason):
    (tmp_path / name).write_bytes(UNSUPPORTED_FILES[reason])
    assert name in assert_rejected(tmp_path / name, reason)


@pytest.mark.parametrize(
    ("files", "source_names", "reason"),
    [
        ({"m.xml": b"<net >", "m.bin": bytes(40)}, ["m.bin", "."], "OpenVINO"),
        ({"model.json": b"{}", "group1-shard1of1.bin": bytes(40)}, ["group1-shard1of1.bin", "."], "TensorFlow.js"),
        ({"Manifest.json": b'{"itemInfoEntries": {}}'}, ["."], "Core ML"),
    ],
)
def test_error_names_unsupported_multi_file_format(tmp_path, files, source_names, reason):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for name in source_names:
        assert_rejected(tmp_path / name, reason)


def test_error_lists_tensors_of_unknown_layout():
    assert_rejected(
        {"Wx": np.ones((5, 16)), "Wh": np.ones((4, 16))}, r"No LSTM or GRU was recognised.*'Wx \(5, 16\)', 'Wh"
    )


@pytest.mark.parametrize(
    ("case", "file"),
    [("onnx_torch_dynamo", "model.onnx.data"), ("tf1_basic_stacked", "model.ckpt.data-00000-of-00001")],
)
def test_rejects_lfs_pointer_as_data_file(tmp_path, case, file):
    (copy_case(case, tmp_path) / file).write_bytes(UNSUPPORTED_FILES["Git LFS pointer"])
    assert_rejected(get_source_path(case, tmp_path), "Git LFS pointer")


@pytest.mark.parametrize("case", CASES)
def test_truncated_file_is_rejected_or_read_exactly(tmp_path, case):
    expected, error_count = read_first_check(get_source_path(case), case), 0
    for path in [path for path in copy_case(case, tmp_path).rglob("*") if path.is_file()]:
        content = path.read_bytes()
        for size in {0, 5, 20, *range(40, len(content), len(content) // 7 + 1), max(len(content) - 1, 0)}:
            path.write_bytes(content[:size])
            try:
                assert_same_weights(read_first_check(get_source_path(case, tmp_path), case), expected)
            except pylstm.FormatError:
                error_count += 1
        path.write_bytes(content)
    assert error_count >= 8


def test_escapes_control_characters_in_names():
    control_characters = "\x1b[2J\x9b\r\n\u202e[red]"
    source = make_state_dict(**{control_characters: models.make_cell(5, 4), "other": models.make_cell(5, 4)})
    assert get_entry_names(source)[0] == r"\x1b[2J\x9b\r\n\u202e[red]"
    assert pylstm.read(source, name=get_entry_names(source)[0]).name.isprintable()
    assert assert_rejected(source, "2 LSTMs").isprintable()
    assert assert_rejected(
        source | {f"other.{control_characters}": np.ones(1)}, "standard cell does not", name="other"
    ).isprintable()


def test_rejects_empty_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.make_cell(3, 4).save("model.npz")
    with pytest.raises(pylstm.InputError, match="empty"):
        pylstm.read("")
