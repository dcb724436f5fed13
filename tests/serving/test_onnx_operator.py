"""The custom operator against ONNX Runtime's own LSTM and GRU. The deep checks run this file under the sanitizers."""

import gc
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pylstm
from pylstm import _cpu
from pylstm.engines.cpu import CpuEngine
from pylstm.engines.cpu.strategy import StrategyPlanner
from tests import models
from tests.compare import assert_close, assert_identical
from tests.serving.common import make_frames
from tests.serving.graphs import (
    SIMPLE,
    assert_sessions_match,
    make_options,
    make_weights,
    open_sessions,
    ort,
    parse_model,
)

OPERATORS = {"LSTM<": 4, "GRU<linear_before_reset=0, ": 3, "GRU<linear_before_reset=1, ": 3}
WITH_STATE = """g (float[T,N,I] x, int32[M] n, float[D,M,H] h, float[D,M,H] c) => (float[T,1,N,5] y, float[1,N,5] hn)
    { y, hn = LSTM<hidden_size=5>(x, W, R, B, n, h, c) }"""


def make_state_feed(T=4, B=2):
    return {
        "x": make_frames(T, B, 3),
        "n": np.full(B, T, np.int32),
        "h": make_frames(1, B, 5),
        "c": make_frames(1, B, 5, seed=1),
    }


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "inputs"),
    [(operator, inputs) for operator in OPERATORS for inputs in ("", ", B, n", ', "", "", h', ", B, n, h")]
    + [("LSTM<", ', B, "", "", c'), ("LSTM<", ", B, n, h, c, P")],
)
def test_optional_inputs(operator, inputs, direction):
    D, gates = 1 + (direction == "bidirectional"), OPERATORS[operator]
    outputs = "y, hn, cn" if gates == 4 else "y, hn"
    text = f"""g (float[T,N,3] x, int32[N] n, float[{D},N,5] h, float[{D},N,5] c) => ({outputs})
        {{ {outputs} = {operator}hidden_size=5, direction="{direction}">(x, W, R{inputs}) }}"""
    session, reference = open_sessions(parse_model(text, make_weights(D, gates=gates)))
    feed = {"x": make_frames(6, 4, 3), "h": make_frames(D, 4, 5, seed=2), "c": make_frames(D, 4, 5, seed=3)}
    for lengths in ([6, 6, 6, 6], [3, 0, 6, 1], [2, 2, 1, 1], [0, 0, 0, 0]):
        feed["n"] = np.int32(lengths)
        assert_close(session.run(None, feed), reference.run(None, feed))
    assert session.calls == {"y": 4}


@pytest.mark.parametrize(
    "attributes",
    [
        "clip=0.4",
        "input_forget=1",
        'activations=["HardSigmoid", "Relu", "Softsign"]',
        'activations=["Sigmoid", "LeakyRelu", "ScaledTanh"], activation_alpha=[0.1, 0.7], activation_beta=[1.2]',
    ],
)
def test_attributes(attributes):
    text = SIMPLE.replace("=5>(x, W, R, B)", f'=5, {attributes}>(x, W, R, B, "", "", "", P)')
    assert_sessions_match(parse_model(text, make_weights()), {"x": make_frames(6, 2, 3)})


def test_final_cell_state_with_stored_initial_state():
    text = 'g (float[T,2,3] x) => (float[1,2,5] cn) { "", "", cn = LSTM<hidden_size=5>(x, W, R, B, n, h, h) }'
    assert_sessions_match(
        parse_model(text, make_weights() | {"h": make_frames(1, 2, 5), "n": np.int32([2, 0])}),
        {"x": make_frames(4, 2, 3)},
    )


@pytest.mark.parametrize("form", [0, 1])
@pytest.mark.parametrize("attributes", ["clip=0.4", 'activations=["HardSigmoid", "Relu"]'])
def test_gru_attributes(attributes, form):
    text = SIMPLE.replace("LSTM<", f"GRU<{attributes}, linear_before_reset={form}, ")
    assert_sessions_match(parse_model(text, make_weights(gates=3)), {"x": make_frames(6, 2, 3)})


