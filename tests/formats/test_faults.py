"""Files that are easy to misread give their framework's numbers, or are refused for the true reason."""

import json
from pathlib import Path

import numpy as np
import pytest

import pylstm
from tests.compare import assert_close

FAULTS = Path(__file__).parents[1] / "faults"
# For each case that may be refused and is, what the error must say.
REASONS = {
    "keras_weights_only_relu": "does not record.*activation",
    "mxnet_relu_cell": "applies relu.*Pass activation=",
    "tf1_bidi_shared": "does not record.*each cell ran once in each direction",
    "tf1_named": "does not record.*'rnn/encoder_cell' is an LSTMCell",
    "tf1_repeated": "does not record.*each cell ran once, with no wrapper",
}
# What a caller who knows the model passes to get its numbers.
REQUIRED_OPTIONS = {"keras_weights_only_relu": {"activation": "relu"}, "mxnet_relu_cell": {"activation": "relu"}}
REQUIRED_OPTIONS |= {"tf1_bidi_shared": {"assume_defaults": True}, "tf1_named": {"assume_defaults": True}}
REQUIRED_OPTIONS |= {"tf1_repeated": {"assume_defaults": True, "name": ["rnn", "rnn"]}}


def check_case(name, /, **options):
    case, expected = json.loads((FAULTS / name / "case.json").read_text()), np.load(FAULTS / name / "expected.npz")
    model = pylstm.load(FAULTS / name / case["source"], **case["load"], **options)
    assert_close(model(expected["x"], time_major=False)[0], expected["y"])


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FAULTS.glob("*/case.json")))
def test_matches_framework_or_reports_reason(name):
    if name not in REASONS:
        return check_case(name)
    assert json.loads((FAULTS / name / "case.json").read_text())["may_refuse"]
    with pytest.raises(pylstm.FormatError, match=REASONS[name]):
        check_case(name)


@pytest.mark.parametrize("name", REQUIRED_OPTIONS)
def test_matches_framework_with_required_options(name):
    check_case(name, **REQUIRED_OPTIONS[name])
