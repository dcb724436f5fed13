import pytest
import torch
from torch import nn

import pylstm.torch


@pytest.fixture(autouse=True)
def reset_global_state():
    torch.manual_seed(0)
    yield
    pylstm.torch.disable()


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=[nn.LSTM, nn.LSTMCell, nn.GRU, nn.GRUCell])
def module_class(request):
    return request.param
