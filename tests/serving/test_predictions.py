"""Whole Keras models over data sets."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import pylstm
from pylstm import cli, datasets
from tests.compare import assert_close
from tests.serving.test_parquet import pa, pq

pytestmark = pytest.mark.usefixtures("small_batches")
SAVED = Path(__file__).parents[1] / "whole" / "saved"


@pytest.fixture(params=["embedding_masked", "masking_every_step", "normalised_gru"])
def case(request, tmp_path, monkeypatch):
    """A model's path, an input, and Keras's own predictions."""
    monkeypatch.chdir(tmp_path)
    with np.load(SAVED / request.param / "expected.npz") as expected:
        return str(SAVED / request.param / "model.keras"), expected["x"], expected["y"]


def test_run_whole_matches_keras(case, capsys):
    path, x, y = case
    np.save("in.npy", x)
    pq.write_table(pa.table({"id": range(len(x)), "x": x.tolist()}), "in.parquet")
    assert cli.main(["run", path, "in.npy", "out.npy"]) == 1
    assert "--whole" in (message := capsys.readouterr().err) and "--name" in message
    for suffix in ("npy", "parquet"):
        assert cli.main(["run", path, f"in.{suffix}", f"out.{suffix}", "--whole"]) == 0
    assert_close(np.load("out.npy"), y, 2e-5)
    assert_close(np.float32(pq.read_table("out.parquet")["y"].to_pylist()), y, 2e-5)
    assert cli.main(["run", path, "in.parquet", "out.parquet", "--whole"]) == 0
    assert "Skipped 1 of 1" in capsys.readouterr().out


def test_ragged_rows_match_single_sample_predictions(case, monkeypatch):
    monkeypatch.setattr("pylstm.datasets.job.BATCH_VALUES", 1000)
    model, x = pylstm.load_model(case[0]), case[1]
    lengths = x.shape[1] - np.arange(len(x)) % 3
    rows = [row[:n] for row, n in zip(x, lengths, strict=True)]
    pq.write_table(pa.table({"x": [None, *(row.tolist() for row in rows), None]}), "in.parquet")
    datasets.run(model, "in.parquet", "out.parquet")
    first, *ys, last = pq.read_table("out.parquet")["y"].to_pylist()
    assert first is None and last is None
    assert_close(list(map(np.float32, ys)), [model.predict(row[None])[0] for row in rows])
    np.savez("in.npz", windows=x, lengths=lengths)
    datasets.run(model, "in.npz", "out.npy")
    assert_close(np.load("out.npy"), model.predict(x, lengths=lengths))


def test_empty_input_and_invalid_options(case):
    model, x, y = pylstm.load_model(case[0]), *case[1:]
    np.save("none.npy", x[:0])
    datasets.run(model, "none.npy", "out.npy")
    assert np.load("out.npy").shape == y[:0].shape
    np.savez("in.npz", x=x, mask=np.ones(x.shape[:2]))
    for options, message in [({}, "take no mask"), ({"final": True}, "omit final")]:
        with pytest.raises(pylstm.InputError, match=message):
            datasets.run(model, "in.npz", "out.npz", **options)


def test_job_pickle_round_trip(case):
    job = datasets.create_job(pylstm.load_model(case[0]), {"threads": 1}, datasets.RunOptions((), {}))
    sent = pickle.loads(pickle.dumps(job))
    assert sent.compute_fingerprint() == job.compute_fingerprint()
    assert_close(sent.model.predict(case[1]), case[2], 2e-5)


def test_run_lists_excluded_layers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tensors = {"rnn.weight_ih_l0": (8, 3), "rnn.weight_hh_l0": (8, 2), "head.weight": (1, 2)}
    np.savez("model.npz", **{name: np.ones(shape, np.float32) for name, shape in tensors.items()})
    np.save("in.npy", np.ones((4, 3)))
    assert cli.main(["run", "model.npz", "in.npy", "out.npy"]) == 0
    assert "Left out: head" in capsys.readouterr().err


def test_padded_parquet_rows_equal_padded_arrays(case):
    model, x = pylstm.load_model(case[0]), case[1]
    lengths = x.shape[1] - np.arange(len(x)) % 3
    pq.write_table(pa.table({"x": x.tolist(), "seq_len": lengths}), "in.parquet")
    with pytest.raises(pylstm.InputError, match="lengths='seq_len'"):
        datasets.run(model, "in.parquet", "out.parquet")
    datasets.run(model, "in.parquet", "out.parquet", lengths="seq_len")
    assert_close(np.float32(pq.read_table("out.parquet")["y"].to_pylist()), model.predict(x, lengths=lengths))
