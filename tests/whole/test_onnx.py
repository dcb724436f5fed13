"""`Model.save`: every operation through ONNX Runtime, against pylstm's own result in float64."""

import numpy as np
import onnx
import pytest

import pylstm
from pylstm.models.builder import GraphBuilder, mark_token_inputs
from pylstm.models.graph import InputSpec
from pylstm.models.model import Model
from pylstm.models.operations import elementwise
from pylstm.models.operations.activations import NON_CELL_FUNCTIONS
from pylstm.models.operations.attention import Attention
from pylstm.models.operations.linear import Dot, Embedding
from pylstm.models.operations.recurrence import Recurrence
from pylstm.models.operations.shapes import FULL_SLICE, Concatenate, Pad, Reduce, Repeat, Reshape, Slice, Transpose
from pylstm.models.operations.windows import Convolution, Pooling, Window
from pylstm.models.time_distributed import TimeDistributed
from tests import models
from tests.compare import assert_close
from tests.whole.cases import check_onnx
from tests.whole.graphs import make_dense
from tests.whole.test_saved import load_case

ort = pytest.importorskip("onnxruntime")
RNG = np.random.default_rng(0)
TOLERANCE = 2e-5


def sample_normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def sample_mask(*shape):
    """The first sample has every step masked."""
    return (RNG.random(shape) < 0.7) & (np.arange(shape[0]) > 0).reshape(-1, *[1] * (len(shape) - 1))


def build_graph(add_nodes, specs):
    """`add_nodes(builder, *inputs)` returns the output tensors."""
    builder = GraphBuilder(specs)
    outputs = {f"output_{index}": tensor for index, tensor in enumerate(add_nodes(builder, *builder.inputs))}
    return mark_token_inputs(builder.build_graph(outputs, output_structure=list(range(len(outputs)))))


def build_model(add_nodes, arrays, is_dynamic=False):
    specs = [
        InputSpec(f"input_{index}", (None, *x.shape[2:]) if is_dynamic and x.ndim > 2 else x.shape[1:], x.dtype.name)
        for index, x in enumerate(arrays)
    ]
    return Model(build_graph(add_nodes, specs), precision="float64")


def open_export(model, path, **options):
    model.save(path, **options)
    onnx.checker.check_model(path, full_check=True)
    session_options = ort.SessionOptions()
    session_options.intra_op_num_threads = 1
    return ort.InferenceSession(path, session_options)


def run_session(session, arrays):
    return session.run(None, {value.name: x for value, x in zip(session.get_inputs(), arrays, strict=True)})


def get_op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.fixture(params=[False, True], ids=["static", "dynamic"])
def check_export(request, tmp_path):
    """Compare a graph, or a single operation, with its export. The time axes are static or dynamic."""

    def compare_outputs(operation, *arrays):
        add_nodes = operation if callable(operation) else lambda builder, *inputs: builder.add_node(operation, *inputs)
        model = build_model(add_nodes, arrays, request.param)
        actual = run_session(open_export(model, tmp_path / "m.onnx"), arrays)
        for y, expected in zip(actual, model.predict_flat(arrays), strict=True):
            assert y.shape == expected.shape
            np.testing.assert_allclose(y, expected, TOLERANCE, TOLERANCE)
        return tmp_path / "m.onnx"

    return compare_outputs


def make_convolution(windows, input_size=4, output_size=4):
    kernel = sample_normal(*(window.size for window in windows), input_size, output_size) / 4
    return Convolution("conv", windows, kernel, sample_normal(output_size))


def make_recurrence(input_size=4, layer_count=1, direction="forward", cell_options=None, **options):
    layers = models.make_model(input_size, 4, layer_count, direction, **cell_options or {}).layers
    return Recurrence("recurrent", layers, **{"returns_sequences": True} | options)


def make_chain(*operations):
    def add_nodes(builder, x):
        for operation in operations:
            (x,) = builder.add_node(operation, x)
        return [x]

    return add_nodes


