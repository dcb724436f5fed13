import pytest

from pylstm.engines.gpu.persistent.selection import ENGINE_VARIABLE
from pylstm.support import cuda
from tests.gpu import harness


@pytest.fixture
def machine(monkeypatch):
    """The doubles, for tests that inspect their records or inject failures."""
    with harness.use_doubles() as current_machine:
        yield current_machine
        monkeypatch.undo()  # any later, and undoing a patch of a double would reinstall that double permanently


@pytest.fixture(params=["double", "gpu"])
def cupy(request, monkeypatch):
    """The array module, on the doubles and then on a real GPU."""
    with harness.use_doubles() if request.param == "double" else harness.use_real_gpu():
        yield cuda.get_cupy()
        monkeypatch.undo()


@pytest.fixture
def force_engine(monkeypatch):
    """`force_engine(name)` applies to the models that are created after it. "" selects by the default rule."""
    return lambda name: monkeypatch.setenv(ENGINE_VARIABLE, name)


@pytest.fixture(autouse=True)
def _force_cudnn(force_engine):
    force_engine("cudnn")


def pytest_configure(config):
    config.addinivalue_line("markers", "double: does not use a real GPU")


def pytest_itemcollected(item):
    if "machine" in item.fixturenames:
        item.add_marker("double")
