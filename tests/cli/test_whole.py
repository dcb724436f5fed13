"""`--whole`, `--name`, and the reporting of layers outside an entry."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from pylstm.models import Model
from pylstm.models.keras import read_graph
from tests import models
from tests.whole.cases import assert_equal
from tests.whole.test_saved import SAVED

SOURCE, MASKED = SAVED / "normalised_gru/model.keras", SAVED / "masking_every_step/model.keras"


@pytest.mark.parametrize("arguments", [("convert", MASKED, "m.onnx"), ("run", MASKED, "x.npy", "y.npy")])
def test_keras_model_requires_whole_or_name(command, arguments):
    np.save("x.npy", models.random_normal(2, 6, 3))
    status, _, err = command(*arguments)
    assert status == 1 and "--whole" in err and "--name lstm_6" in err and "TimeDistributed" in err
    assert os.listdir() == ["x.npy"] and command(*arguments, "--name", "lstm_6").status == 0


@pytest.mark.parametrize("state", [(), ("--state",)])
def test_convert_whole_is_verified_in_onnx_runtime(command, state):
    onnxruntime = pytest.importorskip("onnxruntime")
    status, out, _ = command("convert", SOURCE, "m.onnx", "--whole", *state)
    assert status == 0 and "ONNX Runtime" in out and ("final state" in out) == bool(state)
    session, expected = onnxruntime.InferenceSession("m.onnx"), np.load(SOURCE.with_name("expected.npz"))
    zeros = {
        onnx_input.name: np.zeros((1, len(expected["x"]), onnx_input.shape[2]), "f")
        for onnx_input in session.get_inputs()[1:]
    }
    assert list(zeros) == ["h0_0", "h0_1", "c0_1"] * len(state)
    assert_equal(session.run(["y"], {"x": expected["x"], **zeros})[0], expected["y"])


def test_convert_whole_discards_mismatching_export(command, monkeypatch):
    chain, save = read_graph(SOURCE)[0], Model.save
    first_node = replace(chain.nodes[0], operation=replace(chain.nodes[0].operation, mean=None))
    without_normalization = Model(replace(chain, nodes=(first_node, *chain.nodes[1:])))
    monkeypatch.setattr(Model, "save", lambda self, *given, **options: save(without_normalization, *given, **options))
    status, _, err = command("convert", SOURCE, "m.onnx", "--whole")
    assert status == 1 and "differ" in err and not os.listdir()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MASKED, "m.onnx"), "no mask"),
        ((SOURCE, "m.pt"), "only as ONNX"),
        ((SOURCE, "m.onnx", "--name", "gru"), "--name cannot be combined"),
        ((SOURCE, "m.onnx", "--activation", "relu"), "--activation cannot be combined"),
        ((SOURCE, "m.onnx", "--lengths"), "--lengths cannot"),
    ],
)
def test_convert_whole_rejects_unsupported_arguments(command, arguments, message):
    status, _, err = command("convert", *arguments, "--whole")
    assert status == 1 and message in err and not os.listdir()


def test_inspect_lists_model_layers(command):
    out = " ".join(command("inspect", SOURCE).out.split())
    assert "kind GRU" in out and "kind LSTM" in out and out.endswith("Dense (batch, 1)")
    whole = json.loads(command("inspect", SOURCE, "--json").out)[0]["whole_model"]
    kinds = ["Normalization", "GRU", "LayerNormalization", "LSTM", "Dense"]
    assert [layer["kind"] for layer in whole["layers"]] == kinds and whole["input_shape"] == [6, 3]


def test_inspect_and_convert_list_excluded_layers(command):
    arrays = {f"rnn.{name}": array for name, array in models.make_model(3, 4, kind="gru").export("torch").items()}
    np.savez("m.npz", **arrays, **{"head.weight": np.ones((1, 4))})
    assert "outside it head" in " ".join(command("inspect", "m.npz").out.split())
    out = " ".join(command("convert", "m.npz", "m.onnx").out.split())
    assert out.startswith("GRU rnn") and "left out head" in out
