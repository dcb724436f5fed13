import os

import pytest


@pytest.fixture(scope="session")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


@pytest.fixture(params=[None, 80], ids=["one batch", "small batches"])
def batch_limit(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("pylstm.models.pipeline.MAX_HOST_ELEMENTS", request.param)
        monkeypatch.setattr("pylstm.models.pipeline.MAX_GPU_ELEMENTS", request.param)
