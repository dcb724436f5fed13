"""The pybind11 module on NVIDIA's real library and header, with no GPU. The double must give the same answers."""

import itertools
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import pylstm
from pylstm import _cudnn
from pylstm._cudnn import Algorithm, CellMode, DataType, Layout, MathType
from pylstm.engines.gpu.library import load_library
from tests.gpu import harness, nvidia
from tests.gpu.double import native
from tests.process import ROOT, run_isolated

DEFAULT_SETTINGS = {"algorithm": Algorithm.standard, "data": DataType.float32, "arithmetic": DataType.float32}
DEFAULT_SETTINGS |= {"math": MathType.fma, "input_size": 3, "hidden_size": 7, "output_size": 7, "layers": 2}
DEFAULT_SETTINGS |= {"bidirectional": False, "padded": False, "cell": CellMode.lstm}


def require_file(relative):
    return nvidia.find_file(f"nvidia/{relative}") or pytest.skip("NVIDIA's wheels are absent: run tests/gpu/nvidia.py")


@pytest.fixture(params=["nvidia", "double"])
def library(request):
    if request.param == "nvidia":
        yield _cudnn.load(str(require_file("cudnn/lib/libcudnn.so.9")))
    else:
        with harness.use_doubles():
            yield load_library()


def create_rnn(library, **changes):
    return library.create_rnn(None, **DEFAULT_SETTINGS | changes)


def get_status(action):
    try:
        action()
    except _cudnn.CudnnError as error:
        return error.status
    return 0


def get_members(enum):
    return list(enum.__members__.values())


def compile_header_check(api_directory):
    directories = (
        api_directory,
        require_file("cudnn/include"),
        *(
            require_file(f"cu13/include/{name}").parents[name.count("/")]
            for name in ("cuda_runtime_api.h", "crt/host_defines.h")
        ),
    )
    command = [*native.COMPILER, "-std=c++17", "-fsyntax-only", *(f"-I{directory}" for directory in directories)]
    return subprocess.run([*command, ROOT / "tests/gpu/header_check.cpp"], capture_output=True, text=True)


def test_declarations_match_header():
    result = compile_header_check(ROOT / "cpp/cudnn")
    assert result.returncode == 0, result.stderr
    api, header_check = (ROOT / "cpp/cudnn/api.h").read_text(), (ROOT / "tests/gpu/header_check.cpp").read_text()
    assert [name for name in re.findall(r"\b(k\w+) =", api) if f"{name}," not in header_check] == []


def test_header_check_detects_swapped_parameters(tmp_path):
    api = (ROOT / "cpp/cudnn/api.h").read_text()
    (tmp_path / "api.h").write_text(api.replace("(RawDropout, RawHandle,", "(RawHandle, RawDropout,"))
    assert "cudnnSetDropoutDescriptor" in compile_header_check(tmp_path).stderr


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"output_size": 5, "layers": 4},
        {"bidirectional": True},
        {"padded": True},
        {"data": DataType.bfloat16},
        *({"math": math} for math in get_members(MathType)),
        *(
            {"algorithm": algorithm, "cell": cell}
            for algorithm in get_members(Algorithm)
            for cell in get_members(CellMode)
        ),
    ],
    ids=str,
)
def test_settings_round_trip(library, changes):
    assert create_rnn(library, **changes).read_settings() == DEFAULT_SETTINGS | changes


@pytest.mark.parametrize("layout", get_members(Layout), ids=str)
@pytest.mark.parametrize("data", get_members(DataType), ids=str)
def test_batch_round_trip(library, layout, data):
    arithmetic = data if data == DataType.float64 else DataType.float32
    descriptor = create_rnn(library, data=data, arithmetic=arithmetic, output_size=5, bidirectional=True)
    descriptor.set_batch(layout, np.array([2] * 40, np.int32))
    lengths = [9, 4, 4] if layout == Layout.packed else [9, 9, 9]
    descriptor.set_batch(layout, np.array(lengths, np.int32))
    x, y, (h, c) = descriptor.read_batch()
    assert (x, y) == ((data, layout, 9, 3, lengths), (data, layout, 9, 10, lengths))
    assert (h, c) == ((data, [4, 3, 5], [15, 5, 1]), (data, [4, 3, 7], [21, 7, 1]))


