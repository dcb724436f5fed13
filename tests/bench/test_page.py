"""The performance page says what the results say, losses included."""

import pytest

from benchmarks import page, suite
from benchmarks.layer import LAYER_SECTIONS
from benchmarks.measurement import describe_machine
from benchmarks.report import ResultLine, format_ratio, report_speedup
from benchmarks.workloads import WORKLOADS
from pylstm import InputError
from pylstm.bench.timing import format_duration


def create_row(name, pylstm_seconds, peer_seconds):
    times = {
        "pylstm": {"peer": False, "seconds": pylstm_seconds},
        "pylstm int16": {"peer": False, "seconds": pylstm_seconds / 2},
        "pylstm int8": {"peer": False, "seconds": pylstm_seconds / 4},
        "PyTorch": {"peer": True, "seconds": peer_seconds},
        "PyTorch int8": {"peer": True, "seconds": peer_seconds * 0.75},
        "OpenVINO": {"peer": True, "skipped": "it crashed"},
    }
    fields = {"name": name, "example": WORKLOADS[name].example, "shape": WORKLOADS[name].shape}
    return fields | {"times": times, "peak": 2e11, "peak_fraction": 0.5, "disturbed": False}


def create_section(title, lines, **overrides):
    fields = {
        "title": title,
        "method": "In\nturn.",
        "rounds": 3,
        "seed": 0,
        "elapsed_seconds": 60,
        "rows": [],
        "disturbed": False,
    }
    return fields | {"lines": [line._asdict() for line in lines], **overrides}


def create_layer_section(name, *rows):
    return create_section(LAYER_SECTIONS[name].title, LAYER_SECTIONS[name].summarize_rows(rows), rows=rows)


def publish_sections(directory, **sections):
    page.publish_page({"machine": describe_machine(), "sections": sections}, directory)
    return (directory / "performance.md").read_text(encoding="utf-8")


def extract_losses(text):
    return text.partition("## Where pylstm loses")[2].partition("##")[0]


def test_the_layer_and_its_chart(tmp_path):
    pytest.importorskip("matplotlib")
    rows = create_row("amp", 1e-3, 8e-3), create_row("bulk", 0.08, 0.04)
    text = publish_sections(
        tmp_path,
        lstm=create_layer_section("lstm", *rows),
        gru=create_layer_section("gru", rows[1]),
        random=create_layer_section("random", *rows),
    )
    assert "| 1 ms | 8 ms (PyTorch) | 8.0x | 16x | 24x |  |  |  |  |  |" in text
    assert "| **2.0x** | **4.0x** | **6.0x** |  |  | **0.50x** | **1.00x** | **1.50x** |" in text
    assert "| LSTMs of random shapes, float32 | 2.0x (geometric mean of 2, from 0.50x to 8.0x) |" in text
    assert "OpenVINO does not count in 5 cases: it crashed." in text and "mean ratio would be 4.0x" in text
    assert "In 3 of the 11 " in extract_losses(text) and "amp" not in extract_losses(text)
    assert "- GRU. bulk (512 -> 512, B 64, T 50) in float32, against PyTorch: **2.0x**" in extract_losses(text)
    assert "int16: geometric mean 4.0x" in (tmp_path / "performance.svg").read_text(encoding="utf-8")


def test_a_detail_is_shown_only_as_a_loss(tmp_path):
    details = [
        report_speedup(label, pylstm_seconds, 2)._replace(detail=True)
        for label, pylstm_seconds in (("tiny", 3), ("wide", 1))
    ]
    text = publish_sections(
        tmp_path, training=create_section("Training", [report_speedup("a whole run", 1, 4), *details])
    )
    assert "| a whole run | 4.0x (1 s against 4 s) |" in text and "In turn." in text
    assert "- Training. tiny: **1.50x**" in extract_losses(text) and text.count("tiny") == 1 and "wide" not in text


def test_what_is_missing_or_disturbed_is_named(tmp_path):
    models = [
        ResultLine("Silero", "", {"pylstm": 2e-6, "PyTorch": 1e-6}),
        ResultLine("Kokoro", "not measured: OSError"),
    ]
    text = publish_sections(
        tmp_path, accuracy=create_section("Errors", models), idle=create_section("Idle", [], disturbed=True)
    )
    assert "| Silero | 2.0e-06 | 1.0e-06 |\n| Kokoro | not measured: OSError |  |" in text
    absent = text.partition("were not run:")[2].partition(".")[0]
    assert "`lstm`" in absent and "`accuracy`" not in absent and "beside these sections: `idle`." in text
    assert "performance.svg" not in text
    with pytest.raises(InputError, match="there are none"):
        publish_sections(tmp_path)


def test_ratios_are_rounded_to_the_measured_precision():
    assert [*map(format_ratio, (0.934, 1.997, 2.27, 9.97, 1637.3))] == ["0.93x", "2.0x", "2.3x", "10x", "1,600x"]


def test_durations():
    assert [*map(format_duration, (7.91e-6, 9.996e-4, 0.0412, 12.34))] == ["7.91 µs", "1 ms", "41.2 ms", "12.3 s"]


@pytest.mark.parametrize("name", [*suite.WHOLE_MODELS, "accuracy", *suite.OTHER_SECTIONS])
def test_section_module_runs_through_the_suite(name, monkeypatch):
    monkeypatch.setattr(suite.import_section(name), "run_benchmark", lambda rounds, seed: [rounds, seed])
    title, method, lines = suite._run_section_module(name, 3, 5)
    assert title and method and lines == [3, 5]
