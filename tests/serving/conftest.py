import pytest


@pytest.fixture
def small_batches(monkeypatch):
    """Batches of a few steps, so that a small data set takes many."""
    monkeypatch.setattr("pylstm.datasets.job.BATCH_VALUES", 64)
