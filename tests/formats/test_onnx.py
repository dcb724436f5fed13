"""ONNX graphs, by hand and from torch's exporter, checked against ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import pylstm
from tests import models
from tests.compare import assert_close
from tests.formats.common import GOLDEN, assert_rejected, assert_same_weights, copy_case, get_entry_names
from tests.formats.onnx_common import (
    W,
    X,
    assert_matches_onnxruntime,
    export_cell,
    make_graph_writer,
    make_lstm_node,
    make_value_info,
    run_onnxruntime,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def write_graph(tmp_path):
    return make_graph_writer(tmp_path)


@pytest.mark.parametrize(
    "attributes",
    [
        {"input_forget": 1},
        {"clip": 0.5, "direction": "reverse"},
        {"activations": ["hardsigmoid", "LeakyRelu", "Elu"]},
        {
            "activations": ["Sigmoid", "ScaledTanh", "Affine"],
            "activation_alpha": [1.5, 0.3],
            "activation_beta": [0.7, 0.1],
        },
        {"activations": ["Sigmoid", "ThresholdedRelu", "Softplus"], "activation_alpha": [0.2]},
    ],
)
def test_attributes(write_graph, attributes):
    assert_matches_onnxruntime(
        write_graph(
            make_lstm_node("x", "W", "R", "B", "", "", "", "P", **attributes), P=models.random_normal(1, 18) / 3
        )
    )


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"activations": ["Sigmoid", "Affine", "Tanh"]}, "Affine needs"),
        ({"activations": ["Sigmoid", "Gelu", "Tanh"]}, "Gelu"),
        ({"activations": ["Sigmoid"]}, "needs 3 activations"),
        ({"layer_norm": 1}, "layer_norm"),
        ({"hidden_size": 3}, "hidden_size=3"),
        ({"direction": "bidirectional"}, "2 direction"),
        ({"direction": "sideways"}, "sideways"),
        ({"clip": -1.0}, "clip"),
    ],
)
def test_rejects_invalid_attributes(write_graph, attributes, message):
    assert_rejected(write_graph(make_lstm_node(**attributes)), message)


INT8 = np.rint(W * 50).astype(np.int8)
COMPUTED = {
    "half": ([make_node("Cast", ["a"], ["w"], to=1)], {"a": W.astype(np.float16)}),
    "dequantised": (
        [make_node("DequantizeLinear", ["a", "s", "z"], ["w"], axis=1)],
        {"a": INT8, "s": np.linspace(0.01, 0.02, 24, dtype="f"), "z": np.arange(24, dtype=np.int8)},
    ),
    "fake_quantised": (
        [make_node("QuantizeLinear", ["W", "s", "z"], ["q"]), make_node("DequantizeLinear", ["q", "s", "z"], ["w"])],
        {"s": np.float32(0.005), "z": np.uint8(120)},
    ),
    "scaled": (
        [make_node("Cast", ["a"], ["f"], to=1), make_node("Mul", ["f", "s"], ["w"])],
        {"a": INT8, "s": np.float32(0.02)},
    ),
    "weight_norm": (
        [make_node("ReduceL2", ["W", "k"], ["n"]), make_node("Div", ["W", "n"], ["w"])],
        {"k": [2]},
    ),
    "shuffled": (
        [
            make_node("Split", ["a"], ["p", "q"], axis=1, num_outputs=2),
            make_node("Concat", ["q", "p"], ["c"], axis=1),
            make_node("Slice", ["c", "start", "end", "k", "start"], ["s"]),
            make_node("Transpose", ["s"], ["t"]),
            make_node("Gather", ["t", "rows"], ["g"]),
            make_node("Shape", ["W"], ["shape"]),
            make_node("Reshape", ["g", "shape"], ["w"]),
        ],
        {"a": W[0].T, "start": [-1], "end": [-99], "k": [0], "rows": np.arange(24)[::-1]},
    ),
}


@pytest.mark.parametrize("case", COMPUTED)
def test_computed_weights(write_graph, case):
    nodes, arrays = COMPUTED[case]
    assert_matches_onnxruntime(write_graph(*nodes, make_lstm_node("x", "w", "R", "B"), **arrays))


def test_rejects_non_constant_weights(write_graph):
    assert_rejected(write_graph(make_lstm_node("x", "x", "R")), "'x' is not stored")
    assert_rejected(write_graph(make_node("Erf", ["W"], ["w"]), make_lstm_node("x", "w", "R")), "Erf")
    assert_rejected(write_graph(make_lstm_node("x", "absent", "R")), "'absent' is not stored")


def test_function_with_attribute_references(write_graph):
    inner = make_lstm_node("a", "b", "c", "d", out="e")
    inner.attribute.add(name="clip", ref_attr_name="bound", type=onnx.AttributeProto.FLOAT)
    function = helper.make_function(
        "custom", "Cell", list("abcd"), ["e"], [inner], [helper.make_opsetid("", 21)], ["bound"]
    )
    calls = [
        make_node("Cell", ["x", "W", "R", "B"], ["u"], "lower", domain="custom", bound=0.5),
        make_node("Squeeze", ["u", "k"], ["v"]),
        make_node("Cell", ["v", "R", "R"], ["y"], "upper", domain="custom"),
    ]
    assert_matches_onnxruntime(path := write_graph(*calls, functions=[function], k=[1]))
    assert get_entry_names(path) == ["lower/e+upper/e"]


def test_node_in_loop_body(write_graph):
    flags = [make_value_info("i", TensorProto.INT64, []), make_value_info("go", TensorProto.BOOL, [])]
    body = [make_lstm_node(out="inner"), make_node("Identity", ["go"], ["again"])]
    loop = helper.make_graph(
        body, "body", flags, [make_value_info("again", TensorProto.BOOL), make_value_info("inner")]
    )
    assert_matches_onnxruntime(write_graph(make_node("Loop", ["once", "yes"], ["y"], body=loop), once=1, yes=True))


@pytest.mark.parametrize("state", [models.random_normal(1, 3, 6), np.ones((1, 3, 6), "f")])
def test_stored_initial_state(write_graph, state):
    assert_matches_onnxruntime(path := write_graph(make_lstm_node("x", "W", "R", "B", "", "s", "s"), s=state))
    assert pylstm.read(path).cells[0].initial_c.ndim == (1 if (state == 1).all() else 2)


@pytest.mark.parametrize(
    ("between", "stacked"),
    [
        (make_node("Identity", ["u"], ["v"]), True),
        (make_node("Dropout", ["u"], ["v"]), True),
        (make_node("Relu", ["u"], ["v"]), False),
        (make_node("Add", ["u", "u"], ["v"]), False),
        (make_node("Transpose", ["u"], ["v"], perm=[1, 0, 2]), False),
        (make_node("Gather", ["u", "order"], ["v"], axis=2), False),
    ],
)
def test_stacks_only_directly_connected_layers(write_graph, between, stacked):
    nodes = [make_lstm_node(out="a"), make_node("Squeeze", ["a", "k"], ["u"]), between, make_lstm_node("v", "R", "R")]
    path = write_graph(*nodes, k=[1], order=[1, 0, 2, 3, 4, 5])
    assert get_entry_names(path) == (["a+y"] if stacked else ["a", "y"])


@pytest.mark.parametrize(("T", "B"), [(100_000, 640), (7, 7), (3, 7), (9, 1), (1, 9)])
def test_reshape_with_static_dimensions(write_graph, T, B):
    nodes = [make_lstm_node(out="a"), make_node("Reshape", ["a", "to"], ["u"]), make_lstm_node("u", "R", "R")]
    assert get_entry_names(write_graph(*nodes, to=[T, B, 6], shape=[T, B, 5])) == ["a+y"]
    assert get_entry_names(write_graph(*nodes, to=[B, T, 6], shape=[T, B, 5])) == (["a+y"] if T == B else ["a", "y"])
    for first in (make_node("Transpose", ["x"], ["t"], perm=[1, 0, 2]), make_node("Reshape", ["x", "into"], ["t"])):
        nodes[0] = make_lstm_node("t", "W", "R", out="a")
        assert get_entry_names(write_graph(first, *nodes, to=[-1, B, 6], into=[T, B, 5], shape=[B, T, 5])) == ["a+y"]


def test_branch_or_state_dependency_splits_stack(write_graph):
    lower = [make_lstm_node(out="a"), make_node("Squeeze", ["a", "k"], ["u"])]
    assert get_entry_names(
        write_graph(*lower, make_lstm_node("u", "R", "R"), make_lstm_node("u", "R", "R", "B", out="z"), k=[1])
    ) == ["a", "y", "z"]
    assert get_entry_names(write_graph(*lower, make_lstm_node("u", "R", "R", "", "", "a_h"), k=[1])) == ["a", "y"]
    bridge = make_node("Relu", ["a_h"], ["s"])
    assert get_entry_names(write_graph(*lower, bridge, make_lstm_node("u", "R", "R", "", "", "s"), k=[1])) == ["a", "y"]
    middle = [make_lstm_node("u", "R", "R", out="b"), make_node("Squeeze", ["b", "k"], ["v"])]
    assert get_entry_names(write_graph(*lower, *middle, make_lstm_node("v", "R", "R", "", "", "a_h"), k=[1])) == [
        "a+b",
        "y",
    ]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("start", "end"), [(0, 2**63 - 1), (0, 3), (0, 5), (0, 100), (-5, 2**31 - 1), (-10, 2**63 - 1)]
)
def test_slice_between_layers_splits_stack(write_graph, axis, start, end):
    lower, upper = [make_lstm_node(out="a"), make_node("Squeeze", ["a", "k"], ["u"])], make_lstm_node("v", "R", "R")
    crop = make_node("Slice", ["u", "start", "end", "axis"], ["v"])
    path = write_graph(*lower, crop, upper, k=[1], start=[start], end=[end], axis=[axis])
    assert get_entry_names(path) == (["a+y"] if (start, end) == (0, 2**63 - 1) else ["a", "y"])
    split = make_node("Split", ["u", "sizes"], ["v", "rest"], axis=axis)
    assert get_entry_names(write_graph(*lower, split, upper, k=[1], sizes=[10, 20])) == ["a", "y"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("count", range(1, 8))
def test_gather_between_layers_splits_stack(write_graph, axis, count):
    lower, upper = [make_lstm_node(out="a"), make_node("Squeeze", ["a", "k"], ["u"])], make_lstm_node("v", "R", "R")
    choice = make_node("Gather", ["u", "first"], ["v"], axis=axis)
    for shape in (None, [20, 10, 5], [9, 9, 5]):
        assert get_entry_names(write_graph(*lower, choice, upper, k=[1], first=np.arange(count), shape=shape)) == [
            "a",
            "y",
        ]


def test_quantization_between_layers_splits_stack(write_graph):
    lower = [
        make_lstm_node(out="a"),
        make_node("Squeeze", ["a", "k"], ["u"]),
        make_node("QuantizeLinear", list("usz"), ["q"]),
    ]
    upper = [make_node("DequantizeLinear", list("qsz"), ["v"]), make_lstm_node("v", "R", "R")]
    assert get_entry_names(write_graph(*lower, *upper, k=[1], s=np.float32(1 / 64), z=np.int8(0))) == ["a", "y"]


def test_reports_unsupported_recurrent_nodes(write_graph):
    assert_rejected(
        write_graph(make_node("RNN", ["x", "W", "R"], ["y"], "rnn", hidden_size=24)), "'rnn' is a plain RNN"
    )
    assert_rejected(
        write_graph(make_node("Sigmoid", ["x"], ["y"])), "No LSTM or GRU was recognised. Its tensors are .W"
    )


def export_network(tmp_path, forward, dynamic=True, **options):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = torch.nn.LSTM(5, 40, 2, bidirectional=True), torch.nn.LSTM(80, 3, batch_first=True)
            self.h0 = torch.nn.Parameter(torch.randn(4, 1, 40))

    Net.forward = forward
    axes = {"x": {0: "T", 1: "B"}} if dynamic else None
    path = tmp_path / "net.onnx"
    torch.onnx.export(
        Net(), (torch.from_numpy(X),), path, input_names=["x"], dynamic_axes=axes, dynamo=False, **options
    )
    return path


@pytest.mark.parametrize("options", [{}, {"dynamic": False}, {"do_constant_folding": False}, {"opset_version": 9}])
def test_torch_exports(tmp_path, options):
    assert_matches_onnxruntime(
        export_network(tmp_path, lambda net, x: net.b(net.a(x)[0].transpose(0, 1))[0].transpose(0, 1), **options)
    )


@pytest.mark.parametrize("spread", [lambda h, B: h.expand(-1, B, -1), lambda h, B: h.repeat(1, B, 1)])
def test_learned_state_with_dynamic_batch(tmp_path, spread):
    def forward(net, x):
        h = spread(net.h0, x.size(1))
        return net.a(x, (h, 2 * h))[0]

    assert_matches_onnxruntime(export_network(tmp_path, forward))


@pytest.mark.parametrize("dynamic", [True, False])
def test_constant_or_activated_initial_state(tmp_path, dynamic):
    def forward(net, x):
        return net.a(x, (net.h0.repeat(1, x.size(1), 1).tanh(), x.new_full((4, x.size(1), 40), 0.3)))[0]

    assert_matches_onnxruntime(export_network(tmp_path, forward, dynamic))
    assert_matches_onnxruntime(
        export_network(tmp_path, lambda net, x: net.a(x, (x.new_ones(4, 3, 40),) * 2)[0], dynamic)
    )


def test_rejects_unevaluable_stored_state(tmp_path):
    assert_rejected(
        export_network(tmp_path, lambda net, x: net.a(x, (net.h0.repeat(1, x.size(1), 1).erf(),) * 2)[0]), "Erf"
    )


def save_with_anonymous_initializers(model, path):
    for k, tensor in enumerate(model.graph.initializer):
        for node in model.graph.node:
            node.input[:] = [f"t{k}" if name == tensor.name else name for name in node.input]
        tensor.name = f"t{k}"
    onnx.save(model, path)
    return path


def run_unrolled(net, x):
    state = None
    for frame in x:
        state = net.cell(frame, state)
    return state


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("size", "forward", "examples"),
    [
        (
            6,
            lambda net, x, h, c: net.cell(x, (h, c)),
            [X[0], models.random_normal(3, 6), models.random_normal(3, 6, seed=1)],
        ),
        (5, lambda net, x, state: net.cell(x, (state[0], state[1])), [X[0], X[1:3]]),
        (5, run_unrolled, [X]),
    ],
)
def test_reads_decomposed_cell(tmp_path, size, forward, examples, bias):
    model, expected = export_cell(tmp_path, size, forward, *examples, bias=bias)
    assert_same_weights(pylstm.read(save_with_anonymous_initializers(model, tmp_path / "m.onnx")), expected)


STATE_MODIFICATIONS = {
    "clamp": lambda h, c: (h, c.clamp(-0.1, 0.1)),
    "scale": lambda h, c: (h / 2, c),
    "mask": lambda h, c: (h * (h > 0), c * (h > 0)),
    "swap": lambda h, c: (c, h),
    "reset": lambda h, c: (h, c.new_zeros(3, 6)),
    "reorder": lambda h, c: (h.flip(0), c.flip(0)),
}


@pytest.mark.parametrize("change", STATE_MODIFICATIONS)
@pytest.mark.parametrize("T", [2, 4])
def test_rejects_state_modified_between_steps(tmp_path, change, T):
    def forward(net, x):
        state = net.cell(x[0])
        for t in range(1, T):
            state = net.cell(x[t], STATE_MODIFICATIONS[change](*state) if t == T // 2 else state)
        return state

    export_cell(tmp_path, 6, forward, X)
    assert_rejected(tmp_path / "cell.onnx", "changes the state")


@pytest.mark.parametrize("change", ["clamp", "scale", "mask"])
def test_rejects_state_modified_around_single_step(tmp_path, change):
    for forward in (
        lambda net, x, h, c: net.cell(x, STATE_MODIFICATIONS[change](h, c)),
        lambda net, x, h, c: STATE_MODIFICATIONS[change](*net.cell(x, (h, c))),
    ):
        export_cell(tmp_path, 6, forward, X[0], models.random_normal(3, 6), models.random_normal(3, 6, seed=1))
        assert_rejected(tmp_path / "cell.onnx", "changes the state")


@pytest.mark.parametrize("variant", ["standard", "stored_state", "clamped_c", "scaled_h"])
def test_cell_in_scripted_loop(variant):
    """Stored files, because current torch has no `torch.jit.script`."""
    path = GOLDEN / "scripted_loops" / f"{variant}.onnx"
    if variant in ("clamped_c", "scaled_h"):
        assert_rejected(path, "changes the state")
    else:
        assert_matches_onnxruntime(path)


@pytest.mark.parametrize("domain", ["", "custom"])
@pytest.mark.parametrize("op_type", ["CudnnRNN", "CudnnRNNV3", "BlockLSTM", "GRUBlockCell"])
def test_reports_unconverted_tensorflow_operator(write_graph, op_type, domain):
    path = write_graph(make_node(op_type, ["x", "W"], ["y"], "recurrent", domain=domain))
    assert_rejected(path, f"'recurrent' is a {op_type} node .* Read the Keras file")


@pytest.mark.parametrize("between", ["Identity", "Relu"])
def test_cell_in_scan_body(write_graph, between):
    step = [make_lstm_node("frame", "W", "R", "B", "", "h", "c", out="out"), make_node(between, ["new"], ["next"])]
    step[0].output.append("new")
    body = helper.make_graph(
        step, "body", map(make_value_info, ("h", "c", "frame")), map(make_value_info, ("out_h", "next", "out"))
    )
    scan = make_node("Scan", ["zeros", "zeros", "frames"], ["H", "C", "y"], body=body, num_scan_inputs=1)
    path = write_graph(make_node("Unsqueeze", ["x", "k"], ["frames"]), scan, k=[1], zeros=np.zeros((1, 3, 6), "f"))
    assert_matches_onnxruntime(path) if between == "Identity" else assert_rejected(path, "changes the state")


def test_state_output_plus_zero_times_input(tmp_path):
    def forward(net, x, h, c, rate):
        return [part + (rate * 0).float() for part in net.cell(x, (h, c))]

    _, expected = export_cell(tmp_path, 6, forward, X[0], *models.random_normal(2, 3, 6), np.array(16000))
    assert_same_weights(pylstm.read(tmp_path / "cell.onnx"), expected)


def test_unrolled_cell_with_two_sequences(tmp_path):
    _, expected = export_cell(tmp_path, 6, lambda net, x: run_unrolled(net, x)[0] * run_unrolled(net, -x)[0], X)
    assert_same_weights(pylstm.read(tmp_path / "cell.onnx"), expected)


def test_unrolled_cell_keeps_stored_state(tmp_path):
    def forward(net, x):
        state = tuple(x.new_tensor(models.random_normal(6, seed=k)).expand(x.size(1), 6) for k in (1, 2))
        for frame in x:
            state = net.cell(frame, state)
        return state

    export_cell(tmp_path, 6, forward, X)
    assert_close(
        pylstm.load(tmp_path / "cell.onnx")(X, time_major=True)[0][-1], run_onnxruntime(tmp_path / "cell.onnx")
    )


@pytest.mark.parametrize("h", [0, 1])
def test_initial_state_folded_into_first_step(tmp_path, h):
    def forward(net, x):
        return net.cell(x[1], net.cell(x[0], (x.new_tensor(np.full((3, 6), h)), x.new_tensor(np.zeros((3, 6))))))

    model, expected = export_cell(tmp_path, 6, forward, X)
    cell, first = expected.cells[0], next(node for node in model.graph.node if node.op_type == "Gemm")
    product = np.full((3, 6), h, "f") @ cell.R.T + cell.recurrent_bias
    first.CopyFrom(make_node("Constant", [], first.output, value=numpy_helper.from_array(product)))
    onnx.save(model, path := tmp_path / "folded.onnx")
    assert_rejected(path, "folded a nonzero initial state") if h else assert_same_weights(pylstm.read(path), expected)


def test_rejects_ambiguous_decomposed_cell(tmp_path):
    model, expected = export_cell(tmp_path, 5, lambda net, x, h, c: net.cell(x, (h, c)), *X[:3])
    assert_same_weights(pylstm.read(tmp_path / "cell.onnx"), expected)
    assert_rejected(save_with_anonymous_initializers(model, tmp_path / "m.onnx"), "which of its two inputs is h")
    next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "HardSigmoid"
    assert_rejected(save_with_anonymous_initializers(model, tmp_path / "m.onnx"), "a decomposed LSTM cell")


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation(tmp_path, per_channel):
    from onnxruntime.quantization import quantize_dynamic

    (original := models.make_model(5, 8, 2, "both")).save(tmp_path / "float.onnx")
    quantize_dynamic(
        tmp_path / "float.onnx", path := tmp_path / "int8.onnx", per_channel=per_channel, reduce_range=True
    )
    weights = pylstm.read(path)
    assert "dequantised" in weights.assumptions["weights"]
    assert_close([cell.W for cell in weights.cells], [cell.W for cell in original.cells], 0.02)
    assert_matches_onnxruntime(path, 0.02)


def test_rejects_external_data_outside_model_directory(tmp_path):
    directory = copy_case("onnx_reverse_external_nobias", tmp_path)
    os.replace(directory / "model.onnx.data", tmp_path / "secret")
    assert_rejected(directory / "model.onnx", "'model.onnx.data', which is missing")
    (directory / "link").symlink_to(tmp_path / "secret")
    model = onnx.load(directory / "model.onnx", load_external_data=False)
    for location in ("../secret", str(tmp_path / "secret"), "link"):
        for entry in (entry for t in model.graph.initializer for entry in t.external_data if entry.key == "location"):
            entry.value = location
        (directory / "model.onnx").write_bytes(model.SerializeToString())
        assert_rejected(directory / "model.onnx", "outside its directory")


def test_external_data_in_symlinked_cache(tmp_path):
    blobs, snapshot = copy_case("onnx_reverse_external_nobias", tmp_path), tmp_path / "snapshot"
    snapshot.mkdir()
    for k, name in enumerate(("model.onnx", "model.onnx.data")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(k)))
    assert pylstm.read(snapshot / "model.onnx").cells[0].reverse
