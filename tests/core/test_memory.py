"""On the CPU, memory beyond the weights, the input and the output stays flat."""

import numpy as np
import pytest

import pylstm
from tests import models
from tests.process import linux_only, read_process_status, run_isolated, unsanitized

pytestmark = [linux_only, unsanitized]
MB = 1 << 20


def measure_peak_growth(method, direction, precision, layout, variant="lstm"):
    """How much more a long call takes than a short one, beyond its own input and output."""
    lstm, peaks = (
        pylstm.load(models.make_model(4, 16, 3, direction, **models.VARIANTS[variant]), precision=precision),
        [],
    )
    x = np.full((1_200_000, 4), 0.5, np.float64 if layout == "converted" else lstm.dtype)
    for T in (len(x) // 4, len(x)):
        arguments = {"offsets": {"offsets": [0, 5, T]}, "lengths": {"lengths": [T - 1]}}.get(layout, {})
        getattr(lstm, method)(x[:T], **arguments)
        peaks.append(read_process_status("VmHWM") - (method == "__call__") * T * 16 * lstm.dtype.itemsize)
    return peaks[1] - peaks[0]


@pytest.mark.parametrize(
    "arguments",
    [
        ("final", "forward", "float32", "dense"),
        ("final", "reverse", "float64", "offsets"),
        ("final", "forward", "int16", "lengths"),
        ("__call__", "forward", "float32", "dense"),
        ("__call__", "forward", "float32", "dense", "gru"),
        ("final", "reverse", "float32", "offsets", "gru_reset_before"),
    ],
    ids="-".join,
)
def test_memory_is_independent_of_sequence_length(arguments):
    assert run_isolated(measure_peak_growth, *arguments) < 3 * MB  # one int64 for each further step would be 7 MB


def measure_growth_over_shapes():
    lstm, x = pylstm.LSTM(models.make_model(8, 32, 2, "both")), models.random_normal(4, 200, 8)
    lstm(x), lstm(x, lengths=[200] * 4)
    before = read_process_status("VmRSS")
    for T in range(200, 0, -1):
        for B in (1, 2, 4):
            lstm(x[:B, :T]), lstm(x[:B, :T], lengths=[T] * B)
    return read_process_status("VmRSS") - before


def test_memory_does_not_grow_with_each_new_shape():
    assert run_isolated(measure_growth_over_shapes) < 2 * MB


def measure_growth_over_models():
    weights, x, sizes = models.make_model(128, 256, 2), models.random_normal(4, 3, 128), []
    for _ in range(40):
        pylstm.LSTM(weights).trace(x)
        sizes.append(read_process_status("VmRSS"))
    return min(sizes[-10:]) - max(sizes[:10])


def test_deleted_model_frees_memory():
    assert run_isolated(measure_growth_over_models) < 4 * MB
