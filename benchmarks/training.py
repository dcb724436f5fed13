"""Training through torch.

The typical models are bare `nn.LSTM` or `nn.GRU` layers, from 2 x 50 to 2 x 650 hidden units. Each time is one forward
and one backward pass, with the gradients of the input and of every weight. torch runs with oneDNN, at its best thread
count, and ragged input is packed. Both sides run with glibc's trimming and mmap turned off, which would otherwise cost
torch up to 4x in page faults. The whole run has a new process, with the default allocator and thread count. Saved
memory is what autograd saves for the backward pass, and peak memory is the increase of a new process's resident size.
"""

from __future__ import annotations

import copy
import ctypes
import time
from collections.abc import Callable
from statistics import median_low
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.measurement import run_isolated
from benchmarks.memory import measure_peak_increase
from benchmarks.report import ResultLine, format_megabytes, report_speedup, summarize_speedups
from benchmarks.workloads import Workload
from pylstm.bench.machine import get_core_count, get_thread_counts
from pylstm.bench.timing import measure_interleaved, measure_median
from pylstm.torch import accelerate

LAYER_CLASSES = (nn.LSTM, nn.GRU)
WORKLOADS = (
    Workload("series", "", 1, 50, 2, 32, 60),
    Workload("forecast", "", 24, 128, 2, 64, 100),
    Workload("hydrology", "", 32, 256, 1, 64, 365),
    Workload("tagger", "", 300, 256, 1, 32, 60, "both", ragged=True),
    Workload("events", "", 32, 128, 1, 256, 200, ragged=True),
    Workload("policy", "", 64, 256, 1, 8, 128),
    Workload("online", "", 16, 64, 1, 1, 200),
    Workload("language model", "", 650, 650, 2, 20, 35),
)
OTHER_SHAPES = (
    Workload("tiny", "", 2, 8, 1, 4, 10),
    Workload("one step", "", 128, 256, 1, 64, 1),
    Workload("large batch", "", 10, 32, 2, 1024, 20),
    Workload("speech", "", 80, 320, 3, 4, 100, "both"),
    Workload("one wide sequence", "", 256, 512, 1, 1, 100),
    Workload("very wide", "", 1024, 1024, 1, 32, 10),
)
EPOCH_COUNT, BATCH_COUNT = 3, 100  # of the whole run

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_libc = ctypes.CDLL(None)
Step = Callable[[], Any]


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    memory_lines, run_line = _measure_memory(seed), _measure_whole_run(rounds, seed)  # with the default allocator
    disable_heap_trimming()
    lines = [run_line]
    groups = [
        (f"Typical models with `nn.{layer_class.__name__}`", WORKLOADS, [layer_class]) for layer_class in LAYER_CLASSES
    ]
    for label, workloads, layer_classes in (*groups, ("Unusual shapes with either", OTHER_SHAPES, LAYER_CLASSES)):
        details = [
            report_speedup(
                f"{workload.name} ({workload.shape}), {layer_class.__name__}",
                *measure_workload(workload, layer_class, rounds, seed),
            )._replace(detail=True)
            for workload in workloads
            for layer_class in layer_classes
        ]
        lines += [*details, summarize_speedups(label, details)]
    return [*lines, *memory_lines]


def disable_heap_trimming() -> None:
    _libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    _libc.mallopt(_M_MMAP_MAX, 0)


def create_steps(workload: Workload, layer_class: type[nn.Module], seed: int) -> tuple[Step, Step]:
    """A training step through pylstm and one through torch, on the same weights. Each returns the leaves."""
    torch.manual_seed(seed)
    reference = layer_class(workload.I, workload.H, workload.layers, bidirectional=workload.direction == "both")
    accelerated = copy.deepcopy(reference, {id(weight): weight for weight in reference.parameters()})
    accelerate(accelerated)
    module_input: Any = torch.randn(workload.T, workload.B, workload.I)
    if workload.ragged:
        module_input = pack_padded_sequence(
            module_input, torch.from_numpy(workload.create_lengths(seed)), enforce_sorted=False
        )
    x = (module_input.data if workload.ragged else module_input).requires_grad_()
    dy = torch.randn(*x.shape[:-1], workload.H * (2 if workload.direction == "both" else 1))
    leaves = [x, *reference.parameters()]

    def run_training_step(module: nn.Module) -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        y = module(module_input)[0]
        (y.data if workload.ragged else y).backward(dy)
        return leaves

    return lambda: run_training_step(accelerated), lambda: run_training_step(reference)