@pytest.mark.parametrize(
    "operation",
    [
        Concatenate("layer", 1),
        Pad("layer", 2, 1),
        Repeat("layer", 1, 3),
        Repeat("layer", 2, 2),
        Reshape("layer", (-1, 2)),
        Transpose("layer", (2, 1)),
        Slice("layer", (-1, FULL_SLICE)),
        Slice("layer", (None, (1, -1, None), None, 2)),
        Slice("layer", ((None, None, -1), (3, 0, -2))),
        Slice("layer", ((-9, 99, 2), FULL_SLICE, None)),
        elementwise.Softmax("layer", (1,)),
        elementwise.Softmax("layer", (1, 2), log=True),
        elementwise.Standardize("layer", (2,), 1e-3),
        elementwise.Standardize("layer", (1, 2), 1e-3, center=False),
        elementwise.Rescale("layer", *sample_normal(3, 1, 4)),
        elementwise.PReLU("layer", sample_normal(1, 4)),
        *(Reduce("layer", function, axes) for function in ("sum", "mean", "max", "min") for axes in [(1,), (1, 2)]),
    ],
    ids=lambda operation: type(operation).__name__,
)
def test_single_input_operation(check_export, operation):
    check_export(operation, sample_normal(3, 5, 4))


def test_activations(check_export):
    def add_nodes(builder, x):
        transposed = builder.add_real(Transpose("layer", (1, 3, 2)), x)
        return [builder.add_real(elementwise.Activation("layer", name), transposed) for name in NON_CELL_FUNCTIONS]

    check_export(add_nodes, 2 * sample_normal(3, 5, 4, 3))


def test_elementwise_functions(check_export):
    def add_nodes(builder, a, b):
        functions = elementwise.ELEMENTWISE_FUNCTIONS
        arities = {name: function.__code__.co_argcount - 1 for name, function in functions.items()}
        positive, rounded = builder.add_elementwise("layer", "abs", a), builder.add_elementwise("layer", "trunc", a)
        outputs = [
            builder.add_elementwise(
                "layer", name, *[positive if name in ("sqrt", "log", "power") else rounded, b, 0.5][:arity]
            )
            for name, arity in arities.items()
        ]
        return [*outputs, builder.add_elementwise("layer", "subtract", sample_normal(1, 4), a)]

    check_export(add_nodes, 2 * sample_normal(3, 5, 4), np.round(sample_normal(3, 5, 1)))


def test_rearranged_masks(check_export):
    operations = (
        Pad("layer", 1, 1),
        Repeat("layer", 1, 2),
        Slice("layer", ((1, None, None), 0)),
        Reshape("layer", (-1,)),
    )
    reductions = Reduce("layer", "any", (2,)), Reduce("layer", "all", (1,), keepdims=True)
    check_export(
        lambda builder, mask: [builder.add_rearrangement(operation, mask) for operation in operations + reductions],
        sample_mask(3, 5, 2),
    )


