"""What a whole torch module shows beyond its tensors: its class, its hooks and the order of its axes."""

import io
import pickle

import pytest

import pylstm
from tests import models
from tests.compare import assert_close
from tests.formats.common import assert_rejected, assert_same_weights, make_zip

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.from_numpy(models.random_normal(4, 3, 5))


class TanhInputLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(x.tanh())


class CustomForwardGRU(nn.GRU):
    def forward(self, x):
        return x @ self.weight_ih_l0.t()


class WithHead(nn.LSTM):
    def __init__(self):
        super().__init__(5, 6)
        self.head = nn.Linear(6, 2)


class CustomGateCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_ih, self.weight_hh = nn.Parameter(torch.randn(24, 5)), nn.Parameter(torch.randn(24, 6))

    def forward(self, x, h, c):
        g, i, f, o = (x @ self.weight_ih.t() + h @ self.weight_hh.t()).chunk(4, -1)
        return o.sigmoid() * (f.sigmoid() * c + i.sigmoid() * g.tanh()).tanh()


def serialize_object(value, save=torch.save):
    save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def read_state_dict(module):
    return pylstm.read({name: tensor for name, tensor in module.state_dict().items() if "." not in name})


def double_output(module, inputs, output):
    return 2 * output[0], output[1]


@pytest.mark.parametrize("module", [TanhInputLSTM(5, 6), CustomForwardGRU(5, 6), WithHead()])
def test_pickled_subclass_requires_confirmation(module):
    for source in (serialize_object(module), serialize_object(nn.Sequential(module)), pickle.dumps(module)):
        assert_rejected(source, f"the forward of its class, .*{type(module).__name__}.*assume_defaults=True")
        assert_same_weights(pylstm.read(source, assume_defaults=True), read_state_dict(module))


def test_live_subclass_requires_confirmation_unless_nested_wrapper():
    for source in (TanhInputLSTM(5, 6), CustomForwardGRU(5, 6), nn.Sequential(CustomForwardGRU(5, 6))):
        assert_rejected(source, "the forward of its class")
    assert_same_weights(weights := pylstm.read(model := nn.Sequential(TanhInputLSTM(5, 6))), read_state_dict(model[0]))
    assert "TanhInputLSTM, is outside the entry" in weights.assumptions["forward"]
    model[0].h0 = nn.Parameter(torch.ones(6))
    assert_rejected(model, "the forward of its class")


def test_live_subclass_without_forward_needs_no_confirmation():
    assert_same_weights(pylstm.read(module := WithHead()), read_state_dict(module))
    assert pylstm.inspect(module)[0].outside == ("head",)


def test_hook_or_replaced_forward_requires_confirmation():
    (hooked := nn.LSTM(5, 6)).register_forward_hook(double_output)
    for source in (hooked, serialize_object(hooked)):
        assert_rejected(source, "its hook .*double")
    (patched := nn.LSTM(5, 6)).forward = abs
    assert_rejected(patched, "the forward that was set on it")


def test_rejects_module_with_custom_equations():
    custom_cell = CustomGateCell()
    model = nn.ModuleDict({"first": custom_cell, "again": custom_cell, "plain": nn.LSTM(5, 6)})
    for source in (model, serialize_object(model)):
        assert_rejected(source, "CustomGateCell, whose own forward", name="first", assume_defaults=True)
        assert_same_weights(pylstm.read(source, "plain"), read_state_dict(model.plain))
    assert_rejected(model, "CustomGateCell, whose own forward", name="again")
    assert pylstm.read(custom_cell.state_dict()).input_size == 5


@pytest.mark.parametrize(("key", "value"), [("num_layers", 1), ("bias", False), ("bidirectional", False)])
def test_rejects_module_with_edited_attributes(key, value):
    setattr(module := nn.LSTM(5, 6, 2, bidirectional=True), key, value)
    for source in (module, serialize_object(module)):
        assert_rejected(source, f"has {key}={value}")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_time_major_module_needs_the_order_of_axes_stated(kind, batch_first):
    model = nn.Sequential(kind(5, 6, batch_first=batch_first))
    for source in (model, model[0], serialize_object(model)):
        loaded = pickle.loads(pickle.dumps(pylstm.load(source)))
        assert loaded.weights.time_major is (False if batch_first else None)
        assert_close(loaded(X.numpy(), time_major=not batch_first), model(X))
    if not batch_first:
        with pytest.raises(pylstm.InputError, match="time_major"):
            pylstm.load(pylstm.stack(pylstm.read(model)))(X.numpy())
    assert pylstm.read(model.state_dict()).time_major is None


def test_submodule_name_may_start_like_weight_name():
    model = CustomGateCell()
    model.bias_encoder = nn.ModuleDict({"weight_net": nn.LSTM(5, 6)})
    for source in (model, serialize_object(model)):
        assert pylstm.read(source, "weight_net").time_major is None


def export_program(model, *inputs):
    program = torch.export.export(model, inputs or (X,))
    return program, program.module(), serialize_object(program, torch.export.save)


@pytest.mark.parametrize(("kind", "batch_first"), [(nn.LSTM, False), (nn.GRU, True)])
def test_an_exported_program_shows_the_order_of_axes(kind, batch_first):
    model = nn.Sequential(kind(5, 6, 2, batch_first=batch_first))
    for source in export_program(model):
        assert_same_weights(weights := pylstm.read(source), read_state_dict(model[0]))
        assert weights.time_major is (False if batch_first else None)


def test_exported_program_records_classes():
    h = torch.zeros(3, 6)
    for source in (*export_program(CustomGateCell(), X[0], h, h + 1), torch.fx.symbolic_trace(CustomGateCell())):
        assert_rejected(source, "CustomGateCell, whose own forward|the code that uses its tensors")
    for source in export_program(nn.Sequential(TanhInputLSTM(5, 6))):
        assert_rejected(source, "the forward of its class, .*TanhInputLSTM")
    assert pylstm.read(pylstm.read_tensors(source)).input_size == 5
    for source in export_program(nn.Sequential(nn.GRUCell(5, 6)), X[0]):
        assert pylstm.read(source).time_major is False


def test_exported_hook_requires_confirmation():
    (hooked := nn.LSTMCell(5, 6)).register_forward_hook(double_output)
    sources = export_program(nn.Sequential(hooked), X[0])
    for source in sources:
        assert_rejected(source, "its hook with the operator mul")
    assert_rejected(sources[0].run_decompositions(), "its hook .*decomposed graph")


def test_parameter_container_requires_confirmation():
    assert_rejected(nn.ParameterDict(dict(nn.LSTM(5, 6).named_parameters())), "the code that uses its tensors")


def test_overridden_call_requires_confirmation():
    class Doubling(nn.LSTM):
        def __call__(self, x):
            return super().__call__(2 * x)

    assert_rejected(Doubling(5, 6), "Doubling.__call__")


def test_error_names_legacy_exported_program():
    members = {"serialized_exported_program.json": "{}", "serialized_state_dict.pt": ""}
    assert_rejected(make_zip(members), "legacy torch.export.save layout")
