"""Keras's side of `whole_keras`, for an interpreter that has TensorFlow.

Usage: python -m benchmarks.keras_peer MODEL X.npy OUT.npz SECONDS
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from timeit import timeit
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def main(model_path: str, input_path: str, output_path: str, seconds: str) -> None:
    model, windows = keras.saving.load_model(model_path), np.load(input_path)
    model.predict(windows[:1], verbose=0)
    results: dict[str, Any] = {"first prediction at": time.time()}
    compiled = tf.function(partial(model, training=False), jit_compile=True)
    predictors: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "predict": lambda x: model.predict(x, batch_size=len(x), verbose=0),
        "XLA": lambda x: compiled(x).numpy(),
    }
    for x in (windows[:1], windows):
        for name, predict in predictors.items():
            results[f"{name} {len(x)} y"], times = predict(x), list[float]()  # this call traces and compiles
            while sum(times) < float(seconds) or len(times) < 5:
                times.append(timeit(partial(predict, x), number=1))
            results[f"{name} {len(x)}"] = median(times)
    np.savez(output_path, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
