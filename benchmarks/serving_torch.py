"""Whole torch models.

Each model runs with `pylstm.torch.accelerate` and without, in one process, on torch's default threads. The tagger is
an embedding (300), a BiLSTM (256) and a linear layer, on 32 packed sentences of up to 60 words. The quantized one is
from `quantize_dynamic`, on both sides. The streaming model is one recurrent module (128 -> 128) and a linear layer, on
one frame. The predictor is a transducer's `nn.LSTM` (2 x 640), on one token. "Frozen" is `frozen=True`. medaka is
Oxford Nanopore's trained model `r1041_e82_400bps_sup_v5.2.0` (a 2-layer BiGRU of 128 and a classifier), on chunks of
10,000 positions of a simulated pileup. Its errors are the largest differences from float64 in the GRU's output and in
a probability. This GRU amplifies any rounding at a few positions.
"""

from __future__ import annotations

import copy
import io
import tarfile
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.report import ResultLine, report_speedup, summarize_speedups
from pylstm.bench.timing import measure_interleaved
from pylstm.torch import accelerate

_MEDAKA_ARCHIVE = "data/r1041_e82_400bps_sup_v5.2.0_model_pt.tar.gz"


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(20_000, 300), nn.Linear(512, 17)
        self.rnn = nn.LSTM(300, 256, batch_first=True, bidirectional=True)

    def forward(self, words: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            return self.head(self.rnn(self.embed(words))[0])
        packed = pack_padded_sequence(self.embed(words), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0])


class Detector(nn.Module):
    def __init__(self, rnn: nn.LSTM | nn.LSTMCell) -> None:
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(rnn.hidden_size, 1)

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        y, final_state = self.rnn(x, state)
        return self.head(y), final_state if isinstance(self.rnn, nn.LSTM) else (y, final_state)


