"""Published models, and the real inputs of their LSTMs. No model ships with pylstm.

Silero VAD (Silero Team, MIT licence) comes from the `silero-vad` wheel, and Kokoro (hexgrad, Apache-2.0) and pyannote's
segmentation model (Hervé Bredin and CNRS, MIT licence) from Hugging Face. DKSplit by ABTdomain (CC BY 4.0) comes from
the `dksplit` wheel. speech.wav is synthetic: three sentences spoken by eSpeak NG, with pauses between them.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from pylstm.errors import FormatError

SPEECH = Path(__file__).with_name("speech.wav")
# Silero reads frames of 32 ms, each prefixed with the last samples of the previous frame.
SAMPLE_RATE, FRAME_SAMPLES, CONTEXT_SAMPLES = 16_000, 512, 64

PYANNOTE = "onnx-community/pyannote-segmentation-3.0"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
# The sentences of speech.wav, in phonemes.
PHONEMES = (
    "ɐ lˈɔŋ ʃˈɔːɹt tˈɜːm mˈɛmɚɹi ɹˈiːdz wˈʌn stˈɛp æɾə tˈaɪm. "  # noqa: RUF001
    "ɪt ɹᵻmˈɛmbɚz wʌt mˈæɾɚz, ænd fɚɡˈɛts ðə ɹˈɛst. kæn juː hˈɪɹ mˌiː nˈaʊ?"  # noqa: RUF001
)


def _locate_wheel_file(distribution: str, name: str) -> Path:
    """A file of an installed wheel. The package is never imported, so it needs none of its dependencies."""
    return Path(str(metadata.distribution(distribution).locate_file(name)))


def get_silero_path(name: str = "silero_vad_16k_sequence.onnx") -> Path:
    return _locate_wheel_file("silero-vad", f"silero_vad/data/{name}")


def read_silero_frames(path: Path = SPEECH) -> np.ndarray:
    """A sound file, mixed to mono at 16 kHz, as (frames, CONTEXT + FRAME)."""
    import soundfile
    import soxr

    try:
        with open(path, "rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise FormatError(f"{path} cannot be read as sound: {error.error_string}") from None
    if not np.isfinite(channels).all():
        raise FormatError(f"{path} holds samples that are NaN or infinite.")
    audio = soxr.resample(channels.mean(axis=1), rate, SAMPLE_RATE)
    if not len(audio):
        raise FormatError(f"{path} holds no sound.")
    padded = np.pad(audio, (CONTEXT_SAMPLES, -len(audio) % FRAME_SAMPLES))
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]


def load_silero_clip() -> tuple[Path, dict[str, np.ndarray]]:
    """The model for whole sequences, and all of speech.wav."""
    zeros = np.zeros((1, 1, 128), np.float32)
    return get_silero_path(), {"input": read_silero_frames().copy(), "h": zeros, "c": zeros}


def load_kokoro(seed: int) -> tuple[Path, dict[str, np.ndarray]]:
    """The model, downloaded once, and its inputs. The voice is a random style vector."""
    from huggingface_hub import hf_hub_download

    path, tokenizer = (Path(hf_hub_download(KOKORO, name)) for name in ("onnx/model.onnx", "tokenizer.json"))
    vocabulary = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    return path, {
        "input_ids": np.array([[0, *(vocabulary[phoneme] for phoneme in PHONEMES), 0]], np.int64),
        "style": np.random.default_rng(seed).normal(0, 0.15, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def load_pyannote(name: str) -> tuple[Path, dict[str, np.ndarray]]:
    """One of the model's files, downloaded once, and ten seconds of speech.wav."""
    from huggingface_hub import hf_hub_download

    audio = np.resize(read_silero_frames()[:, CONTEXT_SAMPLES:], (1, 1, 10 * SAMPLE_RATE))
    return Path(hf_hub_download(PYANNOTE, f"onnx/{name}.onnx")), {"input_values": audio}


def load_dksplit(batch_size: int, seed: int) -> tuple[Path, dict[str, np.ndarray]]:
    """The int8 model that splits domain names into words, and names of 14 random letters."""
    path = _locate_wheel_file("dksplit", "dksplit/models/dksplit-int8.onnx")
    return path, {"chars": np.random.default_rng(seed).integers(2, 28, (batch_size, 14))}


def find_lstm_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type == "LSTM"]


def create_subgraph_session(
    model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str], threads: int = 0
) -> Any:
    """A session for the part of a model between some of its tensors."""
    from onnx.utils import Extractor

    known = {
        value.name for values in (model.graph.input, model.graph.output, model.graph.value_info) for value in values
    }
    for name in {*inputs, *outputs} - known:
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    extracted = Extractor(model).extract_model(list(inputs), list(outputs))
    return onnxruntime.InferenceSession(extracted.SerializeToString(), options, ["CPUExecutionProvider"])
