"""Following the advice in a reader's error gives the model.

An error that names one keyword to pass is tested beside its format, with that keyword.
"""

import io
import json

import numpy as np
import pytest

import pylstm
from tests import models
from tests.formats.common import assert_rejected, assert_same_weights, get_source_path, make_zip
from tests.formats.test_sources import make_state_dict

LSTM = models.make_cell(5, 4)
CUDNN = {"format": "cudnn", "input_size": 5, "hidden_size": 4}


def test_select_or_stack_by_name():
    upper = models.make_cell(4, 3)
    source = make_state_dict(rnn_a=LSTM, rnn_b=upper)
    assert_rejected(source, "Pass name= to select an entry, or a list of names to stack")
    assert_same_weights(pylstm.read(source, ["rnn_a", "rnn_b"]), pylstm.stack(LSTM, upper))
    assert_rejected(source, "Pass a longer part of the name", name="rnn")
    assert_same_weights(pylstm.read(source, "n_b"), upper)
    assert "stack" not in assert_rejected(make_state_dict(a=LSTM, b=models.make_cell(4, 3, kind="gru")), "Pass name=")


def test_omit_format():
    assert_rejected(source := LSTM.export("torch"), "Omit format", format="keras")
    assert_same_weights(pylstm.read(source), LSTM)


def test_read_source_of_unconfirmed_entry():
    (entry,) = pylstm.inspect(source := get_source_path("flax_bidir_train_state"))
    assert_rejected(entry, f"Read its source, with name='{entry.name}'")
    assert_rejected(source, "assume_defaults=True", name=entry.name)
    assert_same_weights(pylstm.read(source, entry.name, assume_defaults=True), entry)


def test_unpack_archive_of_several_models(tmp_path):
    LSTM.save(tmp_path / "a.pt")
    assert_rejected(make_zip(dict.fromkeys(("a.pt", "b.pt"), b"")), "Pass the path of one, after unpacking")
    assert_same_weights(pylstm.read(tmp_path / "a.pt"), LSTM)


def test_seek_to_start():
    np.savez(file := io.BytesIO(), **LSTM.export("torch"))
    assert_rejected(file, r"seek\(0\)")
    file.seek(0)
    assert_same_weights(pylstm.read(file), LSTM)


def test_pass_format_for_raw_vector():
    vector = LSTM.export("cudnn")
    assert_rejected(vector.tobytes(), "pass format='anakin' or 'cudnn', and its sizes")
    assert_same_weights(pylstm.read(vector.tobytes(), **CUDNN), LSTM)


def test_pass_format_for_vector_in_tensorflow_checkpoint():
    tensors = {"cudnn_lstm/opaque_kernel": LSTM.export("cudnn"), "dense/bias": np.ones(3, "f")}
    assert_rejected(tensors, "needs format='cudnn', its name and its sizes")
    assert_same_weights(pylstm.read(tensors, "opaque_kernel", **CUDNN), LSTM)
    # No golden checkpoint has such a vector, but a bias of 28 values has the size of one.
    name, source = "rnn/multi_rnn_cell/cell_0/basic_lstm_cell/bias", get_source_path("tf1_basic_stacked")
    weights = pylstm.read(source, name, format="cudnn", input_size=4, hidden_size=1)
    assert np.array_equal(weights.export("cudnn"), pylstm.read_tensors(source)[name])


def test_pass_result_of_joblib_load():
    joblib = pytest.importorskip("joblib")
    assert_rejected(b"\x04\x22\x4d\x18", "joblib.load and pass the result")
    joblib.dump({"net": LSTM.export("torch")}, file := io.BytesIO())
    assert_same_weights(pylstm.read(joblib.load(io.BytesIO(file.getvalue()))), LSTM)


def test_pass_weights_file_instead_of_configuration(tmp_path):
    pytest.importorskip("h5py")
    (weights := models.make_cell(5, 4, biases=1)).save(tmp_path / "m.weights.h5")
    assert_rejected(json.dumps({"class_name": "Sequential", "config": {}}).encode(), "path of the weights file")
    assert_same_weights(pylstm.read(tmp_path / "m.weights.h5", assume_defaults=True), weights)


def test_save_in_format_that_supports_model(tmp_path):
    pytest.importorskip("h5py")
    weights = models.make_cell(5, 4, biases=1, activation="relu")
    with pytest.raises(pylstm.FormatError, match=r"native \.safetensors file holds any.*A \.keras file supports it"):
        weights.save(tmp_path / "m.weights.h5")
    for name in ("m.safetensors", "m.keras"):
        weights.save(tmp_path / name)
        assert_same_weights(pylstm.read(tmp_path / name), weights)


@pytest.mark.filterwarnings("ignore")
def test_remove_parametrization_or_pass_state_dict(tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.utils.parametrizations.spectral_norm(torch.nn.LSTM(5, 4, 2), "weight_hh_l0").eval()
    assert_rejected(module.state_dict(), "Pass the live module, or remove the parametrization")
    expected = pylstm.read(module)
    torch.nn.utils.parametrize.remove_parametrizations(module, "weight_hh_l0")
    assert_same_weights(pylstm.read(module.state_dict()), expected)
    module.num_layers = 1
    torch.save(module, tmp_path / "m.pt")
    assert_rejected(tmp_path / "m.pt", r"state_dict\(\), or read_tensors\(file\)")
    assert_same_weights(pylstm.read(pylstm.read_tensors(tmp_path / "m.pt")), expected)
