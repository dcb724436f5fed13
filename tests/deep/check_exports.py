"""Random models through the real exporters to ONNX."""

import pytest

from tests.deep import exports
from tests.deep.frameworks import run_module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("exporter", "models"), [("torchscript", 500), ("dynamo", 100)])
def test_exports_from_torch(exporter, models):
    assert not exports.main(exporter, models)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_exports_from_keras(package):
    run_module("tensorflow", "tests.deep.exports", package, 50)
