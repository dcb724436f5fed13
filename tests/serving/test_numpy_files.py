import os
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import pylstm
from pylstm import cli, datasets
from pylstm.lstm import Recurrent
from tests.compare import assert_close
from tests.serving.common import MODELS, make_bidirectional, make_cell, make_frames

pytestmark = pytest.mark.usefixtures("small_batches")

LAYOUTS = {
    "one sequence": {"x": make_frames(50, 3)},
    "one sequence, cut": {"x": make_frames(50, 3), "reset": np.arange(50) % 12 == 0, "mask": np.arange(50) % 7 > 0},
    "dense": {"x": make_frames(9, 4, 3)},
    "padded": {"x": make_frames(6, 4, 3), "lengths": [4, 0, 1, 3, 2, 4]},
    "masked": {"x": make_frames(6, 4, 3), "mask": make_frames(6, 4) > 0},
    "flat": {"x": make_frames(40, 3), "offsets": [0, 0, 3, 30, 31, 31, 40, 40]},
    "no steps": {"x": make_frames(0, 3)},
    "no sequences": {"x": make_frames(0, 4, 3)},
    "no offsets": {"x": make_frames(0, 3), "offsets": [0]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", [*MODELS.values(), make_bidirectional])
def test_npz_matches_direct_call(tmp_path, layout, model):
    lstm, arguments = Recurrent.from_weights(model()), LAYOUTS[layout]
    np.savez_compressed(tmp_path / "in.npz", **arguments, names=["a", "b"])
    y, state = lstm(**arguments)
    datasets.run(lstm, tmp_path / "in.npz", tmp_path / "y.npz")
    datasets.run(lstm, tmp_path / "in.npz", tmp_path / "state.npz", final=True)
    with np.load(tmp_path / "y.npz") as out:
        assert set(out) == {*arguments, "names", "y"} - {"x"}
        assert out["names"].tolist() == ["a", "b"]
        assert all(np.array_equal(out[name], arguments[name]) for name in arguments if name != "x")
        assert_close(out["y"], y)
    with np.load(tmp_path / "state.npz") as out:
        parts = [out[k] if k in out else (out[f"{k}_0"], out[f"{k}_1"]) for k in lstm.kind.state_names]
        assert_close(parts if len(parts) > 1 else parts[0], state)


@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, np.float64, np.int16, lambda x: x.astype(">f4")])
def test_npy_dtypes_and_memory_orders(tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = store(make_frames(9, 4, 3) * 3)
    np.save("in.npy", x)
    make_bidirectional().save("model.safetensors")
    assert cli.main(["run", "model.safetensors", "in.npy", "out.npy", "--quiet"]) == 0
    assert_close(np.load("out.npy"), pylstm.LSTM(make_bidirectional())(x)[0])


@pytest.mark.parametrize("model", ["plain", "stored state"])
def test_reset_on_masked_step_crosses_chunks(tmp_path, model):
    """Batches have 12 steps, so gaps cross one edge, several, or the end."""
    lstm, x, rng = pylstm.LSTM(MODELS[model]()), make_frames(70, 3), np.random.default_rng(0)
    for _ in range(12):
        flags = {"mask": np.repeat(rng.random(10) < 0.4, 7), "reset": (rng.random(70) < 0.05).astype(int)}
        np.savez(tmp_path / "in.npz", x=x, **flags)
        datasets.run(lstm, tmp_path / "in.npz", tmp_path / "y.npy", force=True)
        datasets.run(lstm, tmp_path / "in.npz", tmp_path / "state.npz", final=True, force=True)
        with np.load(tmp_path / "state.npz") as out:
            assert_close((np.load(tmp_path / "y.npy"), (out["h"], out["c"])), lstm(x, **flags))


@pytest.mark.parametrize("time_major", [False, True])
def test_ambiguous_axis_order_requires_time_major(tmp_path, time_major):
    weights, x, lengths = replace(make_cell(3, 5), time_major=None), make_frames(9, 9, 3), np.arange(9)
    np.savez(tmp_path / "in.npz", x=x, lengths=lengths)
    with pytest.raises(pylstm.InputError, match="time_major=False"):
        datasets.run(weights, tmp_path / "in.npz", tmp_path / "y.npy")
    datasets.run(weights, tmp_path / "in.npz", tmp_path / "y.npy", time_major=time_major)
    assert_close(np.load(tmp_path / "y.npy"), pylstm.LSTM(weights)(x, lengths=lengths, time_major=time_major)[0])


@pytest.mark.parametrize("time_major", [False, True])
def test_axis_order_follows_lengths_or_model(tmp_path, time_major):
    weights, x = replace(make_cell(3, 5), time_major=None), make_frames(4, 6, 3)
    lengths = np.full(x.shape[time_major], 2)
    np.savez(tmp_path / "in.npz", x=x, lengths=lengths)
    datasets.run(weights, tmp_path / "in.npz", tmp_path / "y.npy")
    assert_close(np.load(tmp_path / "y.npy"), pylstm.LSTM(weights)(x, lengths=lengths, time_major=time_major)[0])
    np.save(tmp_path / "in.npy", x)
    datasets.run(pylstm.load(weights, time_major=time_major), tmp_path / "in.npy", tmp_path / "dense.npy")
    assert_close(np.load(tmp_path / "dense.npy"), pylstm.LSTM(weights)(x, time_major=time_major)[0])


def test_flat_rows_with_lengths(tmp_path):
    lstm = pylstm.LSTM(make_cell(3, 5))
    np.savez(tmp_path / "in.npz", features=make_frames(7, 3), lengths=[2, 5])
    datasets.run(lstm, tmp_path / "in.npz", tmp_path / "out.npy")
    assert_close(np.load(tmp_path / "out.npy"), lstm(make_frames(7, 3), offsets=[0, 2, 7])[0])


@pytest.mark.parametrize(
    ("arrays", "target", "options", "message"),
    [
        ({"x": make_frames(2, 4)}, "out.npy", {}, r"\(T, 3\).*x \(2, 4\)"),
        ({"a": make_frames(2, 3), "b": make_frames(2, 3)}, "out.npy", {}, "--column"),
        ({"x": make_frames(2, 3)}, "out.npy", {"column": "a"}, "named 'a'"),
        ({"x": make_frames(20, 4, 3), "lengths": [1] * 19 + [5]}, "out.npy", {}, r"lengths\[19\] is 5"),
        ({"x": make_frames(2, 4, 3), "lengths": [1]}, "out.npy", {}, "each of the 2"),
        ({"x": make_frames(5, 3), "offsets": [0, 4]}, "out.npy", {}, "5 rows"),
        ({"x": make_frames(5, 3), "mask": [1]}, "out.npy", {}, "one flag per step"),
        ({"x": make_frames(2, 3).astype(object)}, "out.npy", {}, "real numbers"),
        ({"x": np.full((2, 2, 3), "a")}, "out.npy", {}, "exactly one array"),
        ({"x": make_frames(2, 3), "y": [1]}, "out.npz", {}, "--prefix"),
        ({"x": make_frames(2, 3)}, "out.npy", {"final": True}, "must be .npz"),
        ({"x": make_frames(2, 3)}, "out.parquet", {}, ".npy or .npz"),
        ({"x": make_frames(2, 3)}, "in.npz", {}, "overlap"),
    ],
)
def test_invalid_input_writes_nothing(tmp_path, arrays, target, options, message):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(pylstm.InputError, match=message):
        datasets.run(make_cell(3, 5), tmp_path / "in.npz", tmp_path / target, **options)
    assert os.listdir(tmp_path) == ["in.npz"]


@pytest.mark.parametrize(("name", "save"), [("in.npy", np.save), ("in.npz", np.savez)])
@pytest.mark.parametrize("size", [0, 40, -30])
def test_rejects_truncated_file(tmp_path, name, save, size):
    save(tmp_path / name, make_frames(9, 4, 3))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:size])
    with pytest.raises(pylstm.InputError, match=name):
        datasets.run(make_cell(3, 5), tmp_path / name, tmp_path / "out.npy")