def measure_workload(workload: Workload, layer_class: type[nn.Module], rounds: int, seed: int) -> tuple[float, float]:
    pylstm_step, torch_step = create_steps(workload, layer_class, seed)
    gradients = [[leaf.grad for leaf in step()] for step in (pylstm_step, torch_step)]
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max(), f"{workload.name}: gradients differ"
    best_thread_count = min(
        get_thread_counts(), key=lambda thread_count: measure_median(_bind_thread_count(thread_count, torch_step), 0.05)
    )
    seconds = measure_interleaved(
        {
            "pylstm": _bind_thread_count(get_core_count(), pylstm_step),
            "peer": _bind_thread_count(best_thread_count, torch_step),
        },
        rounds,
        0.05,
    )
    return seconds["pylstm"], seconds["peer"]


def _bind_thread_count(thread_count: int, step: Step) -> Step:
    def run_step() -> Any:
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        return step()

    return run_step


def _measure_memory(seed: int) -> list[ResultLine]:
    saved_bytes = {
        f"{workload.name}, {layer_class.__name__}": [
            *map(_count_saved_bytes, create_steps(workload, layer_class, seed))
        ]
        for workload in WORKLOADS
        for layer_class in LAYER_CLASSES
    }
    fractions = [pylstm_bytes / torch_bytes for pylstm_bytes, torch_bytes in saved_bytes.values()]
    text = f"{min(fractions):.0%} to {max(fractions):.0%} of torch's"
    # The workloads with the most steps and with the most weights.
    extremes = [workload for workload in WORKLOADS if workload.name in ("hydrology", "language model")]
    lines = [ResultLine("Memory saved between the passes", text, saved_bytes)]
    for workload in extremes:
        pylstm_bytes, torch_bytes = (
            run_isolated(_measure_peak_memory, workload, step_index, seed) for step_index in range(2)
        )
        label = f"Peak memory in an LSTM's first step, {workload.name} ({workload.shape})"
        lines.append(
            ResultLine(
                label,
                f"{format_megabytes(pylstm_bytes)} against {format_megabytes(torch_bytes)}",
                {"pylstm": pylstm_bytes, "peer": torch_bytes},
            )
        )
    return lines


def _count_saved_bytes(step: Step) -> int:
    """The bytes that autograd saves for the backward pass, besides the input and the weights."""
    storages = {}

    def record_storage(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        leaf_addresses = {leaf.untyped_storage().data_ptr() for leaf in step()}
    return sum(size for address, size in storages.items() if address not in leaf_addresses)


def _measure_peak_memory(workload: Workload, step_index: int, seed: int) -> int:
    create_steps(OTHER_SHAPES[0], nn.LSTM, seed)[step_index]()  # loads the code
    return measure_peak_increase(create_steps(workload, nn.LSTM, seed)[step_index])


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = nn.LSTM(8, 64, 2, batch_first=True, dropout=0.1), nn.Linear(64, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(x)[0][:, -1])[:, 0]


def _train_forecaster(accelerated: bool, seed: int) -> tuple[float, float]:
    """The time and the final loss of a script's whole loop: shuffling, dropout, the loss, clipping and Adam."""
    torch.manual_seed(seed)
    x = torch.randn(32 * BATCH_COUNT, 96, 8)
    target = x[:, -10:, 0].sum(1).tanh() + x[:, -3, 1]
    model, losses = Forecaster(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)  # the first optimizer imports much of torch
    start = time.perf_counter()
    if accelerated:
        accelerate(model)
    for batch in (batch for _ in range(EPOCH_COUNT) for batch in torch.randperm(len(x)).split(32)):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x[batch]), target[batch])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return time.perf_counter() - start, sum(losses[-BATCH_COUNT:]) / BATCH_COUNT


def _measure_whole_run(rounds: int, seed: int) -> ResultLine:
    """Each run has its own process, since one library's allocations change the allocator's behavior for the other."""
    runs = [
        [run_isolated(_train_forecaster, accelerated, seed) for accelerated in (True, False)]
        for _ in range(min(rounds, 3))
    ]
    (pylstm_seconds, pylstm_loss), (torch_seconds, torch_loss) = map(median_low, zip(*runs, strict=True))
    line = report_speedup(
        f"A whole run of {EPOCH_COUNT * BATCH_COUNT} steps, for a forecaster with two layers of 64",
        pylstm_seconds,
        torch_seconds,
    )
    return line._replace(text=f"{line.text}, ending at a loss of {pylstm_loss:.4f} against {torch_loss:.4f}")
