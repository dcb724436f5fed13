"""Fixtures that run a test on every engine that this machine has.

`engine` covers each CPU instruction set, the portable engine on the host, the cuDNN double and a real GPU.
`cpu` covers the instruction sets alone, for what only the CPU engine promises.
With either, `fixture.load(weights, precision=...)` gives an `LSTM` or a `GRU`.
`backend` is each engine in each precision that has a `TOLERANCE`, and loads in that precision.
`variant` covers the LSTM and both forms of the GRU.
"""

from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest

import pylstm
from pylstm.engines import PRECISIONS
from pylstm.engines.cpu import get_supported_isas
from pylstm.engines.portable import PortableEngine
from pylstm.lstm import Recurrent
from pylstm.support.arrays import HOST
from tests.models import VARIANTS

pytest.register_assert_rewrite("tests.compare")

ISAS = get_supported_isas()
GPUS = {"double": "use_doubles", "gpu": "use_real_gpu"}  # each with its context manager in tests/gpu/harness.py
ENGINES = [*ISAS, "portable", *GPUS]
BACKENDS = [(name, p) for name in ENGINES for p in (PRECISIONS["cpu"] if name in ISAS else ("float32", "float64"))]


class EngineFixture:
    def __init__(self, name, precision):
        self.name, self.precision, self.on_gpu = name, precision, name in GPUS
        self.device = "cuda" if self.on_gpu else "cpu"

    def load(self, weights, **settings):
        return Recurrent.from_weights(weights, device=self.device, **{"precision": self.precision} | settings)

    def to_device(self, array):
        """`array` in the engine's own memory."""
        return pylstm.support.cuda.get_cupy().asarray(array) if self.on_gpu else array


def _open_portable_engine(device, precision, threads):
    return PortableEngine(HOST, np.dtype(precision))


@contextmanager
def _use_engine(name, precision="float32"):
    with pytest.MonkeyPatch.context() as patch:
        if name in GPUS:
            with getattr(import_module("tests.gpu.harness"), GPUS[name])():
                yield EngineFixture(name, precision)
            return
        if name == "portable":
            patch.setattr("pylstm.lstm.create_engine", _open_portable_engine)
        else:
            patch.setenv("PYLSTM_ISA", name)
        yield EngineFixture(name, precision)


@pytest.fixture(params=ENGINES)
def engine(request):
    with _use_engine(request.param) as fixture:
        yield fixture


@pytest.fixture(params=ISAS)
def cpu(request):
    with _use_engine(request.param) as fixture:
        yield fixture


@pytest.fixture(params=BACKENDS, ids="-".join)
def backend(request):
    with _use_engine(*request.param) as fixture:
        yield fixture


@pytest.fixture(params=VARIANTS)
def variant(request):
    """The options that make `models.cell` and `models.model` build that kind of cell."""
    return VARIANTS[request.param]


@pytest.fixture(params=PRECISIONS["cpu"])
def precision(request):
    """Each precision of the CPU, unless a test gives its own list."""
    return request.param