@pytest.mark.parametrize(("T", "B"), [(0, 2), (3, 0), (0, 0)])
def test_empty_input(T, B):
    """ONNX Runtime's own operators abort the process on some of these."""
    y, h = open_sessions(parse_model(WITH_STATE, make_weights()))[0].run(None, make_state_feed(T, B))
    assert y.shape == (T, 1, B, 5) and h.shape == (1, B, 5) and not h.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": make_frames(4, 2, 4)}, r"X must be \(steps, batch, 3\), but it is \(4, 2, 4\)"),
        ({"n": np.int32([5, 1])}, r"sequence_lens\[0\] must be from 0 to 4, but it is 5"),
        ({"n": np.int32([1, -1])}, r"sequence_lens\[1\]"),
        ({"n": np.int32([1])}, r"sequence_lens must be \(2\)"),
        ({"h": make_frames(1, 1, 5)}, r"initial_h must be \(1, 2, 5\), but it is \(1, 1, 5\)"),
        ({"c": make_frames(2, 2, 5)}, "initial_c must be"),
    ],
)
def test_operator_error_propagates(change, message):
    session, reference = open_sessions(parse_model(WITH_STATE, make_weights()))
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match=message):
        session.run(None, make_state_feed() | change)
    assert_close(session.run(None, make_state_feed()), reference.run(None, make_state_feed()))
    assert session.calls == {"y": 1}


def test_keyboard_interrupt_during_autotuning_propagates(monkeypatch):
    shortlist, faults = StrategyPlanner.get_candidates, [KeyboardInterrupt, ZeroDivisionError, ZeroDivisionError]

    def raise_next_fault(*arguments):
        if faults:
            raise faults.pop()
        return shortlist(*arguments)

    monkeypatch.setattr(StrategyPlanner, "get_candidates", raise_next_fault)
    session, reference = open_sessions(parse_model(WITH_STATE, make_weights()))
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="ZeroDivisionError"):
        session.run(None, make_state_feed())
    with pytest.raises(KeyboardInterrupt):
        session.run(None, make_state_feed())
    assert_close(session.run(None, make_state_feed()), reference.run(None, make_state_feed()))


def test_all_run_methods():
    (session, reference), feed = (
        open_sessions(parse_model(WITH_STATE, make_weights()), make_options(intra_op_num_threads=2)),
        make_state_feed(),
    )
    expected = reference.run(None, feed)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
    assert_close([value.numpy() for value in session.run_with_ort_values(None, values)], expected)

    results = queue.Queue()
    session.run_async(None, feed, lambda outputs, _, error: results.put(error or list(map(np.array, outputs))), None)
    assert_close(results.get(timeout=60), expected)

    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    binding.bind_ortvalue_output("hn", values["h"])  # the state, in place
    session.run_with_iobinding(binding)
    assert_close([binding.copy_outputs_to_cpu()[0], feed["h"]], expected)
    assert session.calls == {"y": 3}


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_concurrent_runs_share_session(mode):
    text = """g (float[T,N,64] x) => (y, z) {
        y = LSTM<hidden_size=96, direction="bidirectional">(x, W, R, B)
        z = GRU<hidden_size=192, linear_before_reset=1>(x, W2, R2, B2) }"""
    model = parse_model(text, make_weights(2, 64, 96) | make_weights(1, 64, 192, "2", gates=3))
    session, reference = open_sessions(
        model, make_options(intra_op_num_threads=3, execution_mode=getattr(ort.ExecutionMode, mode))
    )
    single_threaded = open_sessions(model, make_options(intra_op_num_threads=1))[0]
    feeds = [{"x": make_frames(T, B, 64, seed=T)} for T in (1, 9, 40) for B in (1, 2, 13)] * 6
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(session.run, [None] * len(feeds), feeds))
    assert_identical(results, [single_threaded.run(None, feed) for feed in feeds])
    assert_close(results[:9], [reference.run(None, feed) for feed in feeds[:9]])
    assert session.calls == {"y": len(feeds), "z": len(feeds)}


def test_native_session_keeps_weights_alive():
    (session, reference), feed = open_sessions(parse_model(SIMPLE, make_weights())), {"x": make_frames(4, 2, 3)}
    native, id = session._sess, session._nodes["y"].id  # an I/O binding, for one, holds only this
    del session
    gc.collect()
    assert_close(native.run(["y"], feed, None), reference.run(None, feed))

    del native
    options, text = (
        ort.SessionOptions(),
        SIMPLE.replace("LSTM<hidden_size=5>(x, W, R, B)", f"pylstm.Recurrent<node={id}>(x)"),
    )
    options.register_custom_ops_library(_cpu.__file__)
    model = parse_model(text, {})
    model.opset_import.add(domain="pylstm", version=1)
    with pytest.raises(Exception, match="has no weights"):
        ort.InferenceSession(model.SerializeToString(), options)


