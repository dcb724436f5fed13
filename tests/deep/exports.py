"""Exports random models to ONNX. Each entry that pylstm finds must match the framework, or be refused.

python -m tests.deep.exports torchscript 100 [FIRST_SEED]       # or dynamo; or keras or tf_keras, through tf2onnx
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np

from tests.deep.layer_calls import LayerCall, count_outcomes


def generate_torch_exports(exporter, count, first_seed, path):
    from tests.deep.torch_builder import RandomModel

    for seed in range(first_seed, first_seed + count):
        model = RandomModel(seed)
        try:
            model.export_onnx(path, dynamo=exporter == "dynamo")
        except Exception:
            yield seed, model.features, None
        else:
            yield seed, model.features, model.record_calls()


def generate_keras_exports(package, count, first_seed, path):
    import onnxruntime
    import tensorflow
    import tf2onnx

    from tests.deep.keras_builder import generate_models

    for seed, generated in generate_models(import_module(package), count, first_seed, exportable=True):
        specs = [tensorflow.TensorSpec((None, *x.shape[1:]), name=f"x{k}") for k, x in enumerate(generated.inputs)]
        forward = tensorflow.function(
            lambda *x, model=generated.model: model(list(x) if x[1:] else x[0], training=False)
        )
        try:
            tf2onnx.convert.from_function(forward, specs, opset=15, output_path=str(path))
            (y,) = onnxruntime.InferenceSession(path).run(None, {f"x{k}": x for k, x in enumerate(generated.inputs)})
            np.testing.assert_allclose(y, forward(*generated.inputs), 1e-4, 1e-4)  # tf2onnx has mistakes of its own
        except Exception:
            yield seed, generated.features, None
        else:
            yield (
                seed,
                generated.features,
                [part for use in generated.record_calls() for part in _expand_keras_call(use)],
            )


def _expand_keras_call(use):
    """The call as a whole, and each direction or stacked cell of it, which tf2onnx may write apart."""
    layer, x = use.layer, use.x
    if hasattr(layer, "forward_layer"):
        directions = layer.forward_layer, layer.backward_layer
        yield LayerCall([_get_recurrent_kernel(direction.cell) for direction in directions], x, None, use.y)
        ys = [np.array(directions[0](x)), np.array(directions[1](x))[:, ::-1]]
        for y in (np.concatenate(ys, -1), sum(ys)):  # with the merge outside, or a mean's halving
            yield LayerCall([_get_recurrent_kernel(direction.cell) for direction in directions], x, None, y)
        yield from (
            LayerCall([_get_recurrent_kernel(direction.cell)], x, None, y, bool(k), bool(k))
            for k, (direction, y) in enumerate(zip(directions, ys, strict=True))
        )
        return
    backwards, cells = layer.go_backwards, getattr(layer.cell, "cells", [layer.cell])
    for cell in cells:
        y = _run_cell(cell, x[:, ::-1] if backwards else x, use.state)
        yield LayerCall([_get_recurrent_kernel(cell)], x, None, y, backwards)
        x, backwards = y, False
    np.testing.assert_allclose(y if use.y.ndim == 3 else y[:, -1], use.y, 1e-4, 1e-4)


def _get_recurrent_kernel(cell):
    return np.array(cell.recurrent_kernel)


def _run_cell(cell, x, state):
    from tensorflow import constant

    state, ys = state or [np.zeros((len(x), cell.units), "f")] * (1 + ("LSTM" in type(cell).__name__)), []
    for frame in x.swapaxes(0, 1):
        y, state = cell(constant(frame), list(map(constant, state)))
        ys.append(np.array(y))
    return np.stack(ys, 1)


def main(exporter, count, first_seed=0):
    source, totals = generate_keras_exports if "keras" in exporter else generate_torch_exports, Counter()
    with tempfile.TemporaryDirectory() as directory:
        for seed, features, uses in source(exporter, int(count), int(first_seed), path := Path(directory, "m.onnx")):
            counts = count_outcomes(path, uses) + Counter(models=1) if uses else Counter({"not exported": 1})
            if counts["WRONG"] or counts["MISSED"]:
                print(f"seed {seed}: {dict(counts)}, with {sorted(features)}")
            totals += counts
    print(f"{exporter}: {', '.join(f'{number} {outcome}' for outcome, number in totals.most_common())}")
    return bool(totals["WRONG"] or totals["MISSED"] or not totals["matched"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    sys.exit(main(*sys.argv[1:]))
