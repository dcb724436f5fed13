"""What pylstm writes is run by the target's own runtime, and read back bit for bit."""

import os
import sys
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.formats.common import CASES, assert_same_weights, get_entry_names, get_source_path, read_first_check

pytestmark = pytest.mark.filterwarnings("ignore")
X = models.random_normal(3, 4, 5)
SUFFIXES = ["safetensors", "pt", "onnx", "keras", "h5", "weights.h5", "pdparams", "params", "npz"]
MIXED = pylstm.stack(
    models.make_model(5, 4, 1, "both", merge="ave", gate_activation="hard_sigmoid_1/6", biases=1),
    models.make_cell(4, 3, reverse=True, flip_output=True, activation="relu", biases=0),
    models.make_model(3, 2, 1, "both", merge="sum", forget_bias=1),
)
ONNX_ONLY = pylstm.stack(
    models.make_model(5, 4, 1, "both", peepholes=True, gate_clip=0.8, coupled=True, merge="mul"),
    models.make_cell(
        4, 4, reverse=True, activation="leaky_relu:0.1", output_activation="identity", initial_c=np.ones(4, "f")
    ),
)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip_is_bit_exact(tmp_path, suffix, dtype):
    is_keras = suffix.endswith(("keras", "h5"))
    weights = models.make_model(5, 4, 2, "both", dtype=dtype, biases=1 if is_keras else 2)
    weights.save(path := tmp_path / f"model.{suffix}")
    restored = pylstm.read(path, get_entry_names(path), assume_defaults=True)
    if dtype is ml_dtypes.bfloat16 and (is_keras or suffix in ("params", "npz")):  # these hold it as float32
        assert_identical([cell.R for cell in restored.cells], [cell.R.astype(np.float32) for cell in weights.cells])
    else:
        assert_same_weights(restored, weights)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_golden_models_convert_exactly_or_are_rejected(tmp_path, suffix):
    for case in CASES:
        weights, path = read_first_check(get_source_path(case), case), tmp_path / f"{case}.{suffix}"
        try:
            weights.save(path)
        except pylstm.FormatError as error:
            assert "cannot hold" in str(error) and suffix != "safetensors" and not path.exists()
            continue
        restored, x = (
            pylstm.read(path, get_entry_names(path), assume_defaults=True),
            models.random_normal(3, weights.input_size),
        )
        assert_close(oracle.run_reference(restored, x), oracle.run_reference(weights, x), 1e-6)


def test_native_file_stores_all_options_and_version(tmp_path):
    for weights in (MIXED, ONNX_ONLY, pylstm.read(get_source_path("native_version_1"))):
        weights.save(path := tmp_path / "m.safetensors")
        assert_same_weights(pylstm.read(path), weights)
    path.write_bytes(path.read_bytes().replace(b'version":"1"', b'version":"9"'))
    with pytest.raises(pylstm.FormatError, match=r"version is 9.*Upgrade"):
        pylstm.read(path)


@pytest.mark.parametrize("options", [{"P": 3}, {"biases": 0}, {"biases": 1, "forget_bias": 1}])
def test_torch_runs_saved_file(tmp_path, options):
    torch = pytest.importorskip("torch")
    (weights := models.make_model(5, 4, 2, "both", **options)).save(tmp_path / "m.pt")
    module = torch.nn.LSTM(5, 4, 2, options.get("biases") != 0, True, bidirectional=True, proj_size=options.get("P", 0))
    module.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True))
    assert_close(module(torch.from_numpy(X)), oracle.run_reference(weights, X))
    weights.save(tmp_path / "m.pt", prefix="rnn.")
    torch.nn.ModuleDict({"rnn": module}).load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True, mmap=True))


