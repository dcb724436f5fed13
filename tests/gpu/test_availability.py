"""A GPU that is not usable is an error that says what is missing and how to get it."""

import os
import sys
from types import SimpleNamespace

import pytest

import pylstm
from pylstm.engines.gpu import availability, cudnn_obstacle, get_status, installation, library
from pylstm.support import cuda
from tests import models
from tests.gpu import harness
from tests.gpu.checks import check_call, find_real_cupy, load_on_gpu
from tests.process import run_isolated


@pytest.fixture
def set_driver_version(monkeypatch):
    return lambda version: monkeypatch.setattr(installation, "get_driver_version", lambda: version)


@pytest.fixture(autouse=True)
def wheels(monkeypatch):
    """The versions of the wheels that pylstm finds installed, by name: none, until a test adds some."""
    versions = {}
    listing = SimpleNamespace(distributions=lambda name: [name] * (name in versions), version=versions.get)
    monkeypatch.setattr(installation, "metadata", listing)
    return versions


def assert_load_fails(message, precision="float32", device="cuda"):
    with pytest.raises(pylstm.DeviceError, match=message):
        pylstm.LSTM(models.make_cell_k(), device=device, precision=precision)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (0, r"^No NVIDIA driver.*nvidia.com.*CuPy is not installed.*cupy-cuda13x"),
        (12080, r"^CuPy is not installed.*pip install 'cupy-cuda12x.* nvidia-cudnn-cu12"),
        (13000, r"^CuPy is not installed.*pip install 'cupy-cuda13x.* nvidia-cudnn-cu13"),
    ],
)
def test_no_cupy(monkeypatch, set_driver_version, version, message):
    monkeypatch.setattr(cuda, "MODULE", "no_such_module")
    set_driver_version(version)
    assert_load_fails(message)
    assert get_status()["CuPy"].startswith("missing: CuPy is not installed")


@pytest.mark.parametrize(
    ("installed", "cupy", "cudnn"),
    [
        ("nvidia-cudnn-cu12", "'cupy-cuda12x[ctk]>=14'", "nvidia-cudnn-cu12 8.9 is installed"),
        ("nvidia-cudnn-cu13", "'cupy-cuda13x[ctk]>=14'", "nvidia-cudnn-cu13 8.9 is installed"),
        ("cupy-cuda12x", "'cupy-cuda12x[ctk]>=14' nvidia-cudnn-cu12", "pip install nvidia-cudnn-cu12"),
    ],
)
def test_advice_preserves_installed_cudnn(set_driver_version, wheels, installed, cupy, cudnn):
    set_driver_version(13000)
    wheels[installed] = "8.9"
    assert installation.get_cupy_advice().endswith(f"pip install {cupy}") and cudnn in installation.get_cudnn_advice()


def test_pre_turing_gpu_needs_older_libraries(machine):
    machine.capability = "70"
    assert_load_fails(r"CUDA 13 needs compute capability 7.5 or later, but cuda:0 has 7.0.*'nvidia-cudnn-cu12<9.11'")
    machine.cuda_version = 12090
    assert_load_fails(r"cuDNN 9.19.0 needs compute capability 7.5 or later, but cuda:0 has 7.0")
    machine.cudnn_version = 91002
    check_call(load_on_gpu(models.make_cell_k()), models.K_X)


