"""pylstm's public call, with its default thread count unless the backend sets a limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pylstm.bench.backends import Backend, Variant
from pylstm.bench.case import BenchmarkCase
from pylstm.lstm import Recurrent


def create_variants(backend: Backend, case: BenchmarkCase, threads: Sequence[int]) -> Iterator[Variant]:
    weights = replace(case.weights, time_major=False)  # the layout of `pad_input`
    lstm = Recurrent.from_weights(weights, precision=backend.precision, threads=backend.threads)
    yield Variant(lstm.engine, backend.threads, bind_call(lstm, case, backend.reuse), lambda out: case.to_result(*out))


def bind_call(lstm: Recurrent, case: BenchmarkCase, reuse: bool = False) -> Callable[[], Any]:
    """A step, a dense batch, or a ragged one with offsets."""
    x, state, offsets = case.x, case.state, case.offsets
    if case.is_step:
        out = lstm.step(x, state)
        return (lambda: lstm.step(x, state, out=out)) if reuse else (lambda: lstm.step(x, state))
    if case.is_ragged:
        return lambda: lstm(x, offsets=offsets)
    dense = case.pad_input()
    return lambda: lstm(dense)
