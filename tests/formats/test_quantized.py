"""torch's dynamically quantised modules are read as their dequantised weights, however they were saved."""

import io
import pickle

import pytest

import pylstm
from tests import models
from tests.compare import assert_close, assert_identical
from tests.formats.common import assert_rejected, assert_same_weights

torch = pytest.importorskip("torch")
nn, quantization = torch.nn, torch.ao.quantization
pytestmark = pytest.mark.filterwarnings("ignore")
SCHEMES = {
    "int8": quantization.default_dynamic_qconfig,
    "per_channel": quantization.per_channel_dynamic_qconfig,
    "float16": quantization.float16_dynamic_qconfig,
}


def quantize_module(module, scheme="int8"):
    return quantization.quantize_dynamic(nn.Sequential(module), {type(module): SCHEMES[scheme]})


def serialize_object(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def get_all_sources(model):
    legacy = serialize_object(state := model.state_dict(), _use_new_zipfile_serialization=False)
    return model, state, serialize_object(model), serialize_object(state), legacy, pickle.dumps(state)


def read_dequantized(module):
    tensors = module.get_weight() | module.get_bias()
    return pylstm.read({name: tensor.dequantize() for name, tensor in tensors.items()})


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("kind", "layers", "bidirectional"), [(nn.LSTM, 2, True), (nn.GRU, 3, False), (nn.LSTM, 1, True)]
)
def test_reads_module_from_every_source(kind, layers, bidirectional, scheme):
    torch.manual_seed(0)
    model = quantize_module(kind(5, 6, layers, batch_first=True, bidirectional=bidirectional), scheme)
    for source in get_all_sources(model):
        assert_same_weights(weights := pylstm.read(source), read_dequantized(model[0]))
        assert "dequantised" in weights.assumptions["weights"]
    x = models.random_normal(2, 4, 5)
    assert_close(pylstm.load(model)(x), model(torch.from_numpy(x)), 0.03)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_reads_cell_from_every_source(kind):
    model = quantize_module(kind(5, 6))
    for source in get_all_sources(model):
        assert_same_weights(pylstm.read(source), read_dequantized(model[0]))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_two_square_cells_may_be_layers_or_directions(bidirectional):
    model = quantize_module(nn.LSTM(4, 4, 2 - bidirectional, bidirectional=bidirectional))
    assert_rejected(model.state_dict(), "two layers or two directions", assume_defaults=True)
    assert_same_weights(pylstm.read(model.state_dict(), bidirectional=bidirectional), read_dequantized(model[0]))
    for source in (model, serialize_object(model)):
        assert_same_weights(weights := pylstm.read(source), read_dequantized(model[0]))
        assert weights.time_major is None
    assert_rejected(model, "the source shows otherwise", bidirectional=not bidirectional)


def test_read_tensors_dequantizes_linear_layer():
    model = quantization.quantize_dynamic(nn.ModuleDict({"rnn": nn.GRU(5, 6), "head": nn.Linear(6, 2)}))
    tensors = pylstm.read_tensors(serialize_object(model.state_dict()))
    assert_identical(tensors["head._packed_params._packed_params/0"], model.head.weight().dequantize())
