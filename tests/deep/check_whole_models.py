"""Predictions of random whole models, compared with real Keras 2 and 3. A model must match or be rejected."""

from collections import Counter

import pytest

from tests.deep.frameworks import run_module
from tests.whole.cases import check_directory


# Keras 3.3 propagates a mask through recurrent layers, and Keras 3.16.0 does not.
@pytest.mark.parametrize(
    ("environment", "package"), [("tensorflow", "keras"), ("tensorflow216", "keras"), ("tensorflow", "tf_keras")]
)
@pytest.mark.parametrize(("generator", "count"), [("keras_chains", 120), ("keras_graphs", 120), ("keras_text", 30)])
def test_predictions(environment, package, generator, count, tmp_path):
    run_module(environment, f"tests.deep.{generator}", package, tmp_path / "cases", count)
    verdicts = Counter()
    for expected in sorted(tmp_path.glob("cases/*/expected.npz")):
        print("Seed", expected.parent.name, end=": ")
        verdict, reason = check_directory(expected.parent, tmp_path)
        print(verdict, reason)
        verdicts[verdict] += 1
    print(f"{generator} with {package} in {environment}: {dict(verdicts)}")
    assert verdicts.total() > 0.6 * count and verdicts["rejected"] < 0.05 * count
