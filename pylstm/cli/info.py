"""Show the hardware and libraries that pylstm would use.

Lists the CPU's instruction set and thread count, and the status of each GPU dependency.
"""

from __future__ import annotations

import argparse
import json
import os

import pylstm
from pylstm.cli._terminal import print_table

_VARIABLE_PREFIXES = ("PYLSTM_", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(arguments: argparse.Namespace) -> int:
    from pylstm.bench import machine
    from pylstm.engines import cpu, gpu

    report_fields = {
        **machine.get_versions(),
        "processor": f"{machine.get_processor_name()}, {machine.get_core_count()} cores",
        "CPU path": _get_cpu_engine_name(),
        "instruction sets": ", ".join(cpu.get_supported_isas()),
        "threads": cpu.get_default_thread_count(),
        **gpu.get_status(),
        **{name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLE_PREFIXES)},
    }
    if arguments.json:
        print(json.dumps(report_fields, indent=2))
    else:
        print_table((), report_fields.items())
    return 0


def _get_cpu_engine_name() -> str:
    try:
        return pylstm.LSTM(pylstm.from_arrays([[0.0]] * 4, [[0.0]] * 4)).engine
    except pylstm.Error as error:  # such as an unsupported PYLSTM_ISA, which the other fields help to diagnose
        return f"none: {error}"
