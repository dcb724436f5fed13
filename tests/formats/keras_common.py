"""Helpers for the tests that build Keras models. Importing this skips the test module if Keras is missing."""

import os

import pytest

import pylstm
from tests import models
from tests.compare import assert_close

os.environ.setdefault("KERAS_BACKEND", "torch")
keras = pytest.importorskip("keras")
layers = keras.layers
X = models.random_normal(2, 4, 5)


def make_lstm(units, name=None, **options):
    return layers.LSTM(units, return_sequences=True, name=name, **options)


def randomize_weights(model):
    model.set_weights([models.random_normal(*w.shape, seed=index) / 3 for index, w in enumerate(model.get_weights())])
    return model


def make_sequential(*stack):
    return randomize_weights(keras.Sequential([keras.Input((None, 5)), *stack]))


def assert_matches_keras(source, model, **arguments):
    assert_close(pylstm.load(source, **arguments)(X)[0], model(X))
