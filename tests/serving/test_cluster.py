import os
import pickle
import signal
import time

import numpy as np
import pytest

import pylstm
from pylstm import cli, datasets
from tests.compare import assert_close, assert_identical
from tests.serving.common import make_bidirectional, make_cell, make_frames, make_ragged_batch
from tests.serving.test_parquet import assert_outputs, pq, write_sequences

distributed = pytest.importorskip("distributed")

PARTS = {f"part-{k}.parquet": make_ragged_batch([k, 3, 7]) for k in range(8)}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            n_workers=2,
            threads_per_worker=2,
            processes=True,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def source(tmp_path):
    for name, rows in PARTS.items():
        write_sequences(tmp_path / "in" / name, rows)
    return tmp_path / "in"


def instrument_worker(log, fatal_part=""):
    """On a worker: log each packing, and die once, just before committing the part `fatal_part`."""
    from pylstm.datasets import recurrent_job

    def create_model(self):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        return pylstm.LSTM(self.description, **self.settings)

    def replace_file(temporary_path, target):
        if os.path.basename(target) == fatal_part and not os.path.exists(f"{log}.died"):
            open(f"{log}.died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        os.rename(temporary_path, target)

    recurrent_job.RecurrentJob._create_model, os.replace = create_model, replace_file


def assert_all_outputs(directory):
    assert sorted(os.listdir(directory)) == ["_SUCCESS", *PARTS]
    for name, rows in PARTS.items():
        assert_outputs(directory / name, pylstm.LSTM(make_bidirectional()), rows)


def test_model_pickles_without_engine_state():
    lstm = pylstm.LSTM(make_bidirectional())
    assert b"engines" not in pickle.dumps(lstm)
    assert_identical(pickle.loads(pickle.dumps(lstm))(make_frames(4, 3)), lstm(make_frames(4, 3)))


def test_worker_packs_once_and_rerun_skips(client, source, tmp_path, monkeypatch, capsys):
    client.run(instrument_worker, tmp_path / "log")
    monkeypatch.chdir(tmp_path)
    make_bidirectional().save("model.safetensors")
    command = ["run", "model.safetensors", "in", "out", "--scheduler", client.scheduler.address]
    assert cli.main(command) == 0
    assert_all_outputs(tmp_path / "out")
    packers = (tmp_path / "log").read_text().split()
    assert len(packers) == len(set(packers)) > 0 and str(os.getpid()) not in packers

    (tmp_path / "out" / "part-3.parquet").unlink()
    assert cli.main(command) == 0
    assert "Skipped 7 of 8" in capsys.readouterr().out
    assert_all_outputs(tmp_path / "out")


def test_workers_use_lengths_and_another_model_requires_force(client, tmp_path):
    rows, scheduler = make_ragged_batch([4, 4]), client.scheduler.address
    write_sequences(tmp_path / "in" / "_a.parquet", rows, lengths=[4, 1])
    datasets.run(make_bidirectional(), tmp_path / "in", tmp_path / "out", scheduler=scheduler)
    with pytest.raises(pylstm.InputError, match="force=True"):
        datasets.run(make_cell(3, 5), tmp_path / "in", tmp_path / "out", scheduler=scheduler)
    y = np.float32(pq.read_table(tmp_path / "out" / "_a.parquet")["y"].to_pylist())
    assert_close(y, pylstm.LSTM(make_bidirectional())(np.stack(rows), lengths=[4, 1])[0])


def test_worker_error_names_part_and_row(client, source, tmp_path):
    write_sequences(source / "part-5.parquet", [[], [[1, 2]]])
    with pytest.raises(pylstm.InputError, match=r"part-5\.parquet, column 'x', row 1"):
        datasets.run(make_bidirectional(), source, tmp_path / "out", scheduler=client.scheduler.address)
    assert not (tmp_path / "out" / "_SUCCESS").exists()


def test_recovers_from_killed_worker(client, source, tmp_path):
    client.run(instrument_worker, tmp_path / "log", "part-4.parquet")
    summary = datasets.run(make_bidirectional(), source, tmp_path / "out", scheduler=client.scheduler.address)
    assert (tmp_path / "log.died").exists()
    assert summary == datasets.Summary(24, 8)
    deadline = time.monotonic() + 30  # Dask may still be repeating a task that finished just before the kill
    while len(os.listdir(tmp_path / "out")) > len(PARTS) + 1 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert_all_outputs(tmp_path / "out")