def test_rejects_old_or_broken_cupy(machine, monkeypatch, set_driver_version, tmp_path):
    set_driver_version(13000)
    monkeypatch.setattr(cuda.get_cupy(), "__version__", "13.6.0")
    assert_load_fails("14 or later, but it is 13.6.0")
    (tmp_path / "broken_cupy.py").write_text("raise ImportError('libnvrtc.so.13: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cuda, "MODULE", "broken_cupy")
    assert_load_fails(r"CuPy cannot be imported \(libnvrtc.so.13: no such file\)")


def test_cupy_that_cannot_compile(machine, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find CUDA headers.")

    availability._run_test_kernel.cache_clear()
    monkeypatch.setattr(cuda.get_cupy().ndarray, "astype", fail)
    assert_load_fails(r"(?s)cannot run a kernel on cuda:0: Failed to find CUDA headers.*NVRTC.*pip install")


@pytest.mark.parametrize(
    ("version", "code", "message"),
    [
        (0, 35, "No NVIDIA driver"),
        (12040, 35, r"CUDA 12, too old.*Update the driver"),
        (13000, 100, "sees no GPU"),
        (13000, 3, "spawn"),
    ],
)
def test_cuda_does_not_start(machine, set_driver_version, version, code, message):
    set_driver_version(version)
    machine.cuda_error = code
    assert_load_fails(message)


def get_error_with_real_cupy(directory):
    sys.path.insert(0, directory)
    with pytest.raises(pylstm.DeviceError) as raised:
        load_on_gpu(models.make_cell_k())
    return str(raised.value), get_status()["CuPy"]


def test_real_cupy_with_no_driver():
    if installation.get_driver_version():
        pytest.skip("there is a driver")
    message, version = run_isolated(get_error_with_real_cupy, find_real_cupy())
    assert message.startswith("No NVIDIA driver") and "cudaErrorInsufficientDriver" in message
    assert version.startswith("14.")


def test_no_such_gpu(machine):
    assert_load_fails("'cuda:2', but CUDA sees 2 GPUs", device="cuda:2")


@pytest.mark.parametrize("options", [{}, {"peepholes": True}], ids=["cudnn", "portable"])
def test_weight_allocation_evicts_pool(machine, options):
    machine.full = "pool"
    check_call(load_on_gpu(models.make_model(3, 5, **options)), models.random_normal(4, 3))
    machine.full = "gpu"
    with pytest.raises(pylstm.DeviceError, match=r"cuda:0 cannot allocate [\d,]+ more bytes for weights"):
        load_on_gpu(models.make_model(3, 5, **options))


def test_no_cudnn(machine, monkeypatch, set_driver_version, tmp_path):
    set_driver_version(13000)
    monkeypatch.setenv(library.CUDNN_VARIABLE, str(tmp_path / "absent.so"))
    assert_load_fails("PYLSTM_CUDNN must be the path of libcudnn.so.9.*absent.so")
    monkeypatch.setenv(library.CUDNN_VARIABLE, pylstm._cudnn.__file__)
    assert_load_fails("is not cuDNN 9: it does not export cudnnGetVersion")
    monkeypatch.delenv(library.CUDNN_VARIABLE)
    monkeypatch.setattr(library, "_LIBRARY_NAME", "libabsent.so.9")
    monkeypatch.setattr(library, "_find_library", library._find_library.__wrapped__)
    assert_load_fails("cuDNN 9 cannot be loaded.*libabsent.*pip install nvidia-cudnn-cu13")
    assert get_status()["cuDNN"].startswith("missing: ")
    check_call(load_on_gpu(models.make_cell_k(cell_clip=1)), models.K_X)  # which needs no cuDNN


def test_rejects_cudnn_8(machine, monkeypatch):
    machine.cudnn_version = 8907
    monkeypatch.setattr(library, "_find_library", library._find_library.__wrapped__)
    assert_load_fails("not cuDNN 9: its version is 8907")


def test_bfloat16_requirements(machine, monkeypatch):
    machine.cudnn_version = 91200
    assert_load_fails("cuDNN 9.13 or later, but it is 9.12.0", "bfloat16")
    machine.capability = "75"
    assert_load_fails("8.0 or later, but cuda:0 has 7.5", "bfloat16")


def test_rejects_weight_above_float16_range(machine):
    with pytest.raises(pylstm.InputError, match="maximum is 65504, but the model's bias reaches 70000"):
        load_on_gpu(models.make_cell_k(b=(0, 7e4 - 0.4, 0, 0)), "float16")


def test_status(machine, set_driver_version):
    set_driver_version(12080)
    assert get_status() == {
        "driver": "for CUDA 12.8",
        "CuPy": "14.2.0",
        "cuDNN": f"9.19.0 ({library.load_library().path})",
    }


def get_exit_code_after_fork():
    with harness.use_doubles():
        lstm = load_on_gpu(models.make_cell_k())
        if not (child := os.fork()):
            with pytest.raises(pylstm.DeviceError, match=r"before a fork.*'spawn'"):
                lstm(models.K_X)
            os._exit(7)
        check_call(lstm, models.K_X)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_forked_child_raises_device_error():
    assert run_isolated(get_exit_code_after_fork) == 7


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"P": 2, "forget_bias": 1, "reverse": True, "biases": 0}, None),
        ({"peepholes": True}, "peepholes"),
        ({"coupled": True}, "coupled gates"),
        ({"activation": "relu"}, "activation=relu"),
        ({"gate_activation": "hard_sigmoid_0.2"}, "gate_activation=hard_sigmoid_0.2"),
        ({"cell_clip": 3}, "cell_clip=3"),
        ({"gate_clip": 3}, "gate_clip=3"),
        ({"P": 2, "proj_clip": 3}, "proj_clip=3"),
        ({"P": 2, "proj_activation": "tanh"}, "proj_activation=tanh"),
        ({"P": 4}, "maps 4 to 4"),
        ({"kind": "gru", "reverse": True}, None),
        ({"kind": "gru", "reset_after": False}, "a GRU with reset_after=False"),
        ({"kind": "gru", "gate_clip": 3}, "gate_clip=3"),
        ({"P": 5}, "maps 4 to 5"),
    ],
    ids=str,
)
def test_unsupported_options_use_portable_engine(machine, options, reason):
    weights = pylstm.stack(models.make_cell(2, 3, kind=options.get("kind", "lstm")), models.make_cell(3, 4, **options))
    obstacle, lstm = cudnn_obstacle(weights.layers), load_on_gpu(weights)
    assert obstacle is None if reason is None else reason in obstacle
    assert lstm.engine == "cuDNN 9.19.0" + " + portable" * bool(reason)
    check_call(lstm, models.random_normal(2, 3, 2))
