#!/usr/bin/env python
"""Time pylstm beside Keras, PyTorch, ONNX Runtime and OpenVINO, or beside another build of itself.

    scripts/benchmark.py                          every section
    scripts/benchmark.py lstm gru -w 'db-*' tts   some sections, on some workloads
    scripts/benchmark.py --publish                every section, then docs/performance.md and its chart
    scripts/benchmark.py none --publish           the page and the chart, from the stored results
    scripts/benchmark.py none --baseline PATH     this checkout against the built checkout in PATH

Each section replaces its own part of the results file. Run it on an idle machine.
"""

import argparse
import json
import os
import secrets
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # before any BLAS loads: these would restrict it to another processor's kernels
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import baseline, page
from benchmarks.layer import Row, compute_speedups
from benchmarks.measurement import describe_machine
from benchmarks.report import ResultLine
from benchmarks.suite import SECTIONS, Settings, run_section
from pylstm.bench.timing import format_duration
from pylstm.cli._options import parse_positive_int
from pylstm.support.files import atomic_write

ROOT = Path(__file__).resolve().parent.parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; or none, to run nothing")
    add("-w", "--workloads", nargs="+", default=Settings.workloads, metavar="NAME", help="names or patterns")
    add("--rounds", type=parse_positive_int, default=Settings.rounds)
    add("--seed", type=int, help=f"default: {Settings.seed}, and a fresh one for --baseline")
    add("--shapes", type=parse_positive_int, default=Settings.shape_count, help="how many random shapes")
    add("--results", type=Path, default=ROOT / "build/benchmark.json", help="default: build/benchmark.json")
    add("--baseline", type=Path, metavar="PATH", help="also time this checkout against the built one in PATH")
    add("--publish", action="store_true", help="write docs/performance.md and its chart from the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - {*SECTIONS, "none"}:
        parser.error(f"no such section: {', '.join(sorted(unknown))}. The sections are {', '.join(SECTIONS)}.")
    if arguments.baseline and not (arguments.baseline / "pylstm").is_dir():
        parser.error(f"--baseline takes a built checkout, but {arguments.baseline} has no pylstm directory.")
    return arguments


def print_row(row: Row) -> None:
    times = row["times"]
    speedup = compute_speedups([row], "float32").get(row["name"], 0)
    entries = [
        f"{name} {format_duration(entry['seconds'])}" + (f" ({entry['threads']}t)" if entry["threads"] else "")
        for name, entry in times.items()
        if "seconds" in entry
    ]
    entries += [f"{name} skipped: {entry['skipped']}" for name, entry in times.items() if "skipped" in entry]
    entries += ["OTHER PROCESSES WERE RUNNING"] * row["disturbed"]
    figures = f"{speedup:5.2f}x {row['peak_fraction']:4.0%} of peak"
    print(f"  {row['name']:10} {figures}  {row['shape']:48} {', '.join(entries)}", flush=True)


def load_previous_results(path: Path, machine_description: dict[str, Any]) -> dict[str, Any]:
    """The results at `path`, if they come from this machine and these versions."""
    results = json.loads(path.read_text()) if path.exists() else {}
    return (
        results if results.get("machine") == machine_description else {"machine": machine_description, "sections": {}}
    )


def run_and_print(name: str, settings: Settings) -> dict[str, Any]:
    print(name, flush=True)
    section = run_section(name, settings, print_row)
    for line in (ResultLine(**fields) for fields in section["lines"]):
        print(f"  {line.label}: {line.text}")
    print(
        f"  took {section['elapsed_seconds']:.0f} s" + ", WHILE OTHER PROCESSES WERE RUNNING" * section["disturbed"],
        flush=True,
    )
    return section


def main() -> int:
    arguments = parse_arguments()
    settings = Settings(arguments.rounds, arguments.seed or Settings.seed, arguments.shapes, arguments.workloads)
    results, failed = load_previous_results(arguments.results, describe_machine()), []
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for name in [name for name in arguments.sections or SECTIONS if name != "none"]:
        results["sections"].pop(name, None)
        try:
            results["sections"][name] = run_and_print(name, settings)
        except ModuleNotFoundError as error:
            print(f"  not measured: {error}", flush=True)
        except Exception:  # the remaining sections still run
            traceback.print_exc()
            failed.append(name)
        with atomic_write(arguments.results) as temporary_path:
            temporary_path.write_text(json.dumps(results, indent=1))
    if arguments.publish:
        page.publish_page(results, ROOT / "docs")
    if arguments.baseline:
        seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
        print(f"against {arguments.baseline}, with seed {seed}", flush=True)
        for line in baseline.compare_builds(arguments.baseline, replace(settings, seed=seed)):
            print(f"  {line.label}: {line.text}", flush=True)
    if failed:
        print(f"These sections failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
