"""Random models in real Keras 2 and 3. The versions differ in how they number, name and share layers in a file."""

import pytest

from tests.deep.frameworks import run_module

MODEL_COUNT = 40


@pytest.mark.parametrize(
    ("environment", "package"),
    [("tensorflow", "keras"), ("tensorflow", "tf_keras"), ("tensorflow216", "keras")],
)
def test_entries_match_keras(environment, package):
    run_module(environment, "tests.deep.keras_readers", package, MODEL_COUNT)