class Consensus(nn.Module):
    """Its attribute names match medaka's checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.linear = nn.GRU(10, 128, 2, batch_first=True, bidirectional=True), nn.Linear(256, 5)

    def forward(self, counts: Tensor) -> Tensor:
        return self.linear(self.gru(counts)[0]).softmax(-1)


def simulate_pileup(chunks: int, seed: int, depth: int = 30) -> Tensor:
    """For each position, the fraction of reads with each base on each strand (acgtACGT), or with a deletion (dD).

    The per-base error rate is 2%. One position in eight is an insertion, which only a few reads have.
    """
    rng, shape = np.random.default_rng(seed), (chunks, 10_000)
    probabilities = np.eye(5)[rng.integers(0, 4, shape)] * 0.975 + 0.005
    strands = rng.multinomial(depth // 2, probabilities, (2, *shape)).astype(np.float32)
    inserted = rng.random(shape) < 1 / 8
    strands[:, inserted] = rng.poisson([0.15] * 4 + [0], strands[:, inserted].shape)
    return torch.from_numpy(np.concatenate([*strands[..., :4], *strands[..., 4:]], -1) / depth)


def create_sentences(seed: int) -> tuple[Tensor, Tensor]:
    """32 padded sentences, and their lengths."""
    lengths = np.random.default_rng(seed).lognormal(np.log(60 / 3.5), 0.6, 32).round().clip(1, 60).astype(np.int64)
    lengths[0] = 60
    return torch.randint(20_000, (32, 60)), torch.from_numpy(lengths)


def run_benchmark(rounds: int, seed: int) -> list[ResultLine]:
    torch.manual_seed(seed)
    with torch.inference_mode():
        lines = [
            report_speedup(label, *measure_model(rounds, *case, **options))
            for label, case, options in _create_model_cases(seed)
        ]
        details = [
            report_speedup(label, *measure_model(rounds, *case))._replace(detail=True)
            for label, case in _create_module_cases()
        ]
        return [
            *lines,
            *details,
            summarize_speedups("Bare modules of unfavorable sizes", details),
            *measure_medaka(seed),
        ]


def measure_model(
    rounds: int, model: nn.Module, arguments: tuple[Any, ...], tolerance: float = 1e-4, **options: Any
) -> tuple[float, float]:
    # Both sides read the same weights, since the address of a large tensor affects its speed.
    accelerated = copy.deepcopy(model.eval(), {id(weight): weight for weight in model.parameters()})
    accelerate(accelerated, **options)
    torch.testing.assert_close(accelerated(*arguments), model(*arguments), atol=tolerance, rtol=tolerance)
    seconds = measure_interleaved(
        {"pylstm": lambda: accelerated(*arguments), "peer": lambda: model(*arguments)}, rounds
    )
    return seconds["pylstm"], seconds["peer"]


def measure_medaka(seed: int, rounds: int = 3) -> list[ResultLine]:
    if not (package := find_spec("medaka")):
        return [ResultLine("medaka", "not measured: needs `pip install --no-deps medaka`")]
    model, x = Consensus().eval(), simulate_pileup(8, seed)
    with tarfile.open(Path(str(package.origin)).parent / _MEDAKA_ARCHIVE) as archive:
        model.load_state_dict(torch.load(io.BytesIO(archive.extractfile("model/weights.pt").read()), "cpu"))  # type: ignore[union-attr]
    lines = [report_speedup("medaka, one chunk", *measure_model(1, model, (x[:1],)))]
    models = {"torch": model} | {precision: copy.deepcopy(model) for precision in ("float32", "int16", "int8")}
    for precision in list(models)[1:]:
        accelerate(models[precision], precision=precision)
    float64_model = copy.deepcopy(model).double()
    expected_y, expected_p = float64_model.gru(x.double())[0], float64_model(x.double())
    seconds = measure_interleaved({name: partial(variant, x) for name, variant in models.items()}, rounds)
    errors = {}
    for name, variant in models.items():
        y, p = variant.gru(x)[0], variant(x)
        changed = f"{int((p.argmax(-1) != expected_p.argmax(-1)).sum())} of {p[..., 0].numel():,} bases changed"
        errors[name] = f"errors {(y - expected_y).abs().max():.1e} and {(p - expected_p).abs().max():.1e}, {changed}"
    errors["float32"] += f" (torch's own float32: {errors.pop('torch')})"
    for precision, error in errors.items():
        line = report_speedup(f"medaka, 8 chunks, {precision}", seconds[precision], seconds["torch"])
        lines.append(line._replace(text=f"{line.text}; {error}"))
    return lines


def _create_model_cases(seed: int) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    tagger, (words, lengths) = Tagger(), create_sentences(seed)
    yield "The tagger", (tagger, (words, lengths)), {}
    yield "The tagger on one sentence of 20 words", (tagger, (words[:1, :20],)), {}
    yield "The tagger on a full batch, not packed", (tagger, (words,)), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated its own quantization
        quantized = torch.ao.quantization.quantize_dynamic(tagger, {nn.LSTM})
    yield "The quantized tagger", (quantized, (words, lengths)), {"tolerance": 0.05}
    for module_class in (nn.LSTMCell, nn.LSTM):
        model, x = Detector(module_class(128, 128)), torch.randn(1, 128)
        case = model, (x, model(x)[1])
        yield f"The streaming model with `nn.{module_class.__name__}`, frozen", case, {"frozen": True}
        yield f"The streaming model with `nn.{module_class.__name__}`", case, {}
    predictor, token = nn.LSTM(640, 640, 2), torch.randn(1, 1, 640)
    step = predictor, (token, predictor(token)[1])
    yield "The predictor, frozen", step, {"frozen": True}
    yield "The predictor, frozen, int8", step, {"frozen": True, "precision": "int8", "tolerance": 0.05}


def _create_module_cases() -> Iterator[tuple[str, Any]]:
    """Sizes at which the comparison of the weights costs most, or torch is fastest."""
    for H, B in ((8, 1), (128, 1), (256, 1), (1024, 1), (512, 8), (512, 256)):
        yield f"`nn.LSTMCell` of {H} at batch {B}", (nn.LSTMCell(H, H), (torch.randn(B, H),))
    for H, T, B in ((8, 1, 1), (1024, 1, 1), (512, 50, 64)):
        yield f"`nn.LSTM` of {H} at batch {B}, T {T}", (nn.LSTM(H, H), (torch.randn(T, B, H),))
    for H, T, B in ((128, 1, 1), (1024, 1, 32)):
        yield f"`nn.GRU` of {H} at batch {B}, T {T}", (nn.GRU(H, H), (torch.randn(T, B, H),))
