"""What a graph does around its recurrent nodes: flips in time, initial states, repeated calls and other layers."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import pylstm
from tests import models
from tests.compare import assert_close
from tests.deep import exports
from tests.formats.common import GOLDEN, assert_rejected, get_entry_names
from tests.formats.onnx_common import R, X, export_cell, make_graph_writer, make_lstm_node, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")
FLIP = {"last": [-1], "end": [-(2**62)], "time": [0], "k": [1]}


@pytest.fixture
def write_graph(tmp_path):
    return make_graph_writer(tmp_path)


def make_flip_node(x, y, axis="time"):
    return make_node("Slice", [x, "last", "end", axis, "last"], [y], y)


def make_layer_nodes(x, y, *weights, **attributes):
    return [make_lstm_node(x, *weights, out=f"{y}_raw", **attributes), make_node("Squeeze", [f"{y}_raw", "k"], [y])]


@pytest.mark.parametrize("directions", [("forward", "forward"), ("reverse", "forward"), ("reverse", "reverse")])
@pytest.mark.parametrize("flips", range(8))
def test_time_reversals_become_directions_or_are_reported(write_graph, flips, directions):
    before, between, after = (
        make_flip_node(x, y) if flips >> k & 1 else make_node("Identity", [x], [y])
        for k, (x, y) in enumerate(["xa", "bc", "dy"])
    )
    lower, upper = (
        make_layer_nodes("a", "b", "W", "R", direction=directions[0]),
        make_layer_nodes("c", "d", "R", "R", direction=directions[1]),
    )
    path = write_graph(before, *lower, between, *upper, after, **FLIP)
    y = X
    for entry in pylstm.inspect(path):
        y = y[::-1] if "flip" in entry.unconfirmed else y
        y = pylstm.load(path, name=entry.name, assume_defaults=True)(y, time_major=True)[0]
    assert_close(y[::-1] if "y (Slice)" in entry.outside else y, run_onnxruntime(path))


def test_reversed_input_of_bidirectional_layer_needs_confirmation(write_graph):
    both = {
        name: np.concatenate([array, -array]) for name, array in {"W2": models.random_normal(1, 24, 5), "R2": R}.items()
    }
    path = write_graph(
        make_flip_node("x", "a"), make_lstm_node("a", "W2", "R2", direction="bidirectional"), **FLIP, **both
    )
    assert_rejected(path, "the caller reverses x in time")
    assert pylstm.inspect(path)[0].outside == ("a (Slice)",)


def test_time_reversal_shared_by_two_layers(write_graph):
    path = write_graph(
        make_flip_node("x", "a"), make_lstm_node("a", "W", "R"), make_lstm_node("a", "W", "R", "B", out="z"), **FLIP
    )
    assert [entry.options for entry in pylstm.inspect(path)] == [{"reverse": True, "flip_output": True}] * 2


def test_differing_lengths_inputs_split_stack(write_graph):
    lengths = make_node("ArgMax", ["x"], ["n"])
    assert (
        len(
            get_entry_names(
                write_graph(
                    lengths, *make_layer_nodes("x", "a", "W", "R", "B", "n"), make_lstm_node("a", "R", "R"), k=[1]
                )
            )
        )
        == 2
    )


def test_batch_axis_reversal_is_outside_node(write_graph):
    (entry,) = pylstm.inspect(write_graph(make_flip_node("x", "a", "k"), *make_layer_nodes("a", "y", "W", "R"), **FLIP))
    assert (entry.options, entry.outside) == ({}, ("a (Slice)",))


@pytest.mark.parametrize(("to", "stacked"), [(TensorProto.FLOAT16, False), (TensorProto.DOUBLE, True)])
def test_lossy_cast_splits_stack(write_graph, to, stacked):
    casts = make_node("Cast", ["b"], ["c"], to=to), make_node("Cast", ["c"], ["d"], to=TensorProto.FLOAT)
    assert (
        len(
            get_entry_names(
                write_graph(*make_layer_nodes("x", "b", "W", "R"), *casts, make_lstm_node("d", "R", "R"), k=[1])
            )
        )
        == 2 - stacked
    )


@pytest.mark.parametrize(
    "nodes",
    [
        [make_node("RandomNormal", [], ["s"], shape=[1, 3, 6])],
        [make_node("MatMul", ["x", "M"], ["p"]), make_node("ReduceMax", ["p", "time"], ["s"])],
        [make_node("ArgMax", ["x"], ["p"]), make_node("Gather", ["R", "p"], ["s"])],
        [make_lstm_node("x", "W", "R", out="encoder"), make_node("Identity", ["encoder_h"], ["s"])],
    ],
)
def test_computed_initial_state_needs_confirmation(write_graph, nodes):
    path = write_graph(*nodes, make_lstm_node("x", "W", "R", "B", "", "s"), M=models.random_normal(5, 6), time=[0])
    assert_rejected(path, "the caller passes the initial state", name="y")
    assert pylstm.read(path, name="y", assume_defaults=True).cells[0].initial_h is None


def test_shared_weights_are_one_entry(write_graph):
    second = [make_node("Neg", ["x"], ["n"], "n"), make_lstm_node("n", "W", "copy", "B", out="z")]
    path = write_graph(make_lstm_node(out="a"), *second, make_node("Add", ["a", "z"], ["y"], "sum"), copy=R)
    (entry,) = pylstm.inspect(path)
    assert (entry.name, entry.outside, entry.unconfirmed) == ("a", ("n (Neg)", "sum (Add)"), ())
    second[1] = make_lstm_node("n", "W", "R", "B", "", "s", out="z")
    assert_rejected(
        write_graph(make_lstm_node(), *second, s=np.ones((1, 3, 6), "f")), "differs between the graph's uses"
    )


def test_written_model_has_no_outside_nodes(tmp_path):
    for options in ({}, {"lengths": True, "state": True}):
        models.make_model(5, 6, 2, "both", initial_h=np.ones(6)).save(tmp_path / "m.onnx", **options)
        assert pylstm.inspect(tmp_path / "m.onnx")[0].outside == ()


def test_descending_steps_require_reverse_option(tmp_path):
    def forward(net, x):
        state = None
        for t in (3, 2, 1, 0):
            state = net.cell(x[t], state)
        return state

    export_cell(tmp_path, 6, forward, X)
    assert_rejected(path := tmp_path / "cell.onnx", "Pass reverse=True", assume_defaults=True)
    assert_close(pylstm.load(path, reverse=True)(X, time_major=True)[0][0], run_onnxruntime(path))


def test_reports_unsupported_decomposed_cells(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    assert_rejected(GOLDEN / "refused" / "keras_on_torch.onnx", "a decomposed LSTM cell.*the .keras file")
    export_cell(tmp_path, 6, lambda net, x, h, c: net.cell(x, (h, c)), X[0], *models.random_normal(2, 3, 6))
    quantize_dynamic(tmp_path / "cell.onnx", tmp_path / "int8.onnx")
    assert_rejected(tmp_path / "int8.onnx", "a quantised decomposed LSTM cell. Read the model from before")


def test_random_exports_match_or_are_refused():
    pytest.importorskip("torch")
    assert not exports.main("torchscript", 40)
