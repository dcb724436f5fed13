"""The whole models that `serving_onnx` times, each with its inputs. Those exported from torch have random weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import published

Feed = dict[str, np.ndarray]


class Model(NamedTuple):
    create: Callable[[Path, int], tuple[Path, Feed]]  # given a free path and a seed
    precisions: tuple[str | None, ...] = (None,)
    large: bool = False  # whether its memory and load time are worth reporting


class Forecaster(nn.Module):
    def __init__(self, recurrent: nn.RNNBase) -> None:
        super().__init__()
        self.recurrent, self.head = recurrent, nn.Linear(recurrent.hidden_size, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.recurrent(x)[0][:, -1])


class Predictor(nn.Module):
    """The prediction network of a transducer for speech, which is called once for each token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(1025, 640), nn.LSTM(640, 640, 2)

    def forward(self, token: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        y, (h, c) = self.lstm(self.embed(token), (h, c))
        return y, h, c


def _export_model(path: Path, model: nn.Module, batch_axis: int, **inputs: Tensor) -> tuple[Path, Feed]:
    arguments: Any = (*inputs.values(),)
    axes = {name: {batch_axis: "batch"} for name in inputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), arguments, path, input_names=[*inputs], dynamic_axes=axes, dynamo=False)
    return path, {name: tensor.numpy() for name, tensor in inputs.items()}


def _create_forecaster(kind: Any, I: int, H: int, layers: int, T: int, path: Path, seed: int) -> tuple[Path, Feed]:
    torch.manual_seed(seed)
    return _export_model(path, Forecaster(kind(I, H, layers, batch_first=True)), 0, x=torch.randn(1, T, I))


def _create_predictor(path: Path, seed: int) -> tuple[Path, Feed]:
    torch.manual_seed(seed)
    h, c = torch.randn(2, 2, 1, 640)
    return _export_model(path, Predictor(), 1, token=torch.tensor([[7]]), h=torch.tanh(h) / 2, c=c)


def _load_silero_frame(path: Path, seed: int) -> tuple[Path, Feed]:
    frame, state = published.read_silero_frames()[20:21].copy(), np.zeros((2, 1, 128), np.float32)
    return published.get_silero_path("silero_vad.onnx"), {
        "input": frame,
        "state": state,
        "sr": np.array(published.SAMPLE_RATE),
    }


def _load_kokoro(path: Path, seed: int) -> tuple[Path, Feed]:
    model, feed = published.load_kokoro(seed)
    return model, feed | {"input_ids": np.pad(feed["input_ids"][:, :24], ((0, 0), (0, 1)))}


MODELS = {
    "pyannote segmentation, 10 s of speech": Model(
        lambda *_: published.load_pyannote("model"), (None, "int16", "int8"), True
    ),
    "pyannote segmentation, from its published int8 file": Model(lambda *_: published.load_pyannote("model_quantized")),
    "DKSplit by ABTdomain, in int8, one name": Model(lambda _, seed: published.load_dksplit(1, seed)),
    "DKSplit, 32 names": Model(lambda _, seed: published.load_dksplit(32, seed)),
    "a transducer's predictor (2 x 640), one token": Model(_create_predictor, (None, "int16", "int8"), True),
    "a forecaster (8 -> 64 -> 64), 60 steps": Model(partial(_create_forecaster, nn.LSTM, 8, 64, 2, 60)),
    "a forecaster (1 -> 50), 30 steps": Model(partial(_create_forecaster, nn.LSTM, 1, 50, 1, 30)),
    "a GRU forecaster (16 -> 128), 96 steps": Model(partial(_create_forecaster, nn.GRU, 16, 128, 1, 96)),
    "Silero VAD, one frame": Model(_load_silero_frame),
    "Silero VAD's sequence model, three sentences": Model(lambda *_: published.load_silero_clip()),
    "Kokoro, five words": Model(_load_kokoro, large=True),
}
