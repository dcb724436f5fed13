"""One ragged batch, passed in each input form. Every form returns `[y of each sequence], state`."""

import numpy as np

import pylstm
from tests.compare import to_numpy


def pad_sequences(sequences, extra=1):
    """(B, T, I), with NaN in the padding, of which every sequence has some."""
    block = np.full((len(sequences), max(map(len, sequences)) + extra, sequences[0].shape[1]), np.nan, np.float32)
    for row, sequence in zip(block, sequences, strict=True):
        row[: len(sequence)] = sequence
    return block


def compute_offsets(sequences):
    return np.cumsum([0, *map(len, sequences)])


def _select_valid_rows(y, valid):
    assert y.shape[:2] == valid.shape
    assert not y[~valid].any(), "y must be 0 at padded and masked steps"
    return [row[keep] for row, keep in zip(y, valid, strict=True)]


def run_as_list(lstm, to_device, sequences, state):
    y, state = lstm([to_device(sequence) for sequence in sequences], state)
    assert isinstance(y, list)
    return y, state


def run_padded(lstm, to_device, sequences, state):
    x = pad_sequences(sequences)
    y, state = lstm(to_device(x), state, lengths=[len(sequence) for sequence in sequences])
    return _select_valid_rows(to_numpy(y), ~np.isnan(x[..., 0])), state


def run_time_major(lstm, to_device, sequences, state):
    x, lengths = pad_sequences(sequences), np.array([len(sequence) for sequence in sequences], np.float32)
    y, state = lstm(to_device(x.swapaxes(0, 1).copy()), state, lengths=to_device(lengths), time_major=True)
    return _select_valid_rows(to_numpy(y).swapaxes(0, 1), ~np.isnan(x[..., 0])), state


def run_with_offsets(lstm, to_device, sequences, state):
    offsets = compute_offsets(sequences)
    y, state = lstm(to_device(np.concatenate(sequences)), state, offsets=to_device(offsets))
    return np.split(to_numpy(y), offsets[1:-1]), state


def run_with_plan(lstm, to_device, sequences, state):
    offsets = compute_offsets(sequences)
    y, state = lstm(to_device(np.concatenate(sequences)), state, plan=pylstm.SequencePlan.from_offsets(offsets))
    return np.split(to_numpy(y), offsets[1:-1]), state


def run_masked(lstm, to_device, sequences, state):
    """Each sequence's steps are scattered among masked ones."""
    x = np.full_like(pad_sequences(sequences, extra=3), np.nan)
    rng = np.random.default_rng(0)
    for row, sequence in zip(x, sequences, strict=True):
        row[np.sort(rng.permutation(len(row))[: len(sequence)])] = sequence
    valid = ~np.isnan(x[..., 0])
    y, state = lstm(to_device(x), state, mask=to_device(valid))
    return _select_valid_rows(to_numpy(y), valid), state


FORMS = [run_as_list, run_padded, run_time_major, run_with_offsets, run_with_plan, run_masked]
