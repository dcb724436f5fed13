"""Flat vectors, and the corners of Paddle's, MXNet's, TensorFlow's and Flax's layouts."""

import json
import pickle

import numpy as np
import pytest

import pylstm
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.containers import mxnet
from tests import models, oracle
from tests.compare import assert_close, assert_identical
from tests.formats.common import assert_rejected, assert_same_weights, copy_case, get_entry_names, get_source_path

K_BLOB = np.float32([0.5, -0.4, 0.9, 0.3, 0.1, 0.2, -0.3, 0.4, 0.1, 1.0, 0.5, 0.1])
FUSED = {"input_size": 5, "hidden_size": 7, "num_layers": 2, "bidirectional": True}


def test_anakin_blob_of_cell_k(tmp_path):
    K_BLOB.tofile(tmp_path / "blob.bin")
    for source in (tmp_path / "blob.bin", K_BLOB, {"bias": K_BLOB[8:], "weight": K_BLOB[:8].reshape(2, 4)}):
        lstm = pylstm.load(source, format="anakin", input_size=1, hidden_size=1)
        assert_close(lstm(models.K_X)[0].ravel(), np.float32(models.K_Y))


def test_anakin_arrays_are_identified_by_shape():
    sizes = {"format": "anakin", "input_size": 3, "hidden_size": 2}
    blob, bias = (weights := models.make_cell(3, 2, biases=1)).export("anakin").values()
    assert_same_weights(pylstm.read({"lstm.b_0": bias, "lstm.w_0": blob}, **sizes), weights)
    assert_rejected({"R": blob[24:], "W": blob[:24]}, "the whole blob and its bias", **sizes)
    assert_rejected({"weight": blob.reshape(5, 8).T, "bias": bias}, r"must have shape \(5, 8\)", **sizes)


def test_anakin_layout_element_by_element():
    I, H, P = 3, 2, 1
    blob = np.arange((I + P) * 4 * H + H * P + 7 * H, dtype=np.float32)
    weights = pylstm.read(blob, format="anakin", input_size=I, hidden_size=H, proj_size=P)
    cell = weights.cells[0]
    assert (cell.W[5, 2], cell.R[5, 0], cell.projection[0, 1]) == (2 * 8 + 5, 24 + 5, 33)
    assert (cell.bias[0], cell.peepholes[2, 1], str(cell.proj_activation)) == (34, 47, "tanh")
    assert_identical(np.concatenate(list(weights.export("anakin").values())), blob)


@pytest.mark.parametrize("name", ["blob.bin", "blob.npy", "blob.npz"])
def test_flat_files_round_trip(tmp_path, name):
    (weights := models.make_cell(5, 4, biases=1, peepholes=True)).save(tmp_path / name, "anakin")
    assert_same_weights(pylstm.read(tmp_path / name, format="anakin", input_size=5, hidden_size=4), weights)
    (weights := models.make_model(5, 7, 2, "both", P=3, dtype=np.float16)).save(
        tmp_path / name, "cudnn", dtype="float16"
    )
    assert_same_weights(pylstm.read(tmp_path / name, format="cudnn", proj_size=3, dtype=np.float16, **FUSED), weights)


def test_cudnn_vector_matches_mxnet_vector(tmp_path):
    path, weights = (
        copy_case("mxnet_fused_flat", tmp_path) / "model-0000.params",
        pylstm.read(get_source_path("mxnet_fused_flat")),
    )
    with SourceFiles() as source_files:
        (stored,) = mxnet.read_tensors(source_files.open_file(path)).values()
        assert_identical(weights.export("cudnn"), stored.load())
    path.with_name("model-symbol.json").unlink()
    assert_rejected(path, "needs model-symbol.json")
    assert_same_weights(pylstm.read(path, format="mxnet", **FUSED), weights)


def test_mxnet_state_clip_requires_cell_clip(tmp_path):
    directory = copy_case("mxnet_fused_flat", tmp_path)
    symbol = json.loads((directory / "model-symbol.json").read_text())
    next(node for node in symbol["nodes"] if node["op"] == "RNN")["attrs"]["lstm_state_clip_max"] = "2"
    (directory / "model-symbol.json").write_text(json.dumps(symbol))
    assert_rejected(directory / "model", "Pass cell_clip=")
    assert pylstm.read(directory, cell_clip=2).cells[3].cell_clip == 2


@pytest.mark.parametrize("block", [1, 2])
def test_rejects_mxnet_custom_gate_order(tmp_path, block):
    (weights := models.make_cell(5, 4)).save(tmp_path / "net-0010.params")
    nodes = [
        {"op": "SliceChannel", "param": {"num_outputs": "4"}, "inputs": []},
        {"op": "Activation", "param": {"act_type": "tanh"}, "inputs": [[0, block]]},
    ]
    (tmp_path / "net-symbol.json").write_text(json.dumps({"nodes": nodes}))
    if block == 2:
        assert_same_weights(pylstm.read(tmp_path), weights)
    else:
        assert_rejected(tmp_path, "candidate in block 1")


