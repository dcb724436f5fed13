"""Pairs of an accelerated module and an equal reference that torch runs, and losses for comparing their gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from pylstm.torch import accelerate

IGNORE_TORCH_WARNINGS = pytest.mark.filterwarnings("ignore:::torch", "ignore:.*(deprecated|oneDNN|_flat_weights)")
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5),
    "stack": lambda: nn.LSTM(3, 20, 3, batch_first=True, bidirectional=True, dropout=0.4),
    "projection": lambda: nn.LSTM(3, 7, 2, proj_size=4, bias=False, bidirectional=True),
    "gru": lambda: nn.GRU(3, 18, 2, batch_first=True, dropout=0.3),
    "bidirectional gru": lambda: nn.GRU(3, 6, bidirectional=True, bias=False),
}
CELLS = {
    "lstm": lambda: nn.LSTMCell(3, 5),
    "gru": lambda: nn.GRUCell(3, 18),
    "no bias": lambda: nn.LSTMCell(3, 4, False),
}
INPUT_FORMS = ("dense", "unbatched", "packed", "packed and sorted")


def accelerate_copy(reference, **options):
    """An accelerated copy, the reference, and the copy's `calls`."""
    module = copy.deepcopy(reference)
    return module, reference, accelerate(module, **options).calls[""]


def create_pair(create_module, dtype=torch.float64, **options):
    """The same for a module that cannot be copied. The precision makes pylstm run even the smallest calls."""
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(create_module().to(dtype))
    return *modules, accelerate(modules[0], **{"precision": "float32"} | options).calls[""]


def get_recurrent_weight_name(module):
    return "weight_hh_l0" if isinstance(module, nn.RNNBase) else "weight_hh"


def create_leaf(*shape, dtype=torch.float64, device="cpu"):
    values = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device).requires_grad_()


def flatten_result(result):
    if isinstance(result, PackedSequence):
        return [result.data]
    return [result] if isinstance(result, torch.Tensor) else [t for part in result for t in flatten_result(part)]


def compute_loss(result):
    parts = flatten_result(result)
    return sum((p * create_leaf(*p.shape, dtype=p.dtype, device=p.device).detach()).sin().sum() for p in parts)


def create_inputs(module, form="dense"):
    """The leaves, and a function that makes a call's arguments from them."""
    weight, batch = next(module.parameters()), () if form == "unbatched" else (4,)
    options = {"dtype": weight.dtype, "device": weight.device}
    x = create_leaf(*((*batch, 6) if module.batch_first else (6, *batch)), module.input_size, **options)
    cell_count, H = module.num_layers * (1 + module.bidirectional), module.hidden_size
    sizes = (module.proj_size or H, H)[: 1 + isinstance(module, nn.LSTM)]

    def build_arguments(x, *state):
        if form.startswith("packed"):
            lengths = [2, 6, 1, 4] if form == "packed" else [6, 4, 4, 1]
            x = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=form != "packed")
        return x, state if len(state) > 1 else state[0]

    return [x, *(create_leaf(cell_count, *batch, size, **options) for size in sizes)], build_arguments


def compute_gradients(module, form="dense", run=lambda function, *leaves: function(*leaves)):
    """The module's results, and the gradients of its inputs and weights."""
    leaves, build_arguments = create_inputs(module, form)
    module.zero_grad()
    torch.manual_seed(1)
    result = run(lambda *inputs: tuple(flatten_result(module(*build_arguments(*inputs)))), *leaves)
    compute_loss(result).backward()
    return result, [leaf.grad for leaf in (*leaves, *module.parameters()) if leaf.requires_grad]


def unroll_cell(cell, batch=(4,)):
    """The loss over five steps, and the leaves."""
    x, state, outputs = create_leaf(5, *batch, 3), None, []
    for frame in x:
        state = cell(frame, state)
        outputs.append(flatten_result(state)[0])
    return compute_loss(outputs), [x, *cell.parameters()]


def assert_same_error(module, reference, *arguments):
    with pytest.raises(Exception) as expected:
        reference(*arguments)
    with pytest.raises(expected.type) as actual:
        module(*arguments)
    assert str(actual.value) == str(expected.value)


class Tagger(nn.Module):
    def __init__(self, module_class=nn.LSTM):
        super().__init__()
        self.embedding, self.rnn, self.head = nn.Linear(3, 3), module_class(3, 5), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.rnn(self.embedding(x))[0])


class ScaledLSTM(nn.LSTM):
    def forward(self, x):
        return super().forward(2 * x)[0]
