"""Find the speech in a sound file with Silero VAD, whose LSTM pylstm runs. scripts/demo sets this up and calls it.

sound -> frames -> encoder (ONNX Runtime) -> LSTM (pylstm) -> decoder (ONNX Runtime) -> probability of speech
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import pylstm
from benchmarks import published
from pylstm.bench import machine
from pylstm.bench.timing import format_duration, measure_interleaved
from pylstm.cli._terminal import print_error, print_message
from pylstm.lstm import Recurrent

FRAME_SECONDS = published.FRAME_SAMPLES / published.SAMPLE_RATE  # per frame
START_THRESHOLD, STOP_THRESHOLD = 0.5, 0.35  # hysteresis thresholds on the probability of speech
MIN_PAUSE_SECONDS, MIN_SPEECH_SECONDS = 0.3, 0.25  # seconds
BLOCK_FRAMES = 1024  # frames that the encoder takes at once
ZERO_STATE = {name: np.zeros((1, 1, 128), np.float32) for name in "hc"}


def split_into_blocks(frames: np.ndarray) -> Iterator[np.ndarray]:
    return (np.array(frames[k : k + BLOCK_FRAMES]) for k in range(0, len(frames), BLOCK_FRAMES))


def find_segments(probabilities: np.ndarray) -> list[list[float]]:
    """The start and the end of each speech segment, in seconds."""
    segments: list[list[float]] = []
    speaking = False
    for frame, probability in enumerate(probabilities):
        speaking = probability >= (STOP_THRESHOLD if speaking else START_THRESHOLD)
        if speaking:
            if not segments or frame * FRAME_SECONDS - segments[-1][1] >= MIN_PAUSE_SECONDS:
                segments.append([frame * FRAME_SECONDS, 0.0])
            segments[-1][1] = (frame + 1) * FRAME_SECONDS
    return [[start, end] for start, end in segments if end - start >= MIN_SPEECH_SECONDS]


def compute_reference(model: onnx.ModelProto, frames: np.ndarray) -> np.ndarray:
    """The probabilities from the whole model in ONNX Runtime."""
    session, state, probabilities = (
        published.create_subgraph_session(model, ["input", "h", "c"], ["speech_probs", "hn", "cn"]),
        ZERO_STATE,
        [],
    )
    for block in split_into_blocks(frames):
        result, h, c = session.run(None, {"input": block, **state})
        state = {"h": h, "c": c}
        probabilities.append(result)
    return np.concatenate(probabilities)


def measure_times(model: onnx.ModelProto, lstm: Recurrent, x: np.ndarray) -> tuple[float, float]:
    """Seconds for the LSTM alone: in pylstm, and in ONNX Runtime at its best thread count."""
    (node,) = published.find_lstm_nodes(model)
    calls = {"pylstm": partial(lstm, x, time_major=True)}
    for threads in machine.get_thread_counts():
        session = published.create_subgraph_session(model, [node.input[0], "h", "c"], node.output, threads)
        calls[str(threads)] = partial(session.run, None, {node.input[0]: x, **ZERO_STATE})
    seconds = measure_interleaved(calls, rounds=3)
    return seconds.pop("pylstm"), min(seconds.values())


def run_demo(path: Path) -> bool:
    """Print the segments and the times, and return whether pylstm and ONNX Runtime agree."""
    frames, model = published.read_silero_frames(path), onnx.load(published.get_silero_path())
    (node,) = published.find_lstm_nodes(model)
    encoder = published.create_subgraph_session(model, ["input"], node.input[:1])
    decoder = published.create_subgraph_session(model, node.output[:1], ["speech_probs"])

    lstm = pylstm.load(published.get_silero_path())
    x = np.concatenate([encoder.run(None, {"input": block})[0] for block in split_into_blocks(frames)])  # (T, 1, 128)
    y, _ = lstm(x, time_major=True)
    (probabilities,) = decoder.run(None, {node.output[0]: y[:, None]})

    print_message(
        f"Silero VAD on {path.name} ({len(frames) * FRAME_SECONDS:.1f} s, {len(frames):,} frames), "
        f"engine: {lstm.engine}\n"
    )
    print_message(
        "\n".join(f"  speech {a:7.2f} s to {b:7.2f} s" for a, b in find_segments(probabilities)) or "  no speech"
    )
    expected = compute_reference(model, frames)
    difference, segments_match = (
        np.abs(probabilities - expected).max(),
        find_segments(probabilities) == find_segments(expected),
    )
    agreement = "the same segments" if segments_match else "DIFFERENT segments"
    print_message(f"\nAgreement with ONNX Runtime: {agreement}, probabilities within {difference:.1e}")
    pylstm_seconds, onnxruntime_seconds = measure_times(model, lstm, x)
    print_message(
        f"LSTM time: pylstm {format_duration(pylstm_seconds)}, ONNX Runtime {format_duration(onnxruntime_seconds)} "
        f"({onnxruntime_seconds / pylstm_seconds:.1f}x)"
    )
    return bool(difference < 1e-3)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description="Find the speech in a sound file.")
    parser.add_argument("wav", nargs="?", type=Path, default=published.SPEECH, help="default: a synthetic clip")
    try:
        return 0 if run_demo(parser.parse_args().wav) else 1
    except (pylstm.Error, OSError) as error:
        print_error(f"scripts/demo: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
