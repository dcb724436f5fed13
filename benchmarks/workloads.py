"""The shapes that the benchmark runs."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from pylstm.bench.case import BenchmarkCase, sample_ragged_lengths
from pylstm.kind import Kind
from pylstm.weights import Weights, bidirectional, from_arrays, stack

MAX_FLOPS = 20e9  # in one call on a random shape


@dataclass(frozen=True)
class Workload:
    name: str
    example: str  # the kind of model that has this shape
    I: int
    H: int
    layers: int
    B: int
    T: int
    direction: str = "forward"  # or "reverse" or "both"
    ragged: bool = False
    step: bool = False  # one step from a given state, through each library's call for that
    kind: str = "lstm"

    @property
    def gate_count(self) -> int:
        return len(Kind(self.kind).gates)

    @property
    def shape(self) -> str:
        notes = [f"{self.layers} layers"] * (self.layers > 1) + ["ragged"] * self.ragged
        notes += {"forward": [], "reverse": ["reverse"], "both": ["bidirectional"]}[self.direction]
        return ", ".join([f"{self.I} -> {self.H}, B {self.B}, T {self.T}", *notes])

    def create_lengths(self, seed: int) -> np.ndarray:
        return sample_ragged_lengths(self.B, self.T, self._create_rng(seed)) if self.ragged else np.full(self.B, self.T)

    def count_flops(self, seed: int) -> int:
        D = 2 if self.direction == "both" else 1
        columns = self.I + self.H + (self.layers - 1) * (D + 1) * self.H
        return 2 * int(self.create_lengths(seed).sum()) * D * self.gate_count * self.H * columns

    def create_weights(self, seed: int, **options: Any) -> Weights:
        """Uniform within 1 / sqrt(H), as torch initializes them. `options` are for `from_arrays`."""
        rng, H = self._create_rng(seed), self.H
        P = len(options["projection"]) if "projection" in options else H

        def create_cell(I: int) -> Weights:
            W, R, b = ((2 * rng.random((self.gate_count * H, n), np.float32) - 1) * H**-0.5 for n in (I, P, 1))
            return from_arrays(W, R, b[:, 0], reverse=self.direction == "reverse", kind=self.kind, **options)

        layers: list[Weights] = []
        for _ in range(self.layers):
            I = layers[-1].output_size if layers else self.I
            layers.append(bidirectional(create_cell(I), create_cell(I)) if self.direction == "both" else create_cell(I))
        return stack(*layers)

    def create_case(self, seed: int, **options: Any) -> BenchmarkCase:
        return BenchmarkCase.create_random(
            self.create_weights(seed, **options), self.create_lengths(seed), np.random.default_rng(seed), self.step
        )

    def _create_rng(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, zlib.crc32(self.name.encode())])


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("step-1", "Silero VAD, one stream", 128, 128, 1, 1, 1, step=True),
        Workload("step-64", "64 streams", 128, 128, 1, 64, 1, step=True),
        Workload("amp", "audio effect", 1, 32, 1, 1, 4096),
        Workload("forecast", "time series", 16, 64, 2, 32, 96),
        Workload("ocr", "text line", 512, 256, 2, 1, 80, "both"),
        Workload("tts", "Kokoro", 640, 256, 1, 1, 200, "both"),
        Workload("speaker", "voice embedding", 40, 256, 3, 8, 160),
        Workload("tagger", "sentences", 300, 256, 1, 32, 60, "both", ragged=True),
        Workload("events", "event logs", 32, 128, 1, 256, 200, ragged=True),
        Workload("db-256", "DeepBench", 256, 256, 1, 1, 150),
        Workload("db-512", "DeepBench", 512, 512, 1, 1, 25),
        Workload("db-1024", "DeepBench", 1024, 1024, 1, 4, 25),
        Workload("bulk", "large batch", 512, 512, 1, 64, 50),
    )
}


def create_random_workloads(count: int, seed: int) -> list[Workload]:
    """Log-uniform shapes, drawn again while a call is above `MAX_FLOPS`. A larger count only adds to the list."""
    rng = np.random.default_rng(seed)
    workloads: list[Workload] = []
    while len(workloads) < count:
        I, H, B, T = (round(math.exp(x)) for x in rng.uniform(np.log([1, 8, 1, 1]), np.log([1000, 1500, 500, 3000])))
        layers, direction = int(rng.integers(1, 5)), str(rng.choice(["forward", "reverse", "both"]))
        ragged = bool(rng.integers(2)) and B > 1 and T > 1
        workload = Workload(f"random-{len(workloads)}", "", I, H, layers, B, T, direction, ragged)
        if workload.count_flops(seed) <= MAX_FLOPS:
            workloads.append(workload)
    return workloads