def test_gru_has_no_cell_state(library):
    descriptor = create_rnn(library, cell=CellMode.gru)
    descriptor.set_batch(Layout.packed, np.array([9, 4, 4], np.int32))
    assert descriptor.read_batch()[2] == [(DataType.float32, [2, 3, 7], [21, 7, 1])]


@pytest.mark.parametrize("cell", get_members(CellMode), ids=str)
def test_supported_types_per_algorithm(library, cell):
    common_types = {("float32", "float32"), ("float16", "float32"), ("bfloat16", "float32")}
    extra_types = {"standard": {("float64", "float64"), ("float16", "float16")}}
    for algorithm, data, arithmetic in itertools.product(
        get_members(Algorithm), get_members(DataType), get_members(DataType)
    ):
        actual = get_status(
            partial(create_rnn, library, cell=cell, algorithm=algorithm, data=data, arithmetic=arithmetic)
        )
        is_accepted = (data.name, arithmetic.name) in common_types | extra_types.get(algorithm.name, set())
        assert actual == (0 if is_accepted else 3000), (algorithm, data, arithmetic)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"output_size": 0}, 2000),
        ({"input_size": 0}, 2000),
        ({"layers": 0}, 2000),
        ({"output_size": 8}, 3000),
        ({"output_size": 5, "cell": CellMode.gru}, 3000),
        ({"output_size": 5, "algorithm": Algorithm.small_h}, 3000),
    ],
    ids=str,
)
def test_rejected_settings(library, changes, expected):
    assert get_status(lambda: create_rnn(library, **changes)) == expected


@pytest.mark.parametrize(
    ("lengths", "packed", "unpacked"),
    [
        ([2, 3], 2000, 0),
        ([3, 0], 2000, 0),
        ([3, -1], 2000, 2000),
        ([], 2000, 2000),
        ([65535], 0, 0),
        ([65536], 3000, 3000),
    ],
    ids=str,
)
def test_rejected_lengths(library, lengths, packed, unpacked):
    for layout in get_members(Layout):
        actual = get_status(lambda: create_rnn(library).set_batch(layout, np.array(lengths, np.int32)))  # noqa: B023
        assert actual == (packed if layout == Layout.packed else unpacked)


def test_state_size_overflow(library):
    wide = create_rnn(library, hidden_size=1 << 20, output_size=1 << 20)
    assert get_status(lambda: wide.set_batch(Layout.packed, np.ones(1 << 10, np.int32))) == 3000
    with pytest.raises(OverflowError):
        wide.set_batch(Layout.packed, np.ones(1 << 11, np.int32))


def test_error_names_call_without_stale_message(library):
    with pytest.raises(pylstm.DeviceError, match=r"^cudnnSetRNNDescriptor_v8 failed with \w+_BAD_PARAM \(2000\): \S"):
        create_rnn(library, layers=0)
    with pytest.raises(pylstm.DeviceError, match=r"^cudnnSetRNNDescriptor_v8 failed with \w+_NOT_SUPPORTED \(3000\)$"):
        create_rnn(library, output_size=8)


def test_handle_requires_gpu():
    library = _cudnn.load(str(require_file("cudnn/lib/libcudnn.so.9")))
    if not harness.get_skip_reason():
        pytest.skip("there is a GPU")
    with pytest.raises(_cudnn.CudnnError, match="cudnnCreate failed with CUDNN_STATUS_NOT_INITIALIZED"):
        library.create_handle()


def locate_library(*directories):
    """Return the library's path: with the first directory on the path, and then, once it is loaded, with none."""
    from pylstm.engines.gpu import library

    sys.path[:0] = directories
    first = library.load_library()
    del sys.path[: len(directories)]
    library._find_library.cache_clear()
    return first.path, library.load_library().path, first.version


def test_library_search_order():
    path = require_file("cudnn/lib/libcudnn.so.9")
    first, second, version = run_isolated(locate_library, str(path.parents[3]), environment={"PYLSTM_CUDNN": None})
    assert first == second == str(path) and version // 10000 == 9


@pytest.mark.parametrize("native_class", [_cudnn.Library, _cudnn.Handle, _cudnn.Rnn])
def test_native_classes_are_sealed(native_class):
    for base_class in native_class.__mro__:
        with pytest.raises(TypeError):
            base_class.__new__(native_class)
    with pytest.raises(TypeError):
        type("Derived", (native_class,), {})
