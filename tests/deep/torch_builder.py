"""Seeded random torch models for ONNX's exporters, with a record of what each recurrent module saw and gave.

Every sequence is WIDTH wide and as long as it is wide, so that a mistaken tensor or axis still fits.
"""

import random

import torch
from torch import nn

from tests.deep.layer_calls import LayerCall

BATCH, STEPS, WIDTH = 3, 4, 4
FLIPS = {
    "flip": lambda x: x.flip(1),
    "flip between transposes": lambda x: x.transpose(0, 1).flip(0).transpose(0, 1),
    "flip by index": lambda x: x[:, torch.arange(x.size(1) - 1, -1, -1)],
}
TRANSFORMS = {
    "linear": lambda own, x, other: own.linear(x),
    "relu": lambda own, x, other: x.relu(),
    "wide clamp": lambda own, x, other: (8 * x).clamp(-4, 4) / 8,
    "layer norm": lambda own, x, other: nn.functional.layer_norm(x, (WIDTH,)),
    "float16": lambda own, x, other: x.half().float(),
    "scale": lambda own, x, other: x * 0.9,
    "flip of features": lambda own, x, other: x.flip(2),
    "flip of the batch": lambda own, x, other: x.flip(0),
    "roll": lambda own, x, other: x.roll(1, 1),
    "swap of time and features": lambda own, x, other: x.transpose(1, 2),
    "second input": lambda own, x, other: x + other,
    "dropout": lambda own, x, other: nn.functional.dropout(x, 0.5, False),
}
# One part of the state, (cells, B, H). `own.start` is (cells, 1, H), and `given` is an input of the model.
STATES = {
    "zeros": lambda own, x, given: x.new_zeros(len(own.start), x.size(0), own.size),
    "expanded": lambda own, x, given: own.start.expand(-1, x.size(0), -1).contiguous(),
    "repeated and squashed": lambda own, x, given: own.start.repeat(1, x.size(0), 1).tanh(),
    "added to zeros": lambda own, x, given: torch.zeros_like(x[:, 0, :1]) + own.start,
    "added to 0 * x": lambda own, x, given: x[:, 0, :1] * 0 + own.start,
    "sigmoid of zeros": lambda own, x, given: x.new_zeros(len(own.start), x.size(0), own.size).sigmoid(),
    "filled": lambda own, x, given: x.new_full((len(own.start), x.size(0), own.size), 0.3),
    "given": lambda own, x, given: given[: len(own.start), :, : own.size].contiguous(),
    "first frame": lambda own, x, given: x[:, 0, : own.size].repeat(len(own.start), 1, 1),
    "bridge": lambda own, x, given: own.linear(x.mean(1))[:, : own.size].repeat(len(own.start), 1, 1),
}


