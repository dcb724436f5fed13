"""Seeded random models and inputs, and cell K, whose results are known to six places."""

import numpy as np

import pylstm
from pylstm.cell import Cell, Layer

# The options of `cell` and `model` for each kind of cell, and for both forms of the GRU.
GRU, RESET_BEFORE = {"kind": "gru"}, {"kind": "gru", "reset_after": False}
VARIANTS = {"lstm": {}, "gru": GRU, "gru_reset_before": RESET_BEFORE}

K_X = np.array([[1], [2], [3]], np.float32)
K_Y = [0.309257, 0.546308, 0.673145]
K_C = [0.571633, 1.060956, 1.342080]
K_REVERSED_Y = [0.575139, 0.595790, 0.497176]


def make_cell_k(b=(0.1, 0.6, -0.1, 0.2), **options):
    """One input and one cell. `options` are those of `from_arrays`."""
    W, R = np.array([[0.5], [-0.4], [0.9], [0.3]]), np.array([[0.1], [0.2], [-0.3], [0.4]])
    return pylstm.from_arrays(W, R, np.array(b), recurrent_bias=np.array([0, 0.4, 0.6, -0.1]), **options)


def make_cell(I, H, *, seed=0, P=None, biases=2, peepholes=False, gain=1.0, dtype=np.float32, **options):
    """One direction of one layer, with a projection if `P` is given. `options` are those of `from_arrays`.

    On standard normal input, pre-activations are of the order of `gain`.
    """
    rng, G = np.random.default_rng([seed, I, H]), {"lstm": 4, "gru": 3, "rnn": 1}[options.get("kind", "lstm")]

    def sample_normal(scale, *shape):
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)

    W, R = sample_normal(gain / I**0.5, G * H, I), sample_normal(0.7 / (P or H) ** 0.5, G * H, P or H)
    bias, recurrent_bias = (sample_normal(0.3, G * H) if biases > k else None for k in range(2))
    if G == 1:  # only a whole model can contain a plain RNN, so `from_arrays` rejects it
        return pylstm.Weights((Layer((Cell(W, R, bias, recurrent_bias, **options),)),))
    return pylstm.from_arrays(
        W,
        R,
        bias,
        recurrent_bias=recurrent_bias,
        peepholes=sample_normal(0.4, 3, H) if peepholes else None,
        projection=sample_normal(1 / H**0.5, P, H) if P else None,
        **options,
    )


def make_model(I, H, layers=1, direction="forward", *, seed=0, merge="concat", **options):
    """A stack of like layers. `direction` is "forward", "reverse" or "both"; `options` are those of `cell`.

    H and `direction` may also be lists, with one entry for each layer.
    """
    layers = max(len(value) if isinstance(value, list) else layers for value in (H, direction))
    sizes, directions = (value if isinstance(value, list) else [value] * layers for value in (H, direction))
    parts = []
    for k, (size, layer_direction) in enumerate(zip(sizes, directions, strict=True)):
        width = parts[-1].output_size if parts else I
        part = make_cell(width, size, seed=100 * seed + 2 * k, reverse=layer_direction == "reverse", **options)
        if layer_direction == "both":
            part = pylstm.bidirectional(part, make_cell(width, size, seed=100 * seed + 2 * k + 1, **options), merge)
        parts.append(part)
    return pylstm.stack(*parts)


def random_normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def random_state(weights, *batch, seed=0, dtype=np.float32):
    """A random (h, c), or a GRU's h, for `batch` sequences, or for one unbatched sequence."""
    cells = list(enumerate(weights.cells))
    h = [random_normal(*batch, cell.output_size, seed=100 * seed + 2 * k + 1, dtype=dtype) / 2 for k, cell in cells]
    c = [random_normal(*batch, cell.hidden_size, seed=100 * seed + 2 * k + 2, dtype=dtype) for k, cell in cells]
    uniform = len({(cell.output_size, cell.hidden_size) for _, cell in cells}) == 1
    h, c = (np.array(h), np.array(c)) if uniform else (tuple(h), tuple(c))
    return (h, c) if weights.kind == "lstm" else h


def random_sequences(lengths, width):
    return [random_normal(length, width, seed=k) for k, length in enumerate(lengths)]


def to_torch_module(weights):
    """A float64, batch-first `torch.nn.LSTM` or `GRU` with the tensors of a plain `model`."""
    import torch

    first, D = weights.cells[0], len(weights.layers[0].cells)
    module = getattr(torch.nn, weights.kind.name)(
        first.input_size,
        first.hidden_size,
        len(weights.layers),
        bias=first.bias is not None,
        batch_first=True,
        bidirectional=D == 2,
        dtype=torch.float64,
        **({} if first.projection is None else {"proj_size": first.output_size}),
    )
    names = {"W": "weight_ih", "R": "weight_hh", "bias": "bias_ih", "recurrent_bias": "bias_hh"}
    names["projection"] = "weight_hr"
    module.load_state_dict(
        {
            f"{names[field]}_l{k // D}{'_reverse' * (k % D)}": torch.from_numpy(tensor.astype(np.float64))
            for k, part in enumerate(weights.cells)
            for field, tensor in part.tensors.items()
        }
    )
    return module.requires_grad_(False)