@pytest.mark.parametrize("shape", [(1024, 32, 256), (32768, 256)])
def test_memory_is_independent_of_file_size(tmp_path, monkeypatch, shape):
    monkeypatch.setattr("pylstm.datasets.job.BATCH_VALUES", 1 << 18)
    np.savez(tmp_path / "in.npz", np.zeros(shape, np.float32))
    tracemalloc.start()
    try:
        datasets.run(make_cell(256, 4), tmp_path / "in.npz", tmp_path / "out.npz")
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "in.npz").stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("fortran_order", [False, True])
@pytest.mark.parametrize("shape", [(10**15, 10, 3), (1, 10**15, 3), (10**15, 3), (10**15, 0, 3), (-1, 2, 3)])
@pytest.mark.parametrize("name", ["in.npy", "in.npz"])
def test_rejects_header_that_exceeds_the_file(tmp_path, name, shape, fortran_order):
    with open(tmp_path / "in.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": fortran_order, "shape": shape})
        file.write(bytes(240))
    with zipfile.ZipFile(tmp_path / "in.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "in.npy", "x.npy")
        archive.getinfo("x.npy").file_size = 2**62  # the directory of the archive overstates the size too
    with pytest.raises(pylstm.InputError, match=r"truncated|corrupt"):
        datasets.run(make_cell(3, 5), tmp_path / name, tmp_path / "out.npz", final=True)