def test_native_node_rejects_unsupported_groups():
    for precision, model in [
        ("float64", models.make_model(3, 5)),
        ("float32", models.make_model(3, 5, 2)),
        ("float32", models.make_model(3, 5, P=2)),
    ]:
        with pytest.raises(ValueError, match="must"):
            _cpu.OnnxNode(CpuEngine(precision, 1).pack_layers(model.layers, False).native)
    with pytest.raises((ValueError, TypeError)):
        _cpu.OnnxNode(None)
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        _ = _cpu.OnnxNode.__new__(_cpu.OnnxNode).calls
    with pytest.raises(pylstm.InputError, match="precision"):
        open_sessions(parse_model(SIMPLE, make_weights()), precision="float64")


class RandomGraph:
    """Recurrent nodes in a chain, within If, Loop and Scan nodes to any depth. Every link is (T, N, 6)."""

    def __init__(self, seed):
        self.rng, self.tensors, self.count, self.nodes = np.random.default_rng(seed), {}, 0, 0

    def generate_chain(self, x, depth):
        """Its text, its last value, and how many recurrent nodes run when `flag` is true and when it is false."""
        texts, calls = [], np.zeros(2, int)
        for _ in range(self.rng.integers(1, 3)):
            self.count += 1
            make = [self.generate_recurrent, self.generate_if, self.generate_loop, self.generate_scan][
                self.rng.integers(4) if depth else 0
            ]
            text, more = make(x, x := f"v{self.count}", depth - 1)
            texts, calls = [*texts, text], calls + more
        return "\n".join(texts), x, calls

    def generate_recurrent(self, x, y, _):
        operator, direction = self.rng.choice([*OPERATORS]), self.rng.choice(["forward", "reverse", "bidirectional"])
        D = 1 + (direction == "bidirectional")
        self.nodes += 1
        self.tensors |= {
            name: self.rng.normal(0, 0.4, tensor.shape).astype(np.float32)
            for name, tensor in make_weights(D, 6, 6 // D, y, OPERATORS[operator]).items()
        }
        rest = self.rng.choice(["", f", B{y}", f", B{y}, n", f", B{y}, n, h{D}", f', "", "", h{D}'])
        text = f"""{y}a = {operator}hidden_size={6 // D}, direction="{direction}">({x}, W{y}, R{y}{rest})
            {y}b = Transpose<perm=[0, 2, 1, 3]>({y}a)
            {y} = Reshape({y}b, flat)"""
        return text, 1

    def generate_if(self, x, y, depth):
        (a, u, first), (b, v, second) = self.generate_chain(x, depth), self.generate_chain(x, depth)
        text = f"{y} = If<then_branch = t () => ({u}) {{ {a} }}, else_branch = e () => ({v}) {{ {b} }}>(flag)"
        return text, np.array([first[0], second[1]])

    def generate_loop(self, x, y, depth):
        body, u, calls = self.generate_chain(f"{y}x", depth)
        head = f"b (int64 {y}i, bool {y}go, float[T,N,6] {y}x) => (bool {y}on, float[T,N,6] {u})"
        return f"{y} = Loop<body = {head} {{ {y}on = Identity({y}go) {body} }}>(two, yes, {x})", 2 * calls

    def generate_scan(self, x, y, depth):
        body, u, calls = self.generate_chain(f"{y}s", depth)
        head = f"b (float[T,N,6] {y}x, float[6] {y}r) => (float[T,N,6] {u})"
        return f"{y} = Scan<num_scan_inputs=1, body = {head} {{ {y}s = Add({y}x, {y}r) {body} }}>({x}, rows)", 3 * calls


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_control_flow(seed):
    graph = RandomGraph(seed)
    body, y, calls = graph.generate_chain("x", depth=1 + seed % 3)
    text = f"g (float[T,N,6] x, bool flag, int32[N] n, float[1,N,6] h1, float[2,N,3] h2) => ({y}) {{ {body} }}"
    shared = {"flat": np.int64([0, 0, 6]), "two": np.array(2), "yes": np.array(True), "rows": make_frames(3, 6)}
    session, reference = open_sessions(parse_model(text, graph.tensors | shared))
    assert (len(session.replaced), session.skipped) == (graph.nodes, {})
    for flag in (True, False):
        T, N = graph.rng.integers(1, 6, 2)
        feed = {
            "x": make_frames(T, N, 6),
            "flag": np.array(flag),
            "h1": make_frames(1, N, 6),
            "h2": make_frames(2, N, 3),
        }
        feed["n"] = graph.rng.integers(0, T + 1, N, np.int32)
        assert_close(session.run(None, feed), reference.run(None, feed), 5e-5)
    assert sum(session.calls.values()) == calls.sum()