class Block(nn.Module):
    """Something that is not recurrent, then a recurrent module, each of them perhaps followed by a flip in time."""

    def __init__(self, rng, earlier):
        super().__init__()
        self.transform = rng.choice([None] * len(TRANSFORMS) + list(TRANSFORMS))
        self.flips = [rng.choice(list(FLIPS)) if rng.random() < 0.25 else None for _ in range(2)]
        self.flips[1] = self.flips[0] if self.flips[0] and rng.random() < 0.5 else self.flips[1]
        self.state = rng.choice([None] * len(STATES) + list(STATES))
        self.shared = bool(earlier) and rng.random() < 0.2
        self.module = rng.choice(earlier).module if self.shared else _create_random_module(rng)
        self.is_cell = isinstance(self.module, nn.RNNCellBase)
        bidirectional = getattr(self.module, "bidirectional", False)
        self.by_step = self.is_cell or (not bidirectional and rng.random() < 0.15)
        self.backwards = self.by_step and rng.random() < 0.25
        self.size, self.linear = self.module.hidden_size, nn.Linear(WIDTH, WIDTH)
        self.start = nn.Parameter(
            torch.randn(getattr(self.module, "num_layers", 1) * (1 + bidirectional), 1, self.size)
        )

    @property
    def features(self):
        flags = {"shared": self.shared, "step by step": self.by_step, "steps backwards": self.backwards}
        named = [self.transform, *self.flips, self.state and f"state {self.state}", type(self.module).__name__]
        return {*filter(None, named), *(name for name, present in flags.items() if present)}

    def forward(self, x, other, given, uses):
        first = x = TRANSFORMS[self.transform](self, x, other) if self.transform else x
        x = FLIPS[self.flips[0]](x) if self.flips[0] else x
        parts = None
        if self.state:
            count = 1 + ("LSTM" in type(self.module).__name__)
            parts = [STATES[self.state](self, x, given[k]) for k in range(count)]
        y = self._run_module(x, parts)
        y = FLIPS[self.flips[1]](y) if self.flips[1] else y
        if uses is not None:
            matrices = [p.numpy(force=True) for name, p in self.module.named_parameters() if "weight_hh" in name]
            state = [part.numpy(force=True) for part in parts] if self.state == "given" else None
            flips = bool(self.flips[0]), bool(self.flips[1])
            uses.append(LayerCall(matrices, first.numpy(force=True), state, y.numpy(force=True), *flips))
        return y

    def _run_module(self, x, parts):
        parts = parts and [part[0] if self.is_cell else part for part in parts]
        state = parts and (tuple(parts) if parts[1:] else parts[0])
        if not self.by_step:
            return self._run_sequence(x, state)[0]
        ys = [None] * STEPS
        for t in range(STEPS)[:: -1 if self.backwards else 1]:
            if self.is_cell:
                state = self.module(x[:, t], state)
                ys[t] = (state[0] if isinstance(state, tuple) else state)[:, None]
            else:
                ys[t], state = self._run_sequence(x[:, t : t + 1], state)
        return torch.cat(ys, 1)

    def _run_sequence(self, x, state):
        axis = 0 if self.module.batch_first else 1
        y, state = self.module(x.transpose(0, axis), state)
        return y.transpose(0, axis), state


def _create_random_module(rng):
    kind, bias = rng.choice(["LSTM", "GRU"]), rng.random() < 0.85
    if rng.random() < 0.25:
        return getattr(nn, f"{kind}Cell")(WIDTH, WIDTH, bias)
    bidirectional, layers, batch_first = rng.random() < 0.3, rng.choice([1, 1, 2]), rng.random() < 0.5
    return getattr(nn, kind)(
        WIDTH, WIDTH // (1 + bidirectional), layers, bias, batch_first, bidirectional=bidirectional
    )


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.rng, self.blocks = random.Random(seed), nn.ModuleList()
        for _ in range(self.rng.randint(1, 3)):
            self.blocks.append(Block(self.rng, list(self.blocks)))
        self.inputs = (*(2 * torch.randn(2, BATCH, STEPS, WIDTH)), torch.randn(2, 4, BATCH, WIDTH))
        self.features = set().union(*(block.features for block in self.blocks))
        self.eval()

    def forward(self, x, other, given, uses=None):
        for block in self.blocks:
            x = block(x, other, given, uses)
        return x

    def record_calls(self):
        self(*self.inputs, uses := [])
        return uses

    def export_onnx(self, path, dynamo):
        names, options = ["x", "other", "given"], {}
        if not dynamo:
            options["do_constant_folding"] = self.rng.random() < 0.8
            options["opset_version"] = self.rng.choice([11, 13, 17, 20])
            if self.rng.random() < 0.6:
                options["dynamic_axes"] = {"x": {0: "B", 1: "T"}, "other": {0: "B", 1: "T"}, "given": {2: "B"}}
        wrapper = _ExportWrapper(self).eval()
        torch.onnx.export(wrapper, self.inputs, path, input_names=names, dynamo=dynamo, verbose=False, **options)


class _ExportWrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, other, given):
        return self.model(x, other, given)