def test_validates_flat_vector_sizes():
    assert_rejected(K_BLOB, "Pass input_size and hidden_size", format="anakin")
    assert_rejected(K_BLOB[:-1], "has 11 values", format="anakin", input_size=1, hidden_size=1)
    assert_rejected(K_BLOB, "require 16 values, but the vector has 12", format="cudnn", input_size=1, hidden_size=1)
    assert_rejected(K_BLOB, "with peepholes", format="anakin", input_size=1, hidden_size=1, peepholes=True)
    for invalid in ({"hidden_size": 0}, {"hidden_size": 1.5}, {"num_layers": 2}, {"dtype": "int8"}):
        with pytest.raises(pylstm.InputError, match=next(iter(invalid))):
            pylstm.read(K_BLOB, format="anakin", **{"input_size": 1, "hidden_size": 1, **invalid})
    with pytest.raises(pylstm.InputError, match="only with format="):
        pylstm.read(get_source_path("torch_basic"), hidden_size=7)


def test_mxnet_names_with_a_prefix():
    weights = models.make_model(5, 4, 2, "both")
    arrays = {f"arg:net0_lstm0_{name}": array for name, array in weights.export("mxnet").items()}
    assert_same_weights(pylstm.read(arrays, name="net0_lstm0"), weights)
    assert_rejected({"gru0_l0_i2h_weight": np.ones((12, 5)), "gru0_l0_h2h_weight": np.ones((12, 4))}, "'gru0' is a GRU")


def test_paddle_pairs_prefixes_and_copies(tmp_path):
    weights = models.make_model(5, 4, 2, "both", P=3)
    arrays = {f"encoder.lstm.{name}": array for name, array in weights.export("paddle").items()}
    (tmp_path / "m.pdparams").write_bytes(pickle.dumps({key: ("name", array) for key, array in arrays.items()}, 2))
    assert_same_weights(pylstm.read(tmp_path / "m", name="encoder.lstm"), weights)
    assert_rejected(arrays | {"encoder.lstm.bias_hh_l1": np.ones(16, "f")}, "stores each tensor twice")


def test_fluid_parameters_need_their_program(tmp_path):
    directory = copy_case("fluid_peephole", tmp_path)
    (directory / "fc_0.b_0").unlink()
    assert_rejected(directory, "'fc_0.b_0', which is missing")
    (directory / "__model__").unlink()
    assert_rejected(directory, "without their __model__")


def test_fluid_operator_without_dense_layer_takes_gate_inputs(tmp_path):
    program = copy_case("fluid_peephole", tmp_path) / "__model__"
    with_dense = pylstm.read(program)
    program.write_bytes(program.read_bytes().replace(b"elementwise_add", b"elementwise_sub"))
    without_dense, cell, x = pylstm.read(program), with_dense.cells[0], models.random_normal(3, 5)
    gates = np.split(x @ cell.W.T + cell.bias, 4, axis=1)
    assert "4H" in without_dense.assumptions["input"]
    assert_close(
        oracle.run_reference(without_dense, np.hstack([gates[k] for k in (2, 0, 1, 3)])),
        oracle.run_reference(with_dense, x),
        1e-6,
    )


def write_paddle_program(tmp_path, change):
    """Paddle 3's two layers, after `change` has had the operators by the number of their first output."""
    path = copy_case("paddle3_inference", tmp_path) / "model.json"
    document = json.loads(path.read_text())
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    change({op["O"][0]["%"]: op for op in ops if op["#"] != "p" and op["O"]})
    path.write_text(json.dumps(document))
    return path


def fill_with_ones(ops):
    next(item for item in ops[32]["A"] if item["N"] == "value")["AT"]["D"] = 1.0


def apply_tanh_to_parameter(ops):
    ops[33].update({"#": "1.tanh", "I": ops[42]["I"][:1]})


@pytest.mark.parametrize("change", [fill_with_ones, apply_tanh_to_parameter])
def test_rejects_stored_paddle_state(tmp_path, change):
    assert_rejected(write_paddle_program(tmp_path, change), "initial state.*is stored", name="lstm_cell_0")


def test_paddle_layer_with_computed_state_is_not_stacked(tmp_path):
    assert get_entry_names(get_source_path("paddle3_inference")) == ["lstm_cell_0+lstm_cell_4"]
    path = write_paddle_program(tmp_path, lambda ops: ops[57].update({"#": "1.slice", "I": [{"%": 45}]}))
    assert get_entry_names(path) == ["lstm_cell_0", "lstm_cell_4"]


def test_flax_trees():
    tree = {side + gate: {"kernel": models.random_normal(n, 4)} for side, n in (("i", 5), ("h", 4)) for gate in "ifgo"}
    assert_rejected({"params": tree}, "hi/bias' is missing")
    tree |= {f"h{gate}": tree[f"h{gate}"] | {"bias": models.random_normal(4)} for gate in "ifgo"}
    assert get_entry_names({"params": {"LSTMCell_0": tree}}) == ["params/LSTMCell_0"]
    assert get_entry_names({"cell": tree, "head": {"io": tree["io"]}}) == ["cell"]
    assert_rejected({"cell": tree | {"LayerNorm_0": {"scale": np.ones(4)}}}, "LayerNorm_0")
    assert_rejected({"cell": {dense: tree["ii"] for dense in ("ir", "iz", "in", "hr", "hz", "hn")}}, "a GRU")
