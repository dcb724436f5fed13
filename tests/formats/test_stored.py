"""Files and pickles written by each released version still load, and give the same results."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import pylstm
from tests.compare import assert_close


class StoredFiles:
    def __init__(self, version):
        self.directory = Path(__file__).parents[1] / f"stored_{version}"
        self.arrays = dict(np.load(self.directory / "expected.npz"))
        self.x = self.arrays["x"]

    def load_pickle(self, name):
        return pickle.loads((self.directory / name).read_bytes())


V0_1, V0_2 = StoredFiles("0.1.0"), StoredFiles("0.2.0")
ACCELERATED = [(V0_1, "torch_y"), (V0_2, "gru_y")]


def copy_through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(("stored", "name", "output"), [(V0_1, "model", "y"), (V0_2, "gru", "gru_y")])
def test_native_file(stored, name, output):
    assert_close(pylstm.load(stored.directory / f"{name}.safetensors")(stored.x)[0], stored.arrays[output])


@pytest.mark.parametrize(("stored", "kind", "output"), [(V0_1, "lstm", "y"), (V0_2, "gru", "gru_y")])
def test_pickled_recurrent_model(stored, kind, output):
    model = stored.load_pickle(f"{kind}.pkl")
    assert (model.weights.kind, model.weights.time_major) == (kind, False)
    for loaded in (model, copy_through_pickle(model)):
        assert_close(loaded(stored.x)[0], stored.arrays[output])


@pytest.mark.parametrize(("stored", "output"), ACCELERATED)
def test_accelerated_module(stored, output):
    torch = pytest.importorskip("torch")
    path = stored.directory / "accelerated.pt"
    model = torch.load(path, weights_only=False)
    with torch.no_grad():
        assert_close(model.rnn(torch.from_numpy(stored.x))[0], stored.arrays[output])
    assert_close(pylstm.load(path, "rnn")(stored.x)[0], stored.arrays[output])


@pytest.mark.parametrize(("stored", "output"), ACCELERATED)
def test_stream_state(stored, output):
    pool = pylstm.load(stored.directory / "accelerated.pt", "rnn").streams()
    pool.restore("call", stored.load_pickle("stream.pkl"))
    assert_close(pool.feed({"call": stored.x[0, 4:]})["call"], stored.arrays[output][0, 4:])


def test_pickled_plan():
    plan, gru = V0_2.load_pickle("plan.pkl"), V0_2.load_pickle("gru.pkl")
    for loaded in (plan, copy_through_pickle(plan)):
        assert_close(gru(np.concatenate(V0_2.x), plan=loaded)[0], np.concatenate(V0_2.arrays["gru_y"]))


@pytest.mark.parametrize(
    ("name", "input_name"), [("convolutional", "x"), ("masked", "x"), ("text", "tokens"), ("time_distributed", "x")]
)
def test_pickled_keras_model(name, input_name):
    model = V0_2.load_pickle(f"model_{name}.pkl")
    expected = V0_2.arrays[name] if name in V0_2.arrays else np.load(V0_2.directory / f"{name}.npy")
    for loaded in (model, copy_through_pickle(model)):
        assert_close(loaded.predict(V0_2.arrays[input_name]), expected)