@pytest.mark.parametrize("function", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axes", [(1,), (1, 2)])
def test_masked_reduction(check_export, function, axes):
    check_export(Reduce("layer", function, axes), sample_normal(3, 5, 4), np.arange(5) < np.array([[1], [3], [5]]))


@pytest.mark.parametrize(
    ("left", "right", "axes"),
    [
        ((4,), (4,), (1, 1)),
        ((4,), (5, 4), (1, 2)),
        ((4, 5), (4,), (1, 1)),
        ((5, 4), (6, 4), (2, 2)),
        ((4, 5), (4, 6), (1, 1)),
        ((5, 4, 2), (6, 2, 4), (2, 3)),
        ((4,), (6, 4, 2), (1, 2)),
    ],
)
def test_dot(check_export, left, right, axes):
    check_export(Dot("dot", axes), sample_normal(3, *left), sample_normal(3, *right))


@pytest.mark.parametrize("head_count", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.5},
        {"scale": 0.7, "is_additive": True},
        {"is_causal": True},
        {"window": 2, "mask_mode": "replace"},
        {"mask_kinds": ("query", "key", "pair")},
        {"mask_kinds": ("key",), "mask_mode": "replace"},
        {"mask_kinds": ("key",), "mask_mode": "subtract", "is_causal": True},
    ],
)
def test_attention(check_export, options, head_count):
    options = dict(options, head_count=head_count, returns_weights=True)
    if options.pop("is_additive", False):
        options["additive_weights"] = sample_normal(4 // head_count)
    mask_shapes = {"query": (5,), "key": (6,), "pair": (5, 6)}
    masks = [sample_mask(3, *mask_shapes[kind]) for kind in options.get("mask_kinds", ())]
    query, key, value = sample_normal(3, 5, 4), sample_normal(3, 6, 4), sample_normal(3, 6, 8)
    check_export(Attention("attention", **options), query, key, value, *masks)


@pytest.mark.parametrize(
    "windows",
    [
        (Window(3, 1, "causal", 2),),
        (Window(4, 2, "same"),),
        (Window(2, 2, "valid"), Window(3, 1, "valid")),
        (Window(3, 2, "same"), Window(2, 2, "same")),
        (Window(2, 1, "same"), Window(2, 3, "same")),
    ],
)
def test_convolution_and_pooling(check_export, windows):
    x = sample_normal(2, *(8, 5)[: len(windows)], 4)
    check_export(make_convolution(windows), x)
    for is_average in (False, True) if windows[0].dilation == 1 else ():
        check_export(Pooling("pool", windows, is_average), x)


def test_time_distributed(check_export):
    windows = (Window(2, 1, "valid"),) * 2
    frame_nodes = make_chain(make_convolution(windows), Pooling("pool", windows, False), Reshape("flatten", (-1,)))
    frames = TimeDistributed("frames", build_graph(frame_nodes, [InputSpec("x", (4, 3, 4))]))
    head = TimeDistributed("head", build_graph(make_chain(make_dense(4, 2)), [InputSpec("x", (4,))]))
    check_export(make_chain(frames, make_recurrence(8), head), sample_normal(2, 5, 4, 3, 4))


@pytest.mark.parametrize("returns_sequences", [False, True])
@pytest.mark.parametrize(
    ("direction", "merge"), [("forward", "concat"), ("reverse", "concat"), ("both", "concat"), ("both", "ave")]
)
@pytest.mark.parametrize("kind", list(pylstm.kind.Kind))
def test_recurrence_with_state_tensors(check_export, kind, direction, merge, returns_sequences):
    options = {"returns_sequences": returns_sequences, "takes_state": True, "returns_state": True}
    operation = make_recurrence(4, 2, direction, {"kind": kind, "merge": merge}, **options)
    path = check_export(operation, sample_normal(3, 5, 4), *(sample_normal(3, *s) for s in operation.state_shapes))
    assert get_op_types(path).count(kind.name) == 2


@pytest.mark.parametrize("activation", ["identity", "relu", "softsign", "hard_sigmoid_0.2"])
@pytest.mark.parametrize("direction", ["forward", "both"])
def test_simple_rnn_activation(check_export, direction, activation):
    operation = make_recurrence(4, 1, direction, {"kind": "rnn", "activation": activation}, returns_sequences=False)
    check_export(operation, sample_normal(3, 5, 4))


def test_unsupported_cell_error_suggests_load_model(tmp_path):
    model = build_model(make_chain(make_recurrence(cell_options={"activation": "selu"})), [sample_normal(1, 5, 4)])
    with pytest.raises(pylstm.FormatError, match=r"no selu activation\. pylstm\.load_model runs it"):
        model.save(tmp_path / "m.onnx")


def test_consecutive_layers_share_their_transposes(check_export):
    relu, windows = elementwise.Activation("relu", "relu", (0, 0)), (Window(2, 1, "valid"),)
    operations = make_convolution(windows), relu, Pooling("pool", windows, False), make_recurrence(), make_dense(4, 4)
    path = check_export(make_chain(*operations, relu, make_recurrence(returns_sequences=False)), sample_normal(3, 6, 4))
    assert get_op_types(path).count("Transpose") == 2


def test_shared_weights_are_stored_once(check_export):
    embedding = Embedding("embedding", sample_normal(500, 40))
    token_ids = RNG.integers(500, size=(3, 5), dtype=np.int32), RNG.integers(500, size=(3, 2)).astype(np.float32)
    path = check_export(lambda builder, *inputs: [builder.add_node(embedding, x)[0] for x in inputs], *token_ids)
    assert path.stat().st_size < 1.1 * embedding.table.nbytes


@pytest.mark.parametrize(
    "name", ["attention", "encoder_decoder", "several_inputs", "state_outputs", "time_distributed_conv2d"]
)
def test_saved_model_matches_keras(tmp_path, name):
    check_onnx(*load_case(name), tmp_path / "m.onnx")


def test_rejects_text_input(tmp_path):
    with pytest.raises(pylstm.FormatError, match="TextVectorization"):
        load_case("text_vectorization")[0].save(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_names_are_distinct(tmp_path):
    builder = GraphBuilder([InputSpec("constant_0", (4,)), InputSpec("y", (4,))])
    y = builder.add_real(make_dense(4, 2), builder.inputs[0])
    model = Model(builder.build_graph({"matmul_0_out0": y, "y": builder.inputs[1], "copy": y}))
    session, arrays = open_export(model, tmp_path / "m.onnx"), list(sample_normal(2, 3, 4))
    assert [value.name for value in session.get_inputs()] == ["constant_0", "y"]
    assert [value.name for value in session.get_outputs()] == ["matmul_0_out0", "y_", "copy"]
    assert_close(run_session(session, arrays), model.predict_flat(arrays))


@pytest.mark.parametrize("is_stateful", [False, True])
def test_export_with_state_streams_single_frames(tmp_path, is_stateful):
    x = sample_normal(2, 6, 4)
    layers = (
        make_recurrence(is_stateful=is_stateful),
        make_recurrence(4, 2, cell_options={"kind": "gru"}, is_stateful=is_stateful),
    )
    model = build_model(make_chain(*layers, make_dense(4, 2)), [x])
    session = open_export(model, tmp_path / "m.onnx", state=True)
    assert [value.name for value in session.get_inputs()] == ["x", "h0_0", "c0_0", "h0_1", "h0_2"]
    assert [value.name for value in session.get_outputs()] == ["y", "h_0", "c_0", "h_1", "h_2"]
    state, outputs = np.zeros((4, 1, 2, 4), np.float32), []
    for chunk in np.split(x, [1, 2, 5], axis=1):
        y, *state = run_session(session, [chunk, *state])
        outputs.append(y)
    assert_close(np.concatenate(outputs, axis=1), model.call_flat([x], None)[0][0], TOLERANCE)


def test_export_with_state_keeps_required_step_count(tmp_path):
    operations = make_recurrence(direction="both", is_stateful=True), Reshape("flatten", (-1,)), make_dense(48, 2)
    model = build_model(make_chain(*operations), [x := sample_normal(2, 6, 4)])
    session = open_export(model, tmp_path / "m.onnx", state=True)
    assert session.get_inputs()[0].shape == ["B", 6, 4]
    _, *state = run_session(session, [x, *np.zeros((4, 1, 2, 4), np.float32)])
    expected, _ = model.call_flat([x], model.call_flat([x], None)[1])
    assert_close(run_session(session, [x, *state])[0], expected[0], TOLERANCE)


def test_float64_model_requires_explicit_float32(tmp_path):
    builder = GraphBuilder([InputSpec("x", (4,), "float64")], "float64")
    model = Model(builder.build_graph({"y": builder.add_real(make_dense(4, 2), builder.inputs[0])}))
    with pytest.raises(pylstm.FormatError, match="precision='float32'"):
        model.save(tmp_path / "m.onnx")
    session, x = open_export(model.with_settings(precision="float32"), tmp_path / "m.onnx"), RNG.random((3, 4))
    assert_close(run_session(session, [x])[0], model.predict(x), TOLERANCE)
