"""The commands, `datasets.run` and `verify` on Keras models with several inputs, several outputs or text input."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import pylstm
from pylstm import datasets
from tests.compare import assert_close

SAVED = Path(__file__).parents[1] / "whole" / "saved"
TOLERANCE = 2e-5


class SavedModel:
    """A stored model, with inputs and Keras's outputs for them."""

    def __init__(self, name):
        self.path = SAVED / name / "model.keras"
        self.model = pylstm.load_model(self.path)
        with np.load(SAVED / name / "expected.npz") as arrays:
            self.inputs, self.outputs = ([arrays[key] for key in sorted(arrays) if key[0] == side] for side in "xy")
        self.feed = dict(zip(self.model.input_names, self.inputs, strict=True))
        self.result_names = ["y"] if len(self.outputs) == 1 else [f"y_{k}" for k in range(len(self.outputs))]


@pytest.fixture(params=["several_inputs", "state_outputs", "encoder_decoder", "text_vectorization"])
def saved(request):
    return SavedModel(request.param)


@pytest.fixture
def two_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return SavedModel("several_inputs")


def write_table(**columns):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {name: array.tolist() if isinstance(array, np.ndarray) else array for name, array in columns.items()}
    pq.write_table(pa.table(columns), "in.parquet", 2)


def read_column(name):
    return pytest.importorskip("pyarrow.parquet").read_table("out.parquet")[name].to_pylist()


def test_run_npz_by_input_name(command, saved, monkeypatch):
    monkeypatch.setattr("pylstm.datasets.job.BATCH_VALUES", 32)
    np.savez("in.npz", **saved.feed, ids=np.arange(len(saved.inputs[0])))
    assert command("run", saved.path, "in.npz", "out.npz", "--whole").status == 0
    with np.load("out.npz") as arrays:
        assert list(arrays) == [*saved.result_names, "ids"]
        assert_close([arrays[name] for name in saved.result_names], saved.outputs, TOLERANCE)


def test_run_parquet_by_input_name(command, saved):
    write_table(**{name: x.ravel() if x.dtype.kind == "U" else x for name, x in saved.feed.items()})
    assert command("run", saved.path, "in.parquet", "out.parquet", "--whole").status == 0
    assert_close([np.float32(read_column(name)) for name in saved.result_names], saved.outputs, TOLERANCE)


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_missing_input_error_advice_works(command, two_inputs, suffix):
    arrays = dict(zip("ba", two_inputs.inputs, strict=True))
    np.savez("in.npz", **arrays) if suffix == "npz" else write_table(**arrays)
    arguments = ["run", two_inputs.path, f"in.{suffix}", f"out.{suffix}", "--whole"]
    assert command(*arguments, "--column", "b").status == command(*arguments, "--column", "other=b").status == 1
    flags = []
    for name in arrays:
        flags += re.search(r"--column \w+=NAME", command(*arguments, *flags).err)[0].replace("NAME", name).split()
    for columns in (flags, ["--column", "b", "--column", "a", "--force"]):
        assert command(*arguments, *columns).status == 0
        y = np.load("out.npz")["y"] if suffix == "npz" else np.float32(read_column("y"))
        assert_close(y, two_inputs.outputs[0], TOLERANCE)


@pytest.mark.parametrize("is_padded", [False, True])
def test_ragged_sequences_with_scalar_feature_columns(two_inputs, is_padded):
    (sequences, static), (sequence_name, static_name) = two_inputs.inputs, two_inputs.model.input_names
    lengths = sequences.shape[1] - 1 - np.arange(len(sequences)) % 3
    stored_lengths = lengths + is_padded * (np.arange(len(sequences)) % 2)
    rows = [None, *(x[:n].tolist() for x, n in zip(sequences[1:], stored_lengths[1:], strict=True))]
    features = {f"f{k}": column for k, column in enumerate(static.T)}
    write_table(events=rows, lengths=lengths, **features)
    columns = {sequence_name: "events", static_name: list(features)}
    datasets.run(two_inputs.model, "in.parquet", "out.parquet", column=columns)
    expected = two_inputs.model.predict([[x[:n] for x, n in zip(sequences, lengths, strict=True)], static])
    assert read_column("y")[0] is None
    assert_close(np.float32(read_column("y")[1:]), expected[1:])


def test_null_text_gives_null_prediction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = SavedModel("text_vectorization")
    write_table(review=[None, *saved.inputs[0].ravel().tolist()])
    datasets.run(saved.model, "in.parquet", "out.parquet")
    assert read_column("y")[0] is None
    assert_close(np.float32(read_column("y")[1:]), saved.outputs[0], TOLERANCE)


def test_rejects_invalid_inputs(two_inputs):
    (sequences, static), (sequence_name, static_name) = two_inputs.inputs, two_inputs.model.input_names
    np.save("in.npy", sequences)
    np.savez("in.npz", **{sequence_name: sequences, static_name: static[1:]})
    write_table(**{sequence_name: sequences, static_name: static[:, 1:]})
    for suffix, message in {"npy": "requires a .npz", "npz": "same number of samples", "parquet": "fixed size"}.items():
        with pytest.raises(pylstm.InputError, match=message):
            datasets.run(two_inputs.model, f"in.{suffix}", f"out.{suffix}")
    with pytest.raises(pylstm.InputError, match=r"must be \.npz"):
        datasets.run(SavedModel("state_outputs").model, "in.npy", "out.npy")


