"""One workload as the same job for torch and for pylstm's public call. Input and results stay on the GPU.

Ragged input is a PackedSequence for torch, and flat rows with a plan for pylstm, both made beforehand. For one step,
torch gets the faster of its layer and its cell. Training is the forward pass and the gradients of x and the weights.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from pylstm import SequencePlan
from pylstm.runtime.state import map_arrays
from pylstm.support import cuda
from tests import models
from tests.compare import to_numpy
from tests.gpu.checks import load_on_gpu
from tests.gpu.hardware.timing import time_calls
from tests.gpu.harness import IS_DRY_RUN

# Of the largest expected value. They allow for torch's own error, which is largest in cuDNN's small-H algorithm.
_TOLERANCES, _GRADIENT_TOLERANCE = {"float32": 1e-4, "float16": 2e-2}, 1e-3


class Comparison:
    """torch has no peepholes, so it runs the same shape without them, and the results are then not compared."""

    def __init__(self, workload, precision="float32", training=False, peepholes=False):
        if IS_DRY_RUN:
            workload = replace(workload, I=3, H=5, B=min(workload.B, 3), T=min(workload.T, 4))
        self.workload, self._precision, self._training, self._peepholes = workload, precision, training, peepholes
        sizes = workload.I, workload.H, workload.layers, workload.direction
        self._make_weights = partial(models.make_model, *sizes, kind=workload.kind, gain=0.5)
        self._weights, self._plan = self._make_weights(), SequencePlan.from_lengths(workload.create_lengths(0))
        rng = np.random.default_rng(0)
        shape = (self._plan.row_count,) if workload.ragged else (workload.T, workload.B)
        self._x = rng.standard_normal((*shape, workload.I), np.float32).astype(precision)
        self._dy = rng.standard_normal((*shape, self._weights.output_size), np.float32) if training else None
        self._state = models.random_state(self._weights, workload.B, dtype=precision) if workload.step else None
        self.model, self._call = self._prepare_pylstm()
        self._call()  # compiles the kernels

    def measure_times(self):
        """Check pylstm's results against torch's, and return a row for `print_table`."""
        torch_calls = self._prepare_torch()
        if not self._peepholes:
            self._check_results(torch_calls[0]())
        *torch_seconds, seconds = time_calls(*torch_calls, self._call)
        return self.workload.name, min(torch_seconds), seconds, "" if self._training else self.model.engine

    def _prepare_pylstm(self):
        xp, workload = cuda.get_cupy(), self.workload
        model = load_on_gpu(self._make_weights(peepholes=True) if self._peepholes else self._weights, self._precision)
        x, layout = xp.asarray(self._x), {"plan": self._plan} if workload.ragged else {"time_major": True}
        if workload.step:
            return model, partial(model.step, x[0], map_arrays(xp.asarray, self._state))
        if not self._training:
            return model, partial(model, x, **layout)
        dy = xp.asarray(self._dy)

        def run_both_passes():
            y, _, backward = model.vjp(x, **layout)
            return y, backward(dy)

        return model, run_both_passes

    def _prepare_torch(self):
        """Return the calls to time. The first gives y and the gradients."""
        options = {"device": "cpu" if IS_DRY_RUN else "cuda", "dtype": getattr(torch, self._precision)}
        module = models.to_torch_module(self._weights).to(**options).requires_grad_(self._training)
        module.batch_first, to_tensor = False, partial(torch.tensor, **options)
        x = to_tensor(self._to_torch_order(self._x), requires_grad=self._training)
        state = None if self._state is None else map_arrays(to_tensor, self._state)
        inputs = PackedSequence(x, torch.tensor(self._plan.batch_sizes)) if self.workload.ragged else x
        module.train(self._training)

        def run_module():
            return module(inputs, state)[0].data, ()

        def run_both_passes():
            y = module(inputs, state)[0]
            y = y.data if self.workload.ragged else y
            return y, torch.autograd.grad(y, [x, *module.parameters()], dy)

        if self._training:
            dy = to_tensor(self._to_torch_order(self._dy))
            return [run_both_passes]
        if not self.workload.step:
            return [run_module]
        cell = getattr(torch.nn, f"{self._weights.kind.name}Cell")(x.shape[-1], self.workload.H, **options)
        return [run_module, partial(cell.requires_grad_(False), x[0], map_arrays(lambda part: part[0], state))]

    def _to_torch_order(self, rows):
        return self._plan.to_batch(rows) if self.workload.ragged else rows

    def _check_results(self, torch_results):
        (expected_y, expected_gradients), (y, gradients) = to_numpy(torch_results), self._call()
        self._check_array("y", self._to_torch_order(y.get()), expected_y, _TOLERANCES[self._precision])
        if self._training:
            arrays = [self._to_torch_order(gradients.x), *(d for cell in gradients.weights for d in cell.values())]
            for index, (actual, expected) in enumerate(zip(to_numpy(arrays), expected_gradients, strict=True)):
                self._check_array(f"gradient {index}", actual, expected, _GRADIENT_TOLERANCE)

    def _check_array(self, name, actual, expected, tolerance):
        error = np.abs(actual.ravel() - expected.ravel()).max()
        assert error <= tolerance * max(np.abs(expected).max(), 1), f"{self.workload}: {name} differs by {error:.1e}"
