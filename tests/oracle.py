"""The reference implementation: a float64 loop over one sequence and one step at a time.

It reads the fields of a `Weights` and shares no code with the product.
"""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


FUNCTIONS = {
    "sigmoid": lambda x, a, b: sigmoid(x),
    "tanh": lambda x, a, b: np.tanh(x),
    "identity": lambda x, a, b: x,
    "relu": lambda x, a, b: np.maximum(x, 0),
    "relu6": lambda x, a, b: np.minimum(np.maximum(x, 0), 6),
    "softsign": lambda x, a, b: np.sign(x) / (1 + 1 / np.abs(x)),
    "softplus": lambda x, a, b: np.logaddexp(0, x),
    "silu": lambda x, a, b: np.where(x == -np.inf, 0, x * sigmoid(x)),
    "selu": lambda x, a, b: 1.0507009873554804934 * elu(x, 1.6732632423543772848),
    "exponential": lambda x, a, b: np.exp(x),
    "leaky_relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "thresholded_relu": lambda x, a, b: np.where((x > a) | np.isnan(x), x, 0),
    "elu": lambda x, a, b: elu(x, a),
    "affine": lambda x, a, b: a * x + b,
    "scaled_tanh": lambda x, a, b: a * np.tanh(b * x),
    "hard_sigmoid": lambda x, a, b: np.minimum(np.maximum(a * x + b, 0), 1),
}
MERGES = {
    "concat": lambda parts: np.concatenate(parts, axis=1),
    "sum": lambda parts: parts[0] + parts[1],
    "mul": lambda parts: parts[0] * parts[1],
    "ave": lambda parts: (parts[0] + parts[1]) / 2,
}


def run_reference(weights, x, state=None, *, lengths=None, mask=None, reset=None):
    """What `lstm(x, ...)` should return, `y, (h, c)`, for host x of (T, I), (B, T, I) or a list of (T_i, I)."""
    layers, state = _run_batch(weights, x, state, lengths, mask, reset)
    return layers[-1][0], state[0] if weights.kind != "lstm" else state


def trace_reference(weights, x, state=None, *, lengths=None, mask=None, reset=None):
    """What `lstm.trace(x, ...)` should return: each layer's `(y, cells)`."""
    layers = _run_batch(weights, x, state, lengths, mask, reset)[0]
    return [y for y, _ in layers] if weights.kind != "lstm" else layers


def apply_activation(function, x):
    with np.errstate(all="ignore"):
        return FUNCTIONS[function.name](x, function.alpha, function.beta)


def _to_float64(array):
    return np.asarray(array).astype(np.float64)


def _apply_clip(x, bound):
    return x if bound is None else np.minimum(np.maximum(x, -bound), bound)


def _run_gru_steps(cell, x, h, c):
    W, R = _to_float64(cell.W).reshape(3, len(h), -1), _to_float64(cell.R).reshape(3, len(h), -1)
    b, rb = (np.zeros((3, 1)) if v is None else _to_float64(v).reshape(3, -1) for v in (cell.bias, cell.recurrent_bias))
    hs = []
    for frame in x:
        r, z = apply_activation(
            cell.gate_activation, _apply_clip(W[:2] @ frame + b[:2] + R[:2] @ h + rb[:2], cell.gate_clip)
        )
        inner = r * (R[2] @ h + rb[2]) if cell.reset_after else R[2] @ (r * h) + rb[2]
        n = apply_activation(cell.activation, _apply_clip(W[2] @ frame + b[2] + inner, cell.gate_clip))
        h = (1 - z) * n + z * h
        hs.append(h)
    return hs, [c] * len(hs)  # a GRU has no c, so one is carried along untouched


def _run_lstm_steps(cell, x, h, c):
    """One cell over the rows of x, first to last: h and c after each step."""
    W, R = _to_float64(cell.W), _to_float64(cell.R)
    bias = sum(_to_float64(b) for b in (cell.bias, cell.recurrent_bias) if b is not None)
    projection = None if cell.projection is None else _to_float64(cell.projection)
    p = None if cell.peepholes is None else _to_float64(cell.peepholes)

    def compute_gate(z, row, c):
        return apply_activation(cell.gate_activation, _apply_clip(z if p is None else z + p[row] * c, cell.gate_clip))

    hs, cs = [], []
    for frame in x:
        z_i, z_f, z_g, z_o = (W @ frame + R @ h + bias).reshape(4, -1)
        i = compute_gate(z_i, 0, c)
        f = 1 - i if cell.coupled else compute_gate(z_f + cell.forget_bias, 1, c)
        g = apply_activation(cell.activation, _apply_clip(z_g, cell.gate_clip))
        c = _apply_clip(f * c + i * g, cell.cell_clip)
        h = compute_gate(z_o, 2, c) * apply_activation(cell.output_activation, c)
        if projection is not None:
            h = _apply_clip(apply_activation(cell.proj_activation, projection @ h), cell.proj_clip)
        hs.append(h)
        cs.append(c)
    return hs, cs


