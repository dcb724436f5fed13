"""`python -m tests.gpu.hardware.torch_benchmark [--compile-only] [TABLE...]`: a module with `accelerate` and without.

Ragged input is a PackedSequence on both sides. TF32 is off, except in the tables that use torch's defaults. A whole
training step is the forward pass, a linear head, the loss, the backward pass and Adam.
"""

import argparse
import copy
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.workloads import WORKLOADS
from pylstm.torch import accelerate
from tests.gpu.hardware.benchmark import LARGE, TRAINING, draw_workloads
from tests.gpu.hardware.timing import print_table, time_calls
from tests.gpu.harness import IS_DRY_RUN
from tests.torch.common import flatten_result

DEVICE = "cpu" if IS_DRY_RUN else "cuda"
STEPS = [workload for workload in (*WORKLOADS.values(), *LARGE) if workload.step]
TABLES = {
    "lstm": (WORKLOADS.values(), {}),
    "gru": ([replace(workload, kind="gru") for workload in WORKLOADS.values()], {}),
    "cells": (STEPS, {"is_cell": True}),
    "large": (LARGE, {}),
    "random": (draw_workloads(24, 0), {}),
    "training": (TRAINING, {"mode": "gradients"}),
    "random-training": (draw_workloads(12, 1), {"mode": "gradients"}),
    "whole-steps": (TRAINING, {"mode": "whole step"}),
    "whole-steps-default-tf32": (TRAINING, {"mode": "whole step"}),
    "whole-steps-autocast": (TRAINING, {"mode": "whole step", "autocast": True}),
    "autocast": (WORKLOADS.values(), {"autocast": True}),
}


class ModuleComparison:
    def __init__(self, workload, mode="inference", is_cell=False, autocast=False):
        if IS_DRY_RUN:
            workload = replace(workload, I=3, H=5, B=min(workload.B, 3), T=min(workload.T, 4))
        self.workload, self._mode, self._autocast = workload, mode, autocast
        options = {} if is_cell else {"num_layers": workload.layers, "bidirectional": workload.direction == "both"}
        reference = getattr(nn, workload.kind.upper() + "Cell" * is_cell)(workload.I, workload.H, **options)
        head = nn.Linear(workload.H * (1 + (workload.direction == "both")), 1)
        models = [copy.deepcopy(nn.ModuleList([reference, head])).to(DEVICE) for _ in range(2)]
        self.calls = accelerate(models[1]).calls["0"]
        self._arguments = self._create_arguments(models[0][0], is_cell)
        self._functions = [self._create_function(model) for model in models]
        self._first_result = self._functions[1]()  # compiles the kernels

    def measure_times(self):
        """Check pylstm's results against torch's, and return a row for `print_table`."""
        for actual, expected in zip(self._first_result, self._functions[0](), strict=True):
            bound = (2e-2 if self._autocast else 5e-3) * max(expected.abs().max(), 1)
            assert (actual - expected).abs().max() <= bound, self.workload
        return self.workload.name, *time_calls(*self._functions), ", ".join(self.calls)

    def _create_arguments(self, module, is_cell):
        workload = self.workload
        x = torch.randn(*[workload.T] * (not is_cell), workload.B, workload.I, device=DEVICE)
        if workload.ragged:
            x = pack_padded_sequence(x, torch.from_numpy(workload.create_lengths(0)).clamp(max=len(x)), False, False)
        flatten_result(x)[0].requires_grad_(self._mode == "gradients")
        if not workload.step:
            return (x,)
        with torch.no_grad():
            return x, module(x) if is_cell else module(x)[1]

    def _create_function(self, model):
        """It does little besides the call, since a step takes only tens of microseconds."""
        (module, head), arguments = model.requires_grad_(self._mode != "inference"), self._arguments
        optimizer, leaves = torch.optim.Adam(model.parameters()), [flatten_result(arguments)[0], *module.parameters()]

        def run_forward():
            y = module(*arguments)
            y = y[0] if type(y) is tuple else y
            return [y.data if self.workload.ragged else y]

        def run_both_passes():
            (y,) = run_forward()
            return torch.autograd.grad(y, leaves, y.detach())

        def run_whole_step():
            optimizer.zero_grad()
            (y,) = run_forward()
            head(y.float()).square().mean().backward()
            optimizer.step()
            return [y.detach()]

        def run_under_autocast(function=run_forward):
            with torch.autocast(DEVICE, torch.float16, enabled=not IS_DRY_RUN):
                return function()

        if self._autocast:
            run_forward = run_under_autocast
        return {"inference": run_forward, "gradients": run_both_passes, "whole step": run_whole_step}[self._mode]


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache, and time nothing")
    parser.add_argument("tables", nargs="*", default=["lstm", "gru", "training", "whole-steps-default-tf32"])
    command = parser.parse_args(arguments)
    with ThreadPoolExecutor(1 if IS_DRY_RUN else os.cpu_count()) as pool:
        for name in command.tables:
            workloads, options = TABLES[name]
            torch.backends.cudnn.allow_tf32 = name.endswith("default-tf32")
            comparisons = list(pool.map(partial(ModuleComparison, **options), workloads))
            if not command.compile_only:
                print_table(f"accelerate: {name}", map(ModuleComparison.measure_times, comparisons))


if __name__ == "__main__":
    main()
