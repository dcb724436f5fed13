"""Writes the files in torchscript/. Requires a torch that still has `torch.jit.script`: these are from torch 2.9.1.

For each NAME.pt, expected.npz has the original module's tensors as NAME/KEY, and its output for `x` as NAME/y.
"""

import io
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.ao import quantization

DIRECTORY = Path(__file__).parent / "torchscript"
torch.manual_seed(0)
X = torch.randn(4, 3, 5)
expected = {"x": X.numpy()}


class Tagger(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class PackingTagger(Tagger):
    def forward(self, x):
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, [4, 3, 2]))[1]


class TwoSteps(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.rnn = cell

    def forward(self, x):
        return self.rnn(x[1], self.rnn(x[0]))


class CustomGateCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_ih, self.weight_hh = nn.Parameter(torch.randn(8, 5)), nn.Parameter(torch.randn(8, 2))

    def forward(self, x, h, c):
        g, i, f, o = (x @ self.weight_ih.t() + h @ self.weight_hh.t()).chunk(4, -1)
        return o.sigmoid() * (f.sigmoid() * c + i.sigmoid() * g.tanh()).tanh()


def double_output(module, inputs, output):
    return 2 * output[0], output[1]


def halve_output(module, inputs: tuple[torch.Tensor, torch.Tensor | None], output: torch.Tensor) -> torch.Tensor:
    return output / 2


def squash_input(module, inputs):
    return inputs[0].tanh()


def add_hook(module, hook):
    (module.register_forward_pre_hook if hook is squash_input else module.register_forward_hook)(hook)
    return module


def save_module(name, scripted, rnn=None):
    """Omits the debug records, which have the paths of source files and are most of the size."""
    torch.jit.save(scripted, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as original, zipfile.ZipFile(DIRECTORY / f"{name}.pt", "w") as stripped:
        for member in original.infolist():
            if not member.filename.endswith(".debug_pkl"):
                stripped.writestr(zipfile.ZipInfo(member.filename), original.read(member), member.compress_type)
    if rnn is not None:
        tensors = rnn.get_weight() | rnn.get_bias() if hasattr(rnn, "get_weight") else rnn.state_dict()
        expected.update({f"{name}/{key}": tensor.detach().dequantize().numpy() for key, tensor in tensors.items()})
        if isinstance(rnn, nn.RNNBase):
            expected[f"{name}/y"] = rnn(X)[0].detach().numpy()


def save_standard_modules():
    for kind in (nn.LSTM, nn.GRU):
        for order in ("batch_major", "time_major"):
            model = Tagger(kind(5, 2, 2, batch_first=order == "batch_major", bidirectional=True)).eval()
            save_module(f"scripted_{kind.__name__.lower()}_{order}", torch.jit.script(model), model.rnn)
            save_module(f"traced_{kind.__name__.lower()}_{order}", torch.jit.trace(model, X), model.rnn)
    for kind in (nn.LSTMCell, nn.GRUCell):
        name, cell = kind.__name__.lower(), kind(5, 2)
        save_module(f"scripted_{name}", torch.jit.script(cell), cell)
        save_module(f"traced_{name}", torch.jit.trace(cell, X[0]), cell)
        save_module(f"traced_{name}_two_steps", torch.jit.trace(TwoSteps(cell), X), cell)
    model = PackingTagger(nn.LSTM(5, 2))
    save_module("traced_packed", torch.jit.trace(model, X), model.rnn)


def save_quantized_modules():
    for name, module, config in [
        ("lstm_int8", nn.LSTM(5, 2, 2, bidirectional=True), quantization.default_dynamic_qconfig),
        ("lstm_square", nn.LSTM(2, 2, bidirectional=True), quantization.per_channel_dynamic_qconfig),
        ("gru_float16", nn.GRU(5, 2, 3), quantization.float16_dynamic_qconfig),
        ("lstmcell_int8", nn.LSTMCell(5, 2), quantization.default_dynamic_qconfig),
    ]:
        model = quantization.quantize_dynamic(nn.Sequential(module), {type(module): config})
        save_module(f"quantized_{name}", torch.jit.script(model), model[0])


def save_modules_with_user_code():
    for name, module, hook, x in [
        ("lstm", nn.LSTM(5, 2), double_output, X),
        ("lstmcell", nn.LSTMCell(5, 2), double_output, X[0]),
        ("grucell", nn.GRUCell(5, 2), squash_input, X[0]),
    ]:
        save_module(f"hook_traced_{name}", torch.jit.trace(add_hook(module, hook), x))
    save_module("hook_scripted_grucell", torch.jit.script(add_hook(nn.GRUCell(5, 2), halve_output)))
    save_module("custom_cell", torch.jit.script(CustomGateCell()))
    save_module("frozen", torch.jit.freeze(torch.jit.trace(Tagger(nn.LSTM(5, 4)).eval(), X)))


if __name__ == "__main__":
    DIRECTORY.mkdir(exist_ok=True)
    save_standard_modules()
    save_quantized_modules()
    save_modules_with_user_code()
    np.savez_compressed(DIRECTORY / "expected.npz", **expected)
