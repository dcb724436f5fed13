"""Models with several inputs or outputs, without Keras: argument forms, lengths, state and memory."""

import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import pylstm
from pylstm.models import migration, serialization
from pylstm.models.operations.attention import Attention, AveragedAttention
from pylstm.models.operations.base import Operation
from pylstm.models.operations.shapes import Concatenate, Reduce
from tests.models import random_normal
from tests.process import ROOT
from tests.whole.cases import assert_all_equal, assert_equal
from tests.whole.graphs import LENGTHS, make_chain, make_dense, make_model, make_recurrence, make_sequences

OTHER_LENGTHS = [2, 2, 6, 1, 6, 3]


def connect_encoder_decoder(builder, source, target):
    encoded, h, c = builder.add_node(make_recurrence(3, 4, returns_state=True), source)
    (decoded,) = builder.add_node(make_recurrence(2, 4, takes_state=True), target, h, c)
    return [*builder.add_node(Attention("attention", scale=0.5, head_count=2), decoded, encoded, encoded), c]


def connect_static_features(builder, sequence, features):
    (y,) = builder.add_node(make_recurrence(3, 4), sequence)
    y = builder.add_elementwise("add", "add", y, builder.add_slice("new axis", features, 1, None))
    return builder.add_node(make_recurrence(4, 2, sequences=False), y)


@pytest.mark.parametrize("engine", ["portable", "double", "gpu"], indirect=True)
def test_each_input_has_its_own_lengths(engine, batch_limit):
    model = make_model(connect_encoder_decoder, (None, 3), (None, 2), device=engine.device)
    source, target = make_sequences(), random_normal(6, 6, 2)
    sources, targets = (
        [row[:length].copy() for row, length in zip(x, lengths, strict=True)]
        for x, lengths in ((source, LENGTHS), (target, OTHER_LENGTHS))
    )
    source[np.arange(9) >= np.array(LENGTHS)[:, None]] = np.nan
    listed, padded = (
        model.predict([sources, targets]),
        model.predict([source, target], lengths=[LENGTHS, OTHER_LENGTHS]),
    )
    assert isinstance(listed[0], list) and listed[1].shape == (6, 4)
    for row, length in enumerate(OTHER_LENGTHS):
        expected = [y[0] for y in model.predict([sources[row][None], targets[row][None]])]
        assert_all_equal([listed[0][row], listed[1][row]], expected)
        assert_all_equal([padded[0][row, :length], padded[1][row]], expected)
        assert not padded[0][row, length:].any()


def test_equivalent_forms_of_several_inputs(batch_limit):
    model, x, features = make_model(connect_static_features, (9, 3), (4,)), make_sequences(), random_normal(6, 4)
    expected = model.predict([x, features])
    assert (model.input_names, model.input_shape, model.output_shape) == (["x0", "x1"], [(9, 3), (4,)], (2,))
    for inputs in ((x, features), {"x1": features, "x0": x, "id": None}, [list(x), features.tolist()]):
        assert_equal(model.predict(inputs), expected)
    assert_equal(model([x, features], training=False), expected)
    ragged = model.predict([x, features], lengths=LENGTHS)
    for lengths in ({"x0": LENGTHS}, [np.array(LENGTHS), None]):
        assert_equal(model.predict([x, features], lengths=lengths), ragged)
    assert_equal(ragged[2:3], model.predict([x[2:3, :3], features[2:3]]))


def test_state_of_model_with_static_features():
    model, x, features = make_model(connect_static_features, (9, 3), (4,)), make_sequences(), random_normal(6, 4)
    _, state = model([x[:, :4], features])
    assert_equal(model([x[:, 4:], features], state, training=False)[0], model.predict([x, features]))


def test_rejects_state_if_a_sequence_summary_feeds_every_step():
    def connect(builder, x):
        (y,) = builder.add_node(make_recurrence(3, 4), x)
        return [
            builder.add_elementwise("center", "subtract", y, *builder.add_node(Reduce("mean", "mean", (1,), True), y))
        ]

    for model, x in (
        (make_model(connect, (9, 3)), make_sequences()),
        (make_model(connect_encoder_decoder, (9, 3), (9, 2)), [make_sequences(), random_normal(6, 9, 2)]),
    ):
        with pytest.raises(pylstm.InputError, match="depends on other time steps"):
            model(x, model(x)[1])