@pytest.mark.parametrize("weights", [models.make_model(5, 4, 3, "both", dtype=np.float64), MIXED, ONNX_ONLY])
@pytest.mark.parametrize("lengths", [None, [2, 0, 4]])
@pytest.mark.parametrize("stateful", [False, True])
def test_onnx_runtime_runs_saved_file(tmp_path, weights, lengths, stateful):
    ort, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    weights.save(path := str(tmp_path / "m.onnx"), lengths=bool(lengths), state=stateful)
    onnx.checker.check_model(path, full_check=True)
    session, state = ort.InferenceSession(path), models.random_state(weights, 3) if stateful else None

    def split_by_layer(pair):
        if len(session.get_outputs()) == 3:
            return list(pair)
        edges = np.cumsum([0, *(len(layer.cells) for layer in weights.layers)])
        return [np.stack(part[a:b]) for a, b in pairwise(edges) for part in pair]

    inputs = [X.swapaxes(0, 1), *([np.int32(lengths)] if lengths else []), *(split_by_layer(state) if stateful else [])]
    y, *final_state = session.run(
        None, {spec.name: array for spec, array in zip(session.get_inputs(), inputs, strict=True)}
    )
    expected, expected_state = oracle.run_reference(weights, X, state, lengths=lengths)
    assert_close([y.swapaxes(0, 1), *final_state], [expected, *split_by_layer(expected_state)])
    assert len(pylstm.read(path).layers) == len(weights.layers)


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_keras_runs_a_whole_model(tmp_path, keras, suffix):
    MIXED.save(tmp_path / f"m.{suffix}")
    assert_close(keras.saving.load_model(tmp_path / f"m.{suffix}")(X), oracle.run_reference(MIXED, X)[0])


@pytest.mark.parametrize("transfer", ["m.weights.h5", "m.h5", "m.keras", "export"])
def test_keras_loads_saved_weights(tmp_path, keras, transfer):
    weights = models.make_model(5, [4, 3, 2], direction=["forward", "both", "forward"])
    a, b, c = (keras.layers.LSTM(units, return_sequences=True) for units in (4, 3, 2))
    model = keras.Sequential([keras.Input((None, 5)), a, keras.layers.Bidirectional(b), c])
    if transfer == "export":
        model.set_weights(list(weights.export("keras").values()))
    else:
        weights.save(tmp_path / transfer)
        model.load_weights(tmp_path / transfer)
    assert_close(model(X), oracle.run_reference(weights, X)[0])


@pytest.mark.parametrize(
    ("options", "suffixes", "named"),
    [
        ({"peepholes": True}, "pt keras pdparams params npz", "peepholes"),
        ({"cell_clip": 1.0}, "pt onnx keras pdparams params", "cell_clip=1.0"),
        ({"P": 2}, "onnx keras", "projection"),
        ({"reverse": True}, "pt keras weights.h5 pdparams", "reverse"),
        ({"gate_activation": "hard_sigmoid_0.2"}, "pt keras", "hard_sigmoid_0.2"),
        ({"activation": "relu"}, "weights.h5", "relu.*A .keras file"),
        ({"activation": "selu"}, "onnx", "selu"),
        ({"output_activation": "relu"}, "keras", "relu"),
        ({"initial_h": np.ones(4)}, "pt keras", "initial_h"),
    ],
)
def test_rejects_unsupported_features(tmp_path, options, suffixes, named):
    for suffix in suffixes.split():
        with pytest.raises(pylstm.FormatError, match=f"cannot hold.*{named}"):
            models.make_cell(5, 4, **options).save(tmp_path / f"m.{suffix}")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["torch", "cudnn", "paddle", "mxnet", "anakin"])
def test_layers_that_differ_do_not_fit_one_module(format):
    with pytest.raises(pylstm.FormatError, match="cannot hold"):
        models.make_model(5, [4, 3]).export(format)


@pytest.mark.parametrize("format", ["torch", "paddle", "mxnet", "keras"])
def test_exported_arrays_round_trip_and_are_writable(format):
    weights = models.make_model(5, 4, 1, "both", **({"biases": 1} if format == "keras" else {"P": 3}))
    assert_same_weights(pylstm.read(arrays := weights.export(format), assume_defaults=True), weights)
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays.values())


def test_validates_format_and_options(tmp_path):
    weights = models.make_cell_k()
    with pytest.raises(pylstm.FormatError, match=r"suffix of 'm.xyz' names no format"):
        weights.save(tmp_path / "m.xyz")
    with pytest.raises(pylstm.FormatError, match="format is 'caffe'"):
        weights.export("caffe")
    with pytest.raises(pylstm.InputError, match=r"no option 'opset'.*lengths, state"):
        weights.save(tmp_path / "m.onnx", opset=3)
    weights.save(tmp_path / "m.xyz", format="torch")
    assert_same_weights(pylstm.read(tmp_path / "m.xyz"), weights)


def test_only_writing_keras_files_requires_h5py(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    weights = pylstm.read(get_source_path("keras2_h5_hard_sigmoid"), gate_activation="sigmoid")
    assert weights.export("keras")
    for suffix in ("keras", "h5", "weights.h5"):
        with pytest.raises(pylstm.FormatError, match="requires h5py"):
            weights.save(tmp_path / f"m.{suffix}")
    assert not os.listdir(tmp_path)
