"""Which nodes the session replaces, and what it keeps of ONNX Runtime's behaviour."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import pylstm
from pylstm.engines.cpu import CpuEngine
from tests.compare import assert_close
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

FEED = {"x": make_frames(4, 2, 3)}


def test_weights_that_are_shared_computed_or_returned():
    text = """g (float[T,N,3] x, bool flag)
        => (float[T,N,5] z, float[T,N,3] x, float[1,40] B, float[T,N,3] g, int64[3] s)
    {
        one = Constant<value_ints=[1]>()
        g = com.microsoft.Gelu(x)
        s = Shape(g)
        list = SequenceConstruct(g, x)
        zero = Constant<value_int=0>()
        first = SequenceAt(list, zero)
        W1 = Neg(W)
        y = LSTM<hidden_size=5>(first, W1, R, B)
        a = Squeeze(y, one)
        "", h = LSTM<hidden_size=5>(x, W, R)
        y2 = LSTM<hidden_size=5>(a, W2, R2, B, "", h)
        count = SequenceLength(list)
        scale = Cast<to=1>(count)
        z = If<then_branch = t () => (float[T,N,5] u) { b = Squeeze(y2, one) u = Mul(b, scale) },
               else_branch = e () => (float[T,N,5] v) { v = Identity(a) }>(flag)
    }"""
    model = parse_model(text, make_weights() | make_weights(I=5, suffix="2"))
    for flag in (True, False):
        assert_sessions_match(model, {"x": make_frames(6, 2, 3), "flag": np.array(flag)}, replaced=3)
    nodes = list(model.graph.node)[::-1]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    assert_sessions_match(model, {"x": make_frames(6, 2, 3), "flag": np.array(True)}, replaced=3)


@pytest.mark.parametrize("dynamo", [False, True])
def test_model_exported_by_torch(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(9, 48), torch.nn.Linear(96, 4)
            self.rnn = torch.nn.LSTM(48, 48, 2, batch_first=True, bidirectional=True)

        def forward(self, tokens):
            y, (h, _) = self.rnn(self.embed(tokens))
            return self.head(y), h

    tokens = np.arange(6).reshape(2, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Tagger().eval(), (torch.tensor(tokens),), tmp_path / "m.onnx", input_names=["t"], dynamo=dynamo
        )
    assert_sessions_match(tmp_path / "m.onnx", {"t": tokens}, replaced=2)


def test_external_data_in_symlinked_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(
        parse_model(SIMPLE, make_weights()),
        blobs / "m.onnx",
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
    )
    for k, name in enumerate(("m.onnx", "m.data")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(k)))
    assert_sessions_match(snapshot / "m.onnx", FEED)


@pytest.mark.parametrize("ir_version", [3, 9])
def test_removes_unused_weights(capfd, ir_version):
    text = (
        SIMPLE.replace("x) =>", "x, float[1,20,3] W, float[1,20,5] R, float[1,40] B) =>") if ir_version < 4 else SIMPLE
    )
    tensors = {name: make_weights()[name] for name in "WRB"}
    model = parse_model(text.replace("{ y", "{ V = Neg(W) y").replace("(x, W", "(x, V"), tensors, ir_version)
    session = assert_sessions_match(model, FEED, options=make_options(log_severity_level=2))
    assert capfd.readouterr().err == "" and [value.name for value in session.get_inputs()] == ["x"]


@pytest.mark.parametrize("source", ["bytes", "file", "external"])
@pytest.mark.parametrize("has_options", [False, True])
def test_preserves_remaining_large_tensors(tmp_path, monkeypatch, source, has_options):
    monkeypatch.setattr("tempfile.tempdir", str(temporary := tmp_path / "temporary"))
    text = """g (float[T,N,3] x, bool flag) => (z) {
        y = LSTM<hidden_size=5>(x, W, R, B)
        a = MatMul(y, first)
        second = Constant<value = float[1] {0}>()
        b = Mul(a, second)
        z = If<then_branch = t () => (u) { u = Add(b, third) }, else_branch = e () => (v) { v = Add(b, last) }>(flag)
    }"""
    model, width = (
        parse_model(text, make_weights() | {"first": make_frames(5, 60_000), "last": make_frames(60_000, seed=1)}),
        60_000,
    )
    model.graph.node[2].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(make_frames(width, seed=2)))
    model.graph.node[4].attribute[0].g.initializer.append(
        onnx.helper.make_tensor("third", 1, [width], make_frames(width))
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=source == "external")
    if source != "bytes":  # which must stay off the disk
        temporary.mkdir()
    for flag in (True, False):
        feed, options = FEED | {"flag": np.array(flag)}, ort.SessionOptions() if has_options else None
        assert_sessions_match(model if source == "bytes" else tmp_path / "m.onnx", feed, options=options)
    assert not list(temporary.glob("*"))


@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
def test_killed_session_leaves_no_temporary_file(tmp_path, monkeypatch, is_external, has_options):
    """A file that has a name while ONNX Runtime opens the model would remain after SIGKILL."""
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    path, open_session, listings = save_large_model(tmp_path, is_external), ort.InferenceSession.__init__, []

    def list_files_and_open(*arguments, **keywords):
        listings.append(list(temporary.iterdir()))
        open_session(*arguments, **keywords)

    monkeypatch.setattr(ort.InferenceSession, "__init__", list_files_and_open)
    assert_sessions_match(path, FEED, options=ort.SessionOptions() if has_options else None)
    assert listings[-1] == [] and not list(temporary.iterdir())


def test_external_data_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert_sessions_match(save_large_model(tmp_path, is_external=True), FEED)


def save_large_model(directory, is_external=False):
    text = SIMPLE.replace("float[T,1,N,5] y", "z").replace("B) }", "B) z = MatMul(y, large) }")
    model = parse_model(text, make_weights() | {"large": make_frames(5, 60_000)})
    onnx.save(model, directory / "m.onnx", save_as_external_data=is_external)
    return directory / "m.onnx"


def test_large_model_runs_without_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert "absent" in assert_sessions_match(save_large_model(tmp_path), FEED, replaced=0).skipped["*"]


def test_session_interface_matches_onnxruntime(tmp_path):
    text = SIMPLE.replace("5] y)", "5] y, float[1,N,5] h)").replace("{ y =", "{ y, h =")
    onnx.save(parse_model(text, make_weights()), tmp_path / "m.onnx")
    session, reference = open_sessions(str(tmp_path / "m.onnx"))
    assert (session.replaced, session.skipped, session.calls) == (["y"], {}, {"y": 0})
    for describe in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_providers"):
        assert list(map(str, getattr(session, describe)())) == list(map(str, getattr(reference, describe)()))
    assert session._model_path == reference._model_path
    for names in (["h"], ["h", "y"], []):
        assert_close(session.run(names, FEED), reference.run(names, FEED))
    session.set_providers(["CPUExecutionProvider"])
    for x in (FEED["x"].tolist(), ort.OrtValue.ortvalue_from_numpy(FEED["x"]), np.asfortranarray(FEED["x"])):
        assert_close(session.run(None, {"x": x}), reference.run(None, FEED))
    assert session.calls == {"y": 3}


def test_infers_static_output_dimensions():
    session = assert_sessions_match(parse_model(SIMPLE.replace("float[T,1,N,5] y", "y"), make_weights()), FEED)
    assert session.get_outputs()[0].shape == [None, 1, None, 5]


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (["absent"], FEED),
        (None, {}),
        (None, FEED | {"extra": make_frames(1)}),
        (None, {"x": make_frames(5, 2, 3)}),
        (None, {"x": make_frames(4, 3)}),
        (None, {"x": FEED["x"].astype(float)}),
    ],
)
def test_invalid_input_raises_onnxruntime_error(names, feed):
    session, reference = open_sessions(parse_model(SIMPLE.replace("T,", "4,"), make_weights()))
    with pytest.raises(Exception) as expected:
        reference.run(names, feed)
    with pytest.raises(expected.type):
        session.run(names, feed)


@pytest.mark.parametrize("damage", ["absent", "empty", "cut", "layout", "data"])
def test_invalid_model_raises_onnxruntime_error(tmp_path, damage):
    model, path = (
        parse_model(SIMPLE.replace("=5>", f"=5, layout={int(damage == 'layout')}>"), make_weights()),
        tmp_path / "m.onnx",
    )
    onnx.save(model, path, save_as_external_data=damage == "data", size_threshold=0, location="m.data")
    if damage in ("empty", "cut"):
        path.write_bytes(path.read_bytes()[: 500 * (damage == "cut")])
    elif damage != "layout":
        (path if damage == "absent" else tmp_path / "m.data").unlink()
    with pytest.raises(Exception) as expected:
        ort.InferenceSession(path)
    with pytest.raises(expected.type):
        pylstm.onnx.InferenceSession(path)


def test_skips_overridden_weights():
    feed = FEED | {"W": -make_weights()["W"]}
    model = parse_model(SIMPLE.replace("x) =>", "x, float[1,20,3] W) =>"), make_weights())
    assert "also an input" in assert_sessions_match(model, feed, replaced=0).skipped["y"]

    model, value = parse_model(SIMPLE, make_weights()), ort.OrtValue.ortvalue_from_numpy(feed["W"])
    for name, replaced in (("W", 0), ("other", 1)):
        options = ort.SessionOptions()
        options.add_initializer(name, value)
        assert_sessions_match(model, FEED, replaced, options)

    options, stored = ort.SessionOptions(), model.graph.initializer[0]
    options.add_external_initializers(["W"], [value])
    onnx.external_data_helper.set_external_data(stored, "in memory")
    stored.ClearField("raw_data")
    assert "options supply" in assert_sessions_match(model, FEED, 0, options).skipped["y"]


@pytest.mark.parametrize("producer", ["Constant<value = float {1.0}>()", "Neg(one)"])
def test_options_that_supply_a_constant_or_a_folded_value(producer):
    model = parse_model(
        SIMPLE.replace("{", f"{{ k = {producer} V = Mul(W, k)").replace("x, W,", "x, V,"), make_weights()
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "one"))
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-2 * make_weights()["W"])
    options.add_initializer("V", value)
    assert "options supply" in assert_sessions_match(model, FEED, 0, options).skipped["y"]


@pytest.mark.parametrize(
    ("choice", "stored", "fed"),
    [
        ("Gather(both, k)", np.int64([0]), np.int64([1])),
        ("If<then_branch = t () => (u) { u = Neg(W) }, else_branch = e () => (v) { v = Abs(W) }>(k)", True, False),
    ],
)
def test_weights_that_are_chosen_by_an_overridable_initializer(choice, stored, fed):
    declared = "bool k" if stored is True else "int64[1] k"
    text = SIMPLE.replace("x) =>", f"x, {declared}) =>").replace("{", f"{{ V = {choice}").replace("x, W,", "x, V,")
    model = parse_model(text, make_weights() | {"both": make_weights(D=2)["W"], "k": np.array(stored)})
    assert "also an input" in assert_sessions_match(model, FEED | {"k": np.array(fed)}, replaced=0).skipped["y"]


def test_options_that_supply_weights_which_a_loop_passes_on():
    text = """g (float[T,N,3] x) => (y) {
        last, y = Loop<body = b (int64 i, bool go, float[1,20,3] V) => (bool on, float[1,20,3] U, float[T,1,N,5] u) {
            on = Identity(go) U = Identity(V) u = LSTM<hidden_size=5>(x, V, R) }>(two, yes, W) }"""
    model = parse_model(text, make_weights() | {"two": np.array(2), "yes": np.array(True)})
    assert_sessions_match(model, FEED, calls=2)
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-make_weights()["W"])
    options.add_initializer("W", value)
    assert "options supply" in assert_sessions_match(model, FEED, 0, options).skipped["u"]


@pytest.mark.parametrize("supplied", ["in memory", "in a directory"])
@pytest.mark.parametrize(("external", "width"), [("W", 4), ("last", 4), ("last", 60_000), (None, 60_000)])
def test_options_that_supply_external_data(tmp_path, supplied, external, width):
    text = SIMPLE.replace("float[T,1,N,5] y", "z").replace("B) }", "B) z = MatMul(y, last) }")
    for sign in (1, -1):
        model = parse_model(
            text, {name: sign * t for name, t in (make_weights() | {"last": make_frames(5, width)}).items()}
        )
        for tensor in model.graph.initializer:
            if tensor.name == external:
                onnx.external_data_helper.set_external_data(tensor, "data")
        (directory := tmp_path / str(sign)).mkdir()
        onnx.save(model, directory / "m.onnx")
    options, other = ort.SessionOptions(), np.fromfile(directory / ("data" if external else "m.onnx"), np.uint8)
    if supplied == "in a directory":
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(directory))
    else:
        options.add_external_initializers_from_files_in_memory(["data"], [other], [other.size])
    session, reference = open_sessions(tmp_path / "1" / "m.onnx", options)
    assert_close(session.run(None, FEED), reference.run(None, FEED))
    assert external or session.calls == {"y": 1}


def test_options_are_reusable_across_sessions(tmp_path):
    options = ort.SessionOptions()
    for k in range(2):
        (directory := tmp_path / str(k)).mkdir()
        model = parse_model(
            SIMPLE.replace("{ y =", "{ u =").replace("B) }", "B) y = Add(u, k) }"),
            make_weights() | {"k": make_frames(5, seed=k)},
        )
        assert_sessions_match(model, FEED, options=options)
        onnx.save(model, directory / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
        assert_sessions_match(directory / "m.onnx", FEED, options=options)


def test_each_call_of_a_function_has_its_own_weights_and_attributes():
    text = """g (float[T,N,3] x) => (y, z) { y = own.f(x, W, R) z = own.f<bound=0.1>(x, W2, R) }
        <domain: "own", opset_import: ["" : 17]>
        f <bound: float = 0.3> (a, b, c) => (d) { d = LSTM<hidden_size=5, clip: float = @bound>(a, b, c) }"""
    tensors = make_weights() | {"W2": -make_weights()["W"]}
    assert_sessions_match(
        parse_model(text.replace(": float = 0.3", "").replace("own.f(", "own.f<bound=0.3>("), tensors), FEED, replaced=2
    )
    assert_sessions_match(parse_model(text, tensors), FEED, replaced=2)

    passed_on = (
        text.replace("own.f(", "own.e(").replace("own.f<bound", "own.e<limit")
        + """
        <domain: "own", opset_import: ["" : 17, "own" : 1]>
        e <limit: float = 0.2> (a, b, c) => (d) { d = own.f<bound: float = @limit>(a, b, c) }"""
    )
    assert_sessions_match(parse_model(passed_on, tensors), FEED, replaced=2)
    stays = assert_sessions_match(parse_model(passed_on.replace(": float = 0.2", ""), tensors), FEED, replaced=0)
    assert ["function" in reason for reason in stays.skipped.values()] == [True, True]


def test_nodes_with_the_same_weights_and_attributes_are_packed_once(monkeypatch):
    text = """g (float[T,N,3] x) => (a, b, c, d) {
        a, h = LSTM<hidden_size=5>(x, W, R, B)
        b = LSTM<hidden_size=5>(x, W, R, B, "", h)
        c = LSTM<hidden_size=5, clip=0.1>(x, W, R, B)
        d = LSTM<hidden_size=5>(x, W, R) }"""
    packed, pack = [], CpuEngine.pack_layers
    monkeypatch.setattr(CpuEngine, "pack_layers", lambda *given, **named: packed.append(1) or pack(*given, **named))
    assert (
        assert_sessions_match(parse_model(text, make_weights()), FEED, replaced=4).calls == dict.fromkeys("abcd", 1)
        and len(packed) == 3
    )


def test_branches_that_use_one_name_for_different_weights():
    text = """g (float[T,N,3] x, bool flag) => (y) {
        y = If<then_branch = t () => (u) { V = Neg(W) u = LSTM<hidden_size=5>(x, V, R) },
               else_branch = e () => (u) { V = Abs(W) u = LSTM<hidden_size=5>(x, V, R) }>(flag) }"""
    for flag in (True, False):
        session = assert_sessions_match(
            parse_model(text, make_weights()), FEED | {"flag": np.array(flag)}, replaced=2, calls=1
        )
        assert session.calls == {"u": flag, "u'": not flag}


def test_weights_that_are_stored_in_float16_and_cast():
    text = SIMPLE.replace("{ y", "{ V = Cast<to=1>(W) S = Cast<to=1>(R) y").replace("W, R, B", "V, S")
    assert_sessions_match(parse_model(text, {name: make_weights()[name].astype("f2") for name in "WR"}), FEED)


@pytest.mark.parametrize(
    ("text", "tensors", "reason"),
    [
        (
            SIMPLE.replace("{", "{ m = ReduceMean(x) V = Mul(W, m)").replace("x, W,", "x, V,"),
            make_weights(),
            "run-time",
        ),
        (SIMPLE.replace("(x, W", "(k, W"), make_weights() | {"k": FEED["x"]}, "no input"),
        (SIMPLE.replace("float", "float16"), {name: t.astype("f2") for name, t in make_weights().items()}, "float16"),
        (SIMPLE.replace("=5>", '=5, activations=["Sigmoid", "Affine", "Tanh"]>'), make_weights(), "Affine needs"),
        (SIMPLE.replace("LSTM", "RNN"), make_weights(gates=1), "RNN"),
    ],
)
def test_reports_skipped_nodes(text, tensors, reason):
    session = assert_sessions_match(parse_model(text, tensors), {"x": FEED["x"].astype(tensors["W"].dtype)}, replaced=0)
    assert session.skipped.keys() == {"y"} and reason in session.skipped["y"] and session.calls == {}


@pytest.mark.parametrize("cell", ["LSTMCell", "GRUCell"])
def test_reports_decomposed_cell(tmp_path, cell):
    torch = pytest.importorskip("torch")
    x, h = torch.randn(2, 3), torch.randn(2, 5)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = (x, (h, h + 1) if cell == "LSTMCell" else h)
        torch.onnx.export(getattr(torch.nn, cell)(3, 5), arguments, tmp_path / "m.onnx", dynamo=False)
    session = pylstm.onnx.InferenceSession(tmp_path / "m.onnx")
    assert not session.replaced and ["decomposed" in reason for reason in session.skipped.values()] == [True]


def test_profile_lists_custom_operator(tmp_path):
    options = make_options(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    session = pylstm.onnx.InferenceSession(parse_model(SIMPLE, make_weights()).SerializeToString(), options)
    session.run(None, FEED)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert "Recurrent" in {event["args"].get("op_name") for event in events} and len(list(tmp_path.iterdir())) == 1


def test_skips_session_that_saves_optimized_model(tmp_path):
    options = make_options(optimized_model_filepath=str(tmp_path / "m.ort"))
    assert "saves its" in assert_sessions_match(parse_model(SIMPLE, make_weights()), FEED, 0, options).skipped["y"]
    assert "own format" in assert_sessions_match(str(tmp_path / "m.ort"), FEED, 0).skipped["*"]
