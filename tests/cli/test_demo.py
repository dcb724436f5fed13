"""The demo finds the three sentences of its clip, however the sound was saved."""

from pathlib import Path
from runpy import run_path

import numpy as np
import pytest

import pylstm

soundfile, soxr, _ = map(pytest.importorskip, ("soundfile", "soxr", "onnxruntime"))
SENTENCES = [(0.7, 3.8), (4.9, 7.8), (9.05, 10.25)]  # where the clip's samples are not silent


@pytest.fixture(scope="module")
def demo():
    script = run_path(str(Path(__file__).parents[2] / "scripts/find_speech.py"))
    try:
        script["published"].get_silero_path()
    except ModuleNotFoundError:
        pytest.skip("silero-vad is not installed")
    script["run_demo"].__globals__["BLOCK_FRAMES"] = 100  # so that the clip is several blocks
    return script


@pytest.mark.parametrize(
    ("rate", "channels", "subtype"), [(16_000, 1, "PCM_16"), (44_100, 2, "PCM_24"), (8_000, 1, "FLOAT")]
)
def test_detects_speech_segments(demo, tmp_path, capsys, rate, channels, subtype):
    audio = soxr.resample(*soundfile.read(demo["published"].SPEECH), rate)
    soundfile.write(tmp_path / "a.wav", np.pad(audio[:, None], [(0, 0), (channels - 1, 0)]), rate, subtype)
    assert demo["run_demo"](tmp_path / "a.wav")
    lines = capsys.readouterr().out.splitlines()
    segments = [list(map(float, line.split()[1::3])) for line in lines if line.startswith("  speech")]
    np.testing.assert_allclose(segments, SENTENCES, atol=0.2)
    assert "the same segments" in lines[-2] and lines[-1].startswith("LSTM time")


def test_rejects_invalid_audio(demo, tmp_path):
    (tmp_path / "text.wav").write_text("not sound")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16_000)
    soundfile.write(tmp_path / "nan.wav", np.full(999, np.nan), 16_000, "FLOAT")
    for name, message in {"text": "cannot be read", "empty": "no sound", "nan": "NaN"}.items():
        with pytest.raises(pylstm.FormatError, match=message):
            demo["run_demo"](tmp_path / f"{name}.wav")
