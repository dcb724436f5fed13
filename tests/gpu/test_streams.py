"""Streams and threads. The doubles fail on any unordered access, so these tests detect races deterministically."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import pylstm
from tests import models, oracle
from tests.compare import assert_close
from tests.gpu import harness
from tests.gpu.checks import TOLERANCES, check_call, load_on_gpu, pop_forward_calls

IMPLEMENTATIONS = {"cudnn": ("cudnn", {}), "portable": ("cudnn", {"peepholes": True}), "persistent": ("", {})}


@pytest.fixture(params=IMPLEMENTATIONS)
def weights(request, force_engine):
    engine_name, options = IMPLEMENTATIONS[request.param]
    force_engine(engine_name)
    return models.make_model(3, 5, direction="both", **options)


def test_uses_current_stream(machine):
    lstm = load_on_gpu(models.make_cell_k())
    with pylstm.support.cuda.get_cupy().cuda.Stream(non_blocking=True) as stream:
        lstm(models.K_X)
    lstm(models.K_X)
    assert pop_forward_calls(machine, "stream") == [stream.ptr, 0]


def test_model_is_safe_across_streams(cupy, weights):
    x, plan = models.random_normal(9, 3), pylstm.SequencePlan.from_lengths([2, 7])
    with cupy.cuda.Stream(non_blocking=True):
        lstm = load_on_gpu(weights)
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)], []
    for stream in streams * 2:
        with stream:
            results.append((stream, lstm(cupy.asarray(x), plan=plan)[0], lstm(cupy.asarray(x))[0]))
    del lstm, plan
    gc.collect(0)
    for stream, ragged, dense in results:
        with stream:
            assert_close([ragged[:2], ragged[2:]], oracle.run_reference(weights, [x[:2], x[2:]])[0])
            assert_close(dense, oracle.run_reference(weights, x)[0])


@pytest.mark.parametrize("own_streams", [False, True])
def test_concurrent_calls(cupy, weights, own_streams):
    lstm = load_on_gpu(weights)

    def work(seed):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else nullcontext():
            for turn in range(4):
                check_call(
                    lstm,
                    models.random_normal(3, 4, 3, seed=10 * seed + turn),
                    lengths=[4, seed, 2] if turn == 2 else None,
                )

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("staged_bytes", [0, 1 << 24])
def test_pinned_input_is_reusable_after_call(machine, monkeypatch, staged_bytes):
    monkeypatch.setattr("pylstm.engines.gpu.device._PINNED_BYTES", staged_bytes)
    cupy, lstm, x = pylstm.support.cuda.get_cupy(), load_on_gpu(models.make_model(3, 5)), models.random_normal(4, 3)
    state = tuple(part.astype("f4") for part in models.random_state(lstm.weights))
    pool, device_input = lstm.streams(), cupy.asarray(x)
    machine.pinned += [x, *state]
    for call in (lambda: lstm(device_input, state), lambda: lstm([device_input, x]), lambda: pool.restore("a", state)):
        machine.unread.clear()
        call()
        assert machine.unread and all(sequence_number <= queue.finished for queue, sequence_number in machine.unread)


@pytest.fixture
def make_fake_cuda_tensor(machine, monkeypatch):
    """Makes CPU tensors that say they are on the GPU, and copies them across where DLPack would share them."""
    torch, cupy = pytest.importorskip("torch"), pylstm.support.cuda.get_cupy()
    fake_class = type("Pretender", (torch.Tensor,), {"is_cuda": True, "device": torch.device("cuda:0")})

    def from_dlpack(tensor):
        if cupy.cuda.get_current_stream().ptr in ((0, 2) if machine.per_thread_default else (2,)):
            raise BufferError("torch does not export to a per-thread stream")
        return cupy.asarray(tensor.numpy())

    monkeypatch.setattr(cupy, "from_dlpack", from_dlpack)
    monkeypatch.setattr(torch, "from_dlpack", lambda array: torch.from_numpy(array.get()).as_subclass(fake_class))
    return lambda array, dtype: torch.from_numpy(array).to(getattr(torch, dtype)).as_subclass(fake_class)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("side", [False, True])
def test_torch_input_uses_torch_stream(machine, make_fake_cuda_tensor, monkeypatch, precision, side):
    cupy, lstm, x = (
        pylstm.support.cuda.get_cupy(),
        load_on_gpu(models.make_model(3, 5), precision),
        models.random_normal(2, 4, 3),
    )
    own, torch_stream = cupy.cuda.Stream(), cupy.cuda.Stream(null=not side, non_blocking=True)
    monkeypatch.setattr("torch.cuda.current_stream", {0: SimpleNamespace(cuda_stream=torch_stream.ptr)}.get)
    tensor = make_fake_cuda_tensor(x, precision)
    try:
        own.use()
        first, state = lstm(tensor[:, :1])
        rest, _ = lstm([tensor[0, 1:], tensor[1, 1:]], state)
        assert cupy.cuda.get_current_stream() is own
    finally:
        cupy.cuda.Stream.null.use()
    assert pop_forward_calls(machine, "stream") == [torch_stream.ptr or 1] * 2
    assert first.is_cuda and first.dtype == rest[1].dtype == state[0].dtype == tensor.dtype
    y = oracle.run_reference(lstm.weights, x)[0]
    assert_close([first.float(), rest[1].float()], [y[:, :1], y[1, 1:]], TOLERANCES[precision])


def test_dense_torch_input_is_passed_by_address(machine, force_engine, monkeypatch):
    """Tensors that wrap the doubles' memory stand for CUDA tensors. The CuPy double rejects any DLPack conversion."""
    torch, cupy, arrays = pytest.importorskip("torch"), pylstm.support.cuda.get_cupy(), []

    def wrap_array(array):
        arrays.append(array)
        return torch.from_numpy(array._host)

    force_engine("")
    lstm, x = load_on_gpu(models.make_model(3, 5, 2)), models.random_normal(2, 4, 3)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 0)
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: wrap_array(cupy.empty(shape, "f4")))
    monkeypatch.setattr("torch.cuda.current_stream", lambda index: SimpleNamespace(cuda_stream=0))
    y, state = lstm(wrap_array(cupy.asarray(x[:, :3].copy())))
    frame, state = lstm.step(wrap_array(cupy.asarray(x[:, 3].copy())), state)
    assert_close((torch.cat([y, frame[:, None]], 1), state), oracle.run_reference(lstm.weights, x))


