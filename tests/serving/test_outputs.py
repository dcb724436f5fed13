"""A run never overwrites user files, never skips unfinished work, and leaves no temporary files."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import pylstm
from pylstm import cli, datasets
from pylstm.support.files import atomic_write
from tests.serving.common import make_cell, make_frames, make_ragged_batch
from tests.serving.test_parquet import assert_outputs, pa, pq, write_sequences


@pytest.fixture
def lstm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sequences(tmp_path / "in.parquet", make_ragged_batch([2, 3]))
    return pylstm.LSTM(make_cell(3, 5))


def test_fingerprint_distinguishes_files_with_equal_size_and_times(tmp_path, lstm, monkeypatch):
    """Even their footers are equal: the same numbers in another order."""
    x, real_stat = make_frames(4, 3), os.stat

    def stat(*arguments, **options):
        times = dict.fromkeys(("st_mtime_ns", "st_ctime_ns"), 0) | {"st_ctime": 0.0}
        return os.stat_result(real_stat(*arguments, **options), times)

    monkeypatch.setattr(os, "stat", stat)
    for k in range(4):
        source = write_sequences(tmp_path / str(k) / "a.parquet", [np.roll(x, k, 0)])
        if k:
            with pytest.raises(pylstm.InputError, match="different input"):
                datasets.run(lstm, source, "out.parquet")
        datasets.run(lstm, source, "out.parquet", force=True)
        assert_outputs("out.parquet", lstm, [np.roll(x, k, 0)])
    assert datasets.run(lstm, source, "out.parquet").skipped
    assert not datasets.run(lstm, source, "out.parquet", force=True).skipped


def rewrite_with_all_metadata(source, target):
    file = pq.ParquetFile(source)
    pq.write_table(
        file.read()[:1].replace_schema_metadata({"pylstm.run": file.metadata.metadata[b"pylstm.run"]}), target
    )


@pytest.mark.parametrize(
    ("derive", "name"),
    [
        (lambda source, target: pq.write_table(pq.read_table(source), target), "out.parquet"),
        (rewrite_with_all_metadata, "out.parquet"),
        (shutil.copy, "copy.parquet"),
    ],
)
def test_file_derived_from_output_requires_force(tmp_path, lstm, derive, name):
    datasets.run(lstm, "in.parquet", "out.parquet")
    derive("out.parquet", name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(pylstm.InputError, match="force=True"):
        datasets.run(lstm, "in.parquet", name)
    assert (tmp_path / name).read_bytes() == before
    assert not datasets.run(lstm, "in.parquet", name, force=True).skipped
    assert_outputs(name, lstm, make_ragged_batch([2, 3]))


def test_existing_numpy_output_requires_force(tmp_path, lstm):
    np.save("in.npy", make_frames(2, 3))
    (tmp_path / "model.npz").write_text("weights")
    with pytest.raises(pylstm.InputError, match="force=True"):
        datasets.run(lstm, "in.npy", "model.npz")
    assert (tmp_path / "model.npz").read_text() == "weights"


def test_force_rejects_symlink_to_input(tmp_path, lstm):
    source = write_sequences(tmp_path / "in" / "a.parquet", make_ragged_batch([2]))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "a.parquet").symlink_to(source)
    with pytest.raises(pylstm.InputError, match="same file"):
        datasets.run(lstm, "in", "out", force=True)


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.feather", "out.npy", "out.parquet.gz"])
def test_rejects_non_parquet_suffix(lstm, name):
    with pytest.raises(pylstm.InputError, match=r"must be \.parquet"):
        datasets.run(lstm, "in.parquet", name)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_removes_only_abandoned_temporary_files(tmp_path, lstm, signal_number):
    script = f"""
import os, signal, time
from pylstm.support.files import atomic_write
signal.signal(signal.SIGTERM, signal.SIG_DFL)
with atomic_write("out/dead") as temporary_path:
    temporary_path.write_text("half")
    os.kill(os.getpid(), {int(signal_number)})
    time.sleep(60)
"""
    write_sequences(tmp_path / "in" / "a.parquet", [[], None], pa.list_(pa.float32()))
    (out := tmp_path / "out").mkdir()
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal_number
    assert len(os.listdir(out)) == (signal_number == signal.SIGKILL)
    handler = signal.getsignal(signal.SIGTERM)
    with atomic_write(out / "live") as temporary_path:
        temporary_path.write_text("whole")
        datasets.run(lstm, "in", "out")
    assert sorted(os.listdir(out)) == ["_SUCCESS", "a.parquet", "live"]
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("is_directory", [False, True])
def test_another_input_or_model_requires_force(tmp_path, lstm, is_directory):
    january, february = (write_sequences(tmp_path / str(k) / "a.parquet", make_ragged_batch([k])) for k in (2, 3))
    january, february, target = (
        (january.parent, february.parent, "out") if is_directory else (january, february, "a.pq")
    )
    output_path = tmp_path / ("out/a.parquet" if is_directory else target)
    datasets.run(lstm, january, target)
    before = output_path.read_bytes()
    for model, source in ((lstm, february), (make_cell(3, 5, seed=1), january)):
        with pytest.raises(pylstm.InputError, match=r"different input, model or options.*force=True"):
            datasets.run(model, source, target)
    assert output_path.read_bytes() == before and datasets.run(lstm, january, target).skipped
    datasets.run(lstm, february, target, force=True)
    assert_outputs(output_path, lstm, make_ragged_batch([3]))


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_output_created_during_the_run_is_preserved(tmp_path, lstm, suffix):
    np.save("in.npy", make_frames(2, 3))
    target = tmp_path / f"out.{suffix}"
    with pytest.raises(pylstm.InputError, match="force=True"):
        datasets.run(lstm, f"in.{suffix}", target, progress=lambda done, total: done and target.write_text("other run"))
    assert target.read_text() == "other run"


def test_job_fingerprint_equals_that_of_version_0_2_0():
    """Otherwise an identical run could not resume the outputs of that version."""
    options = {"gate_activation": "hard_sigmoid_0.2", "cell_clip": 3}
    weights = pylstm.from_arrays(np.arange(24.0).reshape(8, 3), np.ones((8, 2)), **options)
    digest = "83c7f53cda472437181c45e189e3395cbaf4c55b09850ef3e997492ab3abd409"
    job = datasets.create_job(weights, {}, datasets.RunOptions((("x",),), {}))
    assert job.compute_fingerprint() == f"('{digest}', 'float32', (('x',), False, ''))"


def test_directory_reads_underscore_files_and_reports_ignored_ones(tmp_path, lstm, capsys):
    data_names = ["_a.parquet", "_day=1/b.parquet", "c.parquet"]
    for name in [*data_names, ".hidden.parquet", "_temporary/0/c.parquet", "_common_metadata"]:
        write_sequences(tmp_path / "in" / name, make_ragged_batch([2]))
    for name in ("_SUCCESS", ".c.parquet.crc", "_committed_7", "rows.json"):
        (tmp_path / "in" / name).write_text("{}")
    summary = datasets.run(lstm, "in", "out")
    ignored = [".hidden.parquet", "_committed_7", "_common_metadata", "_temporary", "rows.json"]
    assert (summary.parts, [path.name for path in summary.ignored]) == (3, ignored)
    for name in data_names:
        assert_outputs(tmp_path / "out" / name, lstm, make_ragged_batch([2]))
    lstm.weights.save("m.safetensors")
    assert cli.main(["run", "m.safetensors", "in", "out"]) == 0
    assert ", ".join(f"in/{name}" for name in ignored) in capsys.readouterr().err
