"""docs/performance.md, written from the benchmark's results. A missing section is omitted, and listed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import chart, page_tables
from benchmarks.layer import LAYER_SECTIONS, PRECISIONS, compute_speedups
from benchmarks.page_tables import KINDS, Sections, format_results, format_table, get_result_lines
from benchmarks.suite import OTHER_SECTIONS, SECTIONS, WHOLE_MODELS
from pylstm.bench import timing
from pylstm.errors import InputError

INTRODUCTION = """\
`scripts/benchmark.py --publish` measured every figure here, on the CPU, and wrote this page. Unless its row says
otherwise, 2x means that pylstm is twice as fast as the other library, in the same run. `pylstm bench` makes the same
comparisons for [your own model](commands.md#bench). The machine: {processor}, {cores} cores, {system}, where
pylstm uses its {isa} kernels. The versions are {versions}."""

LAYER = """\
Here the recurrent layer runs alone, against the fastest of its peers: PyTorch, ONNX Runtime and OpenVINO. A shape is
input size -> hidden size, with B sequences of up to T steps. The times are for float32. pylstm's float32 and int16 are
compared with the peers' float32, and its int8 with the faster of their float32 and their dynamic int8."""

METHOD = """\
- The benchmark times each library's public Python call, with the weights loaded and the input ready in its own
  form. A layer returns y and the final state, and both are checked against float64 first. pylstm has its default
  settings, and checks its arguments in every call.
- pylstm chooses a parallel strategy by timing the first few dozen calls of each shape, and other
  libraries warm up too. So every side first makes {calls} untimed calls, or as many as take {seconds:g} s.
- The libraries alternate, each starting only after the previous one's threads are idle. For the layer, each
  library has its own long-lived process, and a time is the median of {rounds} rounds, each the median of the calls in
  about 0.1 s. On a shared virtual machine, other tenants can change every library's time by a factor of two between
  rounds, and a single ratio by 30% or more. The means are more reliable.
- Each peer is tried at 1, 2, 4, ... threads and in each of its forms, and the fastest counts. PyTorch runs `nn.LSTM` or
  `nn.GRU` (the cell for a step) in inference mode, with and without oneDNN, on packed input where it is ragged. ONNX
  Runtime and OpenVINO get a graph of fixed shapes that ends at the recurrent operator, with lengths where they are
  ragged. OpenVINO is limited to float32, and copies neither inputs nor outputs.
- The layer's weights are random, as torch initialises them, and input is standard normal (seed {seed}). Ragged lengths
  are log-normal, with median T / 3.5 and sigma 0.6. Random shapes are log-uniform in input size (1 to 1,000), hidden
  size (8 to 1,500), B (1 to 500) and T (1 to 3,000), with 1 to 4 layers and at most 20 GFLOP a call.
- The peak is the best of five runs of a loop of multiply-adds on all of pylstm's threads. Only the matrix products
  count towards it (less R h where h is still zero). Small batches and shared cores cannot reach it."""

COMMANDS = """\
```sh
pip install -e . -r requirements/bench.txt && pip install --no-deps -r requirements/no-deps.txt
scripts/benchmark.py    # about {minutes:.0f} minutes here; it prints every library's time. --help lists the sections
```"""


def publish_page(results: Mapping[str, Any], output_directory: Path) -> None:
    """Write performance.md and performance.svg."""
    sections, machine = results["sections"], results["machine"]
    if not sections:
        raise InputError("The page needs results from this machine and these versions, but there are none.")
    output_directory.mkdir(exist_ok=True)
    panels = {
        sections[name]["title"]: {
            precision: compute_speedups(sections[name]["rows"], precision) for precision in PRECISIONS
        }
        for name in KINDS
        if name in sections and compute_speedups(sections[name]["rows"], "float32")
    }
    if panels:
        machine_description = f"{machine['processor']}, {machine['cores']} cores, {machine['instruction_sets'][0]}"
        caption = (
            f"pylstm against the fastest of PyTorch, ONNX Runtime and OpenVINO (the dashed line)\n{machine_description}"
        )
        chart.draw_chart(panels, caption, output_directory / "performance.svg")
    text = "\n\n".join(filter(None, _generate_blocks(sections, machine, has_chart=bool(panels))))
    (output_directory / "performance.md").write_text(text + "\n", encoding="utf-8")


def _generate_blocks(sections: Sections, machine: Mapping[str, Any], has_chart: bool) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    fields = {**machine, "versions": versions, "isa": machine["instruction_sets"][0]}
    yield from ("# Performance", _join_paragraphs(INTRODUCTION.format(**fields), *_generate_caveats(sections)))
    for section in (sections[name] for name in WHOLE_MODELS if name in sections):
        yield from (f"## {section['title']}", format_results(section), _join_paragraphs(section["method"]))
    if sections.keys() & LAYER_SECTIONS:
        yield from ("## The layer", "![pylstm's speed on each workload](performance.svg)" * has_chart)
        yield from (
            _join_paragraphs(LAYER, *page_tables.generate_layer_notes(sections)),
            page_tables.format_layer_table(sections),
        )
        yield format_results(*(sections[name] for name in LAYER_SECTIONS if name in sections and name not in KINDS))
    yield from ("## Where pylstm loses", page_tables.format_losses(sections))
    if section := sections.get("accuracy"):
        yield from (
            f"## {section['title']}",
            page_tables.format_error_table(section),
            _join_paragraphs(section["method"]),
        )
    if others := [name for name in OTHER_SECTIONS if name in sections]:
        rows = [
            (f"[{sections[name]['title']}](../benchmarks/{name}.py)" * (k == 0), line.label, line.text)
            for name in others
            for k, line in enumerate(get_result_lines(sections[name]))
        ]
        yield from ("## Other costs", format_table(("method", "what", "measured"), rows))
    run = sections.get("lstm") or next(iter(sections.values()))
    method = METHOD.format(**run, calls=timing.WARM_UP_CALLS, seconds=timing.WARM_UP_SECONDS)
    yield from ("## Method", method.replace("\n  ", " "))
    yield COMMANDS.format(minutes=sum(section["elapsed_seconds"] for section in sections.values()) / 60)


def _generate_caveats(sections: Sections) -> Iterator[str]:
    if absent := [f"`{name}`" for name in SECTIONS if name not in sections]:
        yield f"These sections were not run: {', '.join(absent)}."
    if disturbed := [f"`{name}`" for name, section in sections.items() if section["disturbed"]]:
        yield f"Other processes were running beside these sections: {', '.join(disturbed)}."


def _join_paragraphs(*texts: str) -> str:
    """Join the texts, with each paragraph on one line, since figures of any length are filled in."""
    return "\n\n".join(paragraph.replace("\n", " ") for paragraph in " ".join(texts).split("\n\n"))