def test_torch_input_with_per_thread_default_streams(machine, make_fake_cuda_tensor, monkeypatch):
    monkeypatch.setattr("torch.cuda.current_stream", lambda index: SimpleNamespace(cuda_stream=0))
    machine.per_thread_default = True
    lstm, x = load_on_gpu(models.make_model(3, 5)), models.random_normal(2, 4, 3)
    _, state = lstm(make_fake_cuda_tensor(x, "float32")[:, :1])
    assert_close(lstm(x[:, 1:], state)[0], oracle.run_reference(lstm.weights, x)[0][:, 1:])
    assert pop_forward_calls(machine, "stream") == [1, 2]


def test_handle_does_not_keep_destroyed_stream(machine):
    """Handles are shared, and the double refuses any call whose handle is not on the current stream."""
    with pylstm.support.cuda.get_cupy().cuda.Stream():
        load_on_gpu(models.make_cell_k())(models.K_X)
    gc.collect(0)
    check_call(load_on_gpu(models.make_model(3, 5)), models.random_normal(2, 4, 3))
    assert [(call.name, call.stream) for call in machine.calls[-2:]] == [("workspace", 0), ("forward", 0)]


@pytest.mark.parametrize("engine_name", ["cudnn", "persistent"])
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_torch_tensors_on_busy_side_stream(force_engine, engine_name, precision):
    force_engine(engine_name)
    with harness.use_real_gpu():
        torch = pytest.importorskip("torch")
        if harness.IS_DRY_RUN or not torch.cuda.is_available():
            pytest.skip("needs torch on a real GPU")
        lstm, dtype = load_on_gpu(models.make_model(3, 5, 2), precision), getattr(torch, precision)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.from_numpy(models.random_normal(4, 6, 3)).to("cuda", dtype)
            lstm(x), lstm(x[:, 0].contiguous()[:, None])  # the first use of a kernel synchronizes
            torch.cuda._sleep(50_000_000)  # whatever is not ordered after this stream now overtakes it
            first, state = lstm(x[:, :2] + 0)
            frame, state = lstm.step(x[:, 2] + 0, state)
            second, _ = lstm(x[:, 3:], state)
            assert second.is_cuda and second.dtype == dtype and lstm(x[:0])[0].shape == (0, 6, 5)
            expected = oracle.run_reference(lstm.weights, x.float().cpu().numpy())[0]
            assert_close(torch.cat([first, frame[:, None], second], 1).float(), expected, TOLERANCES[precision])