def _run_rnn_steps(cell, x, h, c):
    W, R = _to_float64(cell.W), _to_float64(cell.R)
    bias, hs = sum(_to_float64(b) for b in (cell.bias, cell.recurrent_bias) if b is not None), []
    for frame in x:
        h = apply_activation(cell.activation, _apply_clip(W @ frame + R @ h + bias, cell.gate_clip))
        hs.append(h)
    return hs, [c] * len(hs)


_STEP_FUNCTIONS = {"lstm": _run_lstm_steps, "gru": _run_gru_steps, "rnn": _run_rnn_steps}


def _find_segments(length, mask, reset):
    """The valid steps of each segment, and whether a reset falls on the first of them all."""
    segments, pending, opens_with_reset = [], False, False
    for t in range(length):
        pending = pending or (reset is not None and bool(reset[t]))
        if mask is not None and not mask[t]:
            continue
        if not segments:
            opens_with_reset = pending
        if pending or not segments:
            segments.append([])
        segments[-1].append(t)
        pending = False
    return segments, opens_with_reset


def _run_direction(cell, x, h, c, segments, opens_with_reset, flip):
    y, cell_states = np.zeros((len(x), len(h))), np.zeros((len(x), len(c)))
    for k, steps in enumerate(segments[::-1] if cell.reverse else segments):
        if k or (opens_with_reset and not cell.reverse):
            h, c = np.zeros_like(h), np.zeros_like(c)
        input_steps = steps[::-1] if cell.reverse else steps
        hs, cs = _STEP_FUNCTIONS[cell.kind](cell, x[input_steps], h, c)
        output_steps = steps if flip else input_steps
        y[output_steps], cell_states[output_steps], h, c = hs, cs, hs[-1], cs[-1]
    return y, cell_states, h, c


def _run_sequence(weights, x, h, c, length, mask, reset):
    """Each layer's (y, cells) for one sequence. h and c, lists of one vector for each cell, are updated."""
    segments, layers, k = _find_segments(length, mask, reset), [], 0
    for layer in weights.layers:
        ys, layer_cell_states = [], []
        for cell in layer.cells:
            y, cell_states, h[k], c[k] = _run_direction(cell, x, h[k], c[k], *segments, layer.flip_output)
            ys.append(y)
            layer_cell_states.append(cell_states)
            k += 1
        x = MERGES[layer.merge](ys)
        layers.append((x, np.concatenate(layer_cell_states, axis=1)))
    return layers


def _get_initial_state(argument, stored, width, B):
    value = argument if argument is not None else stored if stored is not None else np.zeros(width)
    return np.broadcast_to(_to_float64(value), (B, width)).copy()


def _run_batch(weights, x, state, lengths, mask, reset):
    ragged = isinstance(x, list | tuple)
    single = not ragged and x.ndim == 2
    if single:
        x, mask, reset = (None if value is None else np.asarray(value)[None] for value in (x, mask, reset))
    cells = [cell for layer in weights.layers for cell in layer.cells]
    state = (state, None) if weights.kind != "lstm" else state
    initial_h, initial_c = ([None] * len(cells) if part is None else part for part in state or (None, None))
    h = [_get_initial_state(initial_h[k], cell.initial_h, cell.R.shape[1], len(x)) for k, cell in enumerate(cells)]
    c = [_get_initial_state(initial_c[k], cell.initial_c, cell.hidden_size, len(x)) for k, cell in enumerate(cells)]

    results = []
    with np.errstate(all="ignore"):
        for b, rows in enumerate(x):
            sequence_h, sequence_c = [entry[b] for entry in h], [entry[b] for entry in c]
            flags = (None if value is None else value[b] for value in (mask, reset))
            length = len(rows) if lengths is None else int(lengths[b])
            results.append(_run_sequence(weights, _to_float64(rows), sequence_h, sequence_c, length, *flags))
            for k in range(len(cells)):
                h[k][b], c[k][b] = sequence_h[k], sequence_c[k]

    def gather_outputs(k, part, width):
        outputs = [result[k][part] for result in results]
        return outputs if ragged else outputs[0] if single else np.array(outputs).reshape(*x.shape[:2], width)

    layers = [
        (gather_outputs(k, 0, layer.output_size), gather_outputs(k, 1, sum(cell.hidden_size for cell in layer.cells)))
        for k, layer in enumerate(weights.layers)
    ]
    h, c = ([entry[0] if single else entry for entry in part] for part in (h, c))
    uniform = all(len({entry.shape for entry in part}) == 1 for part in (h, c))
    return layers, (np.array(h), np.array(c)) if uniform else (tuple(h), tuple(c))