def test_dense_parquet_rows_require_the_window_length(two_inputs):
    (sequences, static), (sequence_name, static_name) = two_inputs.inputs, two_inputs.model.input_names
    longer = np.concatenate([sequences, sequences[:, :1]], axis=1)
    lengths = np.full(len(longer), longer.shape[1])
    write_table(**{sequence_name: longer, static_name: static})
    with pytest.raises(pylstm.InputError, match="add a column 'lengths'"):
        datasets.run(two_inputs.model, "in.parquet", "out.parquet")
    write_table(**{sequence_name: longer, static_name: static}, lengths=lengths)
    datasets.run(two_inputs.model, "in.parquet", "out.parquet")
    assert_close(np.float32(read_column("y")), two_inputs.model.predict([longer, static], lengths=lengths))


@pytest.mark.parametrize("name", ["several_inputs", "state_outputs", "encoder_decoder", "attention"])
def test_convert_whole_matches_keras(command, name):
    onnxruntime, saved = pytest.importorskip("onnxruntime"), SavedModel(name)
    status, out, err = command("convert", saved.path, "m.onnx", "--whole")
    assert (status, err) == (0, "")
    session = onnxruntime.InferenceSession("m.onnx")
    names = [value.name for value in session.get_inputs()]
    assert all(name in out for name in names)
    assert_close(session.run(None, dict(zip(names, saved.inputs, strict=True))), saved.outputs, TOLERANCE)
    assert pylstm.verify(saved.model, session)


def test_inspect_lists_inputs_outputs_and_connections(command, saved):
    whole_model = json.loads(command("inspect", saved.path, "--json").out)[0]["whole_model"]
    assert [spec["name"] for spec in whole_model["inputs"]] == saved.model.input_names
    assert [tuple(output["shape"])[-1] for output in whole_model["outputs"]] == [y.shape[-1] for y in saved.outputs]
    out = command("inspect", saved.path).out
    for layer in whole_model["layers"]:
        assert len(layer["inbound"]) == 1 or f"from {', '.join(layer['inbound'])}" in out


@pytest.mark.parametrize("name", ["state_outputs", "text_vectorization"])
def test_bench_whole_keras_model(command, name):
    saved = SavedModel(name)
    flags = ["--whole", "--precision=float32", "--rounds=1", "--threads=1"]
    np.savez("feed.npz", **saved.feed)
    result = json.loads(command("bench", saved.path, *flags, "--input=feed.npz", "--json").out)
    assert result["inputs"] == {name: list(x.shape) for name, x in saved.feed.items()}
    for timing in filter(None, [result["baseline"], result["timings"]["float32"]]):
        assert list(timing["changes"]) == saved.result_names and max(timing["changes"].values()) < TOLERANCE
    assert bool(result["baseline"]) != bool(result["skipped"])
    status, out, _ = command("bench", saved.path, *flags, "--batch=3")
    assert status == 0 and "pylstm float32" in out and "ONNX Runtime" in out and "(3," in out


def test_verify_locates_a_mismatch_in_any_output():
    saved = SavedModel("state_outputs")
    x, outputs = saved.inputs if len(saved.inputs) > 1 else saved.inputs[0], [y.copy() for y in saved.outputs]
    assert pylstm.verify(saved.model, lambda x: outputs, x)
    outputs[-1][1] += 0.01
    report = pylstm.verify(saved.model, lambda x: outputs, x)
    assert not report and report.sequence == 1 and f"output {len(outputs) - 1}" in report.message
    with pytest.raises(pylstm.InputError, match="structure"):
        pylstm.verify(saved.model, lambda x: outputs[0], x)


def test_convert_whole_finds_valid_inputs_for_an_embedded_slice(command):
    keras, _ = pytest.importorskip("keras"), pytest.importorskip("onnxruntime")
    x = keras.Input((5, 2))
    keras.Model(x, keras.layers.GRU(3)(keras.layers.Embedding(4, 2)(x[:, :, 0]))).save("m.keras")
    assert command("convert", "m.keras", "m.onnx", "--whole").status == 0


def test_keras_model_with_dict_outputs_and_only_simple_rnn(command):
    keras = pytest.importorskip("keras")
    sequence, static = keras.Input((5, 2), name="sequence"), keras.Input((3,), name="static")
    features = keras.layers.Concatenate()([keras.layers.SimpleRNN(4)(sequence), static])
    model = keras.Model([sequence, static], {"scale": keras.layers.Dense(1)(features), "mean": features})
    model.save("m.keras")
    assert pylstm.verify(pylstm.load_model("m.keras"), model)
    assert "SimpleRNN" in command("inspect", "m.keras").out
    x = {"sequence": np.ones((2, 5, 2), np.float32), "static": np.ones((2, 3), np.float32)}
    np.savez("in.npz", **x)
    assert "--whole" in command("run", "m.keras", "in.npz", "out.npz").err
    assert command("run", "m.keras", "in.npz", "out.npz", "--whole").status == 0
    expected = model.predict(list(x.values()), verbose=0)
    with np.load("out.npz") as arrays:
        assert_close([arrays["y_0"], arrays["y_1"]], [expected["mean"], expected["scale"]], TOLERANCE)
