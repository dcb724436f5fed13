import pytest


@pytest.fixture(params=["live", "m.keras", "m.h5"])
def save_model(request, tmp_path):
    """A function that returns a Keras model as each kind of source."""

    def save(model):
        if request.param == "live":
            return model
        model.save(tmp_path / request.param)
        return tmp_path / request.param

    return save
