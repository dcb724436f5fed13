"""Small random models for the serving tests."""

import numpy as np

import pylstm


def make_cell(I, H, seed=0, P=None, **options):
    rng = np.random.default_rng(seed)

    def sample_uniform(*shape):
        return rng.uniform(-0.5, 0.5, shape).astype(np.float32)

    if P:
        options["projection"] = sample_uniform(P, H)
    rows = H * (3 if options.get("kind") == "gru" else 4)
    return pylstm.from_arrays(sample_uniform(rows, I), sample_uniform(rows, P or H), sample_uniform(rows), **options)


def make_frames(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


MODELS = {
    "plain": lambda: make_cell(3, 5),
    "stack": lambda: pylstm.stack(make_cell(3, 5), make_cell(5, 5, 1)),
    "projected": lambda: make_cell(3, 6, P=2),
    "mixed widths": lambda: pylstm.stack(make_cell(3, 7), make_cell(7, 4, 1)),
    "stored state": lambda: make_cell(3, 5, initial_h=make_frames(5), initial_c=make_frames(5, seed=2)),
    "gru": lambda: make_cell(3, 5, kind="gru"),
    "grus of mixed widths": lambda: pylstm.stack(
        make_cell(3, 7, kind="gru"), make_cell(7, 4, 1, kind="gru", reset_after=False)
    ),
}


def make_bidirectional():
    return pylstm.bidirectional(make_cell(3, 5), make_cell(3, 5, 1))


def make_ragged_batch(lengths, width=3):
    return [make_frames(length, width, seed=k) for k, length in enumerate(lengths)]