@pytest.mark.parametrize(
    ("x", "lengths", "message"),
    [
        (np.ones((2, 9, 3)), None, r"list, tuple or dict of the inputs \['x0', 'x1'\]"),
        ({"x0": np.ones((2, 9, 3))}, None, "no entry for the input 'x1'"),
        ([np.ones((2, 9, 3)), np.ones((3, 6, 2))], None, r"same number of samples, but have \[2, 3\]"),
        ([np.ones((2, 6, 2)), np.ones((2, 9, 3))], None, r"x\['x0'\] must be \(batch, any, 3\)"),
        ([np.ones((2, 9, 3)), np.ones((2, 6, 2))], [4, 5], "lengths must be a dict by input name"),
        ([np.ones((2, 9, 3)), np.ones((2, 6, 2))], {"source": [4, 5]}, "lengths has the key 'source'"),
        ([np.ones((2, 9, 3)), np.ones((2, 6, 2))], {"x0": [4, 0]}, "'attention' requires at least 1 step"),
    ],
)
def test_invalid_arguments_for_several_inputs(x, lengths, message):
    model = make_model(connect_encoder_decoder, (None, 3), (None, 2))
    model.predict([np.ones((2, 9, 3)), np.ones((2, 6, 2))])  # enables the fast path
    with pytest.raises(pylstm.InputError, match=message):
        model.predict(x, lengths=lengths)


def test_predict_on_generator():
    model, x, features = make_model(connect_static_features, (9, 3), (4,)), make_sequences(), random_normal(6, 4)

    def generate_batches():
        while True:
            yield from (((x[start : start + 4], features[start : start + 4]), None) for start in (0, 4))

    assert_equal(model.predict(generate_batches(), steps=2), model.predict([x, features]))
    chain = make_chain(make_recurrence(3, 4))
    assert [len(y) for y in chain.predict(iter([x[:1], (x[:2, :5],)]))] == [9, 5, 5]
    for arguments, message in (({"x": iter(())}, "no batches"), ({"x": x, "steps": 1}, "steps applies to a generator")):
        with pytest.raises(pylstm.InputError, match=message):
            chain.predict(**arguments)
    with pytest.raises(pylstm.InputError, match="training must be False"):
        chain(x, training=True)


def test_outputs_share_no_memory():
    def connect(builder, x):
        y, h, _ = builder.add_node(make_recurrence(3, 4, sequences=False, returns_state=True), x)
        return [x, builder.add_slice("last", x, 1, -1), y, y, h]

    x = make_sequences()
    arrays = [x, *make_model(connect, (9, 3)).predict(x)]
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])


def test_value_is_released_after_its_last_use():
    references, live_counts = [], []

    @dataclass(frozen=True, eq=False)
    class Probe(Operation):
        def bind(self, backend):
            def run(context, x):
                live_counts.append(sum(reference() is not None for reference in references))
                references.append(weakref.ref(y := x + 1))
                return y

            return run

    def connect(builder, x):
        skip = y = builder.add_real(Probe("first"), x)
        for _ in range(4):
            y = builder.add_real(Probe("branch"), y)
        return [builder.add_real(Probe("last"), builder.add_real(Concatenate("join", 2), skip, y))]

    make_model(connect, (9, 3)).predict(make_sequences())
    assert live_counts == [0, 1, 2, 2, 2, 0]


def test_shared_weights_are_packed_once(monkeypatch):
    packed, create_affine = [], pylstm.models.backend.Affine
    monkeypatch.setattr("pylstm.models.backend.Affine", lambda *args: packed.append(args) or create_affine(*args))
    make_chain(*[make_dense(3, 3)] * 3)(make_sequences())
    assert len(packed) == 1


def test_every_operation_has_a_stored_name():
    classes = [Operation]
    for operation_class in classes:
        classes += operation_class.__subclasses__()
    concrete = {cls for cls in classes if "bind" in vars(cls) and cls.__module__.startswith("pylstm")} - {Operation}
    assert concrete - set(serialization.STORED_TYPES.values()) == {AveragedAttention}  # only the executor creates it


def test_stored_pickles_cover_every_migrated_class():
    """tests/formats/test_stored.py compares their predictions."""
    data = b"".join(path.read_bytes() for path in (ROOT / "tests/stored_0.2.0").glob("model_*.pkl"))
    assert all(name.encode() in data for names in migration.LEGACY_CLASSES.values() for name in names)
