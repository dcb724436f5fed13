"""With nothing but an installed pylstm: predict from a Keras file, and read, convert and run an LSTM and a GRU.

scripts/package_check and cibuildwheel run it outside the checkout.
"""

import subprocess
import sys
from collections.abc import Callable
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import pylstm
from pylstm import _cudnn
from pylstm.engines.cpu import get_supported_isas

PACKAGE_DATA = ("py.typed", "_cpu.pyi", "_cudnn.pyi", "engines/gpu/**/*.cu", "engines/gpu/**/*.cuh")
HAS_H5PY = find_spec("h5py") is not None
KERAS_CASE = Path(__file__).parents[1] / "tests/whole/saved/normalised_gru"
TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "int16": 3e-3, "int8": 0.1}


def run_reference_lstm(W: np.ndarray, R: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
    h = c = np.zeros(R.shape[1])
    y = np.zeros((len(x), len(h)))
    for t, frame in enumerate(x):
        z = (W @ frame.astype(np.float64) + R @ h + b).reshape(4, -1)
        i, f, _, o = 1 / (1 + np.exp(-z))
        c = f * c + i * np.tanh(z[2])
        y[t] = h = o * np.tanh(c)
    return y


def run_reference_gru(W: np.ndarray, R: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
    h = np.zeros(R.shape[1])
    y = np.zeros((len(x), len(h)))
    for t, frame in enumerate(x):
        input_sums, recurrent_sums = (W @ frame.astype(np.float64) + b).reshape(3, -1), (R @ h).reshape(3, -1)
        r, z = 1 / (1 + np.exp(-input_sums[:2] - recurrent_sums[:2]))
        y[t] = h = (1 - z) * np.tanh(input_sums[2] + r * recurrent_sums[2]) + z * h
    return y


def run_command(*arguments: object) -> str:
    return subprocess.check_output([Path(sys.executable).with_name("pylstm"), *map(str, arguments)], text=True)


def check_cell(directory: Path, kind: str, gate_count: int, reference: Callable[..., np.ndarray]) -> None:
    rng, rows = np.random.default_rng(0), gate_count * 64
    W, R, b = (rng.uniform(-0.2, 0.2, shape).astype(np.float32) for shape in ((rows, 24), (rows, 64), rows))
    xs = [rng.standard_normal((T, 24), np.float32) for T in (9, 0, 30, 1)]
    expected = np.concatenate([reference(W, R, b, x) for x in xs])
    path = directory / f"{kind}.safetensors"
    pylstm.from_arrays(W, R, b, kind=kind).save(path)
    for suffix in (".onnx", *[".h5"] * HAS_H5PY, ".pdparams", ".pt"):  # each from the previous file
        run_command("convert", path, path := directory / f"{kind}{suffix}")
    assert "24 -> 64" in run_command("inspect", path)
    for precision, tolerance in TOLERANCES.items():
        ys, _ = pylstm.load(path, precision=precision)(xs)
        assert np.abs(np.concatenate(ys) - expected).max() < tolerance, (
            f"the {kind} exceeds the tolerance in {precision}"
        )

    # The gradient of sum(y) with respect to W, along a random direction, against a central difference.
    y, _, backward = pylstm.load(path, precision="float64").vjp(xs[0])
    change = 1e-6 * rng.standard_normal(W.shape)
    difference = (reference(W + change, R, b, xs[0]) - reference(W - change, R, b, xs[0])).sum() / 2
    gradients = backward(np.ones_like(y)).weights
    assert gradients and abs((gradients[0]["W"] * change).sum() / difference - 1) < 1e-6, (
        f"the {kind}'s gradient differs from the finite difference"
    )


def check_keras_model(directory: Path) -> None:
    path, arrays = KERAS_CASE / "model.keras", np.load(KERAS_CASE / "expected.npz")
    model = pylstm.load_model(path)
    np.testing.assert_allclose(model.predict(arrays["x"]), arrays["y"], rtol=0, atol=2e-5)
    model.save(directory / "model.onnx")
    if not HAS_H5PY:
        try:
            pylstm.read(directory / "lstm.safetensors").save(directory / "lstm.h5")
        except pylstm.Error as error:
            assert "h5py" in str(error), f"the error does not name h5py: {error}"
        else:
            raise AssertionError("a Keras file was written without h5py")


def main(directory: Path) -> None:
    assert "site-packages" in pylstm.__file__, f"{pylstm.__file__} is not an installed copy"
    assert Path(_cudnn.__file__).parent == Path(pylstm.__file__).parent
    for pattern in PACKAGE_DATA:
        assert any(Path(str(resources.files("pylstm"))).glob(pattern)), f"{pattern} is not in the package"
    assert get_supported_isas()[0] in run_command("info")
    check_cell(directory, "lstm", 4, run_reference_lstm)
    check_cell(directory, "gru", 3, run_reference_gru)
    check_keras_model(directory)
    print(f"pylstm {pylstm.__version__} works on Python {sys.version.split()[0]} with NumPy {np.__version__}")


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        main(Path(name))
