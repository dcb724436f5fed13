"""What the benchmarks need beyond `pylstm.bench`: process isolation, FLOP counts and a description of the host."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pylstm.bench import machine
from pylstm.bench.case import BenchmarkCase
from pylstm.bench.process import WorkerProcess
from pylstm.engines import cpu


def run_isolated[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process."""
    with WorkerProcess() as process:
        return process.call_function(function, *arguments)


def count_case_flops(case: BenchmarkCase) -> int:
    """FLOPs of the matrix products, with a multiply-add as two. R h is excluded while h is zero."""
    cells = case.weights.cells
    skipped_products = 0 if case.is_step else len(case.lengths) * sum(cell.R.size for cell in cells)
    products_per_step = sum(m.size for cell in cells for m in (cell.W, cell.R, cell.projection) if m is not None)
    return 2 * (len(case.x) * products_per_step - skipped_products)


def is_busy() -> bool:
    """Whether other processes use over half a core, in a moment in which this one sleeps. False where unknown."""
    path, window = Path("/proc/stat"), 0.06

    def get_busy_seconds() -> float:
        ticks = list(map(int, path.read_text().split()[1:9]))  # the fourth and the fifth are idle time
        return (sum(ticks) - sum(ticks[3:5])) / os.sysconf("SC_CLK_TCK")

    if not path.exists():
        return False
    before = get_busy_seconds()
    time.sleep(window)
    return get_busy_seconds() - before > window / 2


def describe_machine() -> dict[str, Any]:
    return {
        "processor": machine.get_processor_name(),
        "cores": machine.get_core_count(),
        "caches": _get_cache_sizes(),
        "instruction_sets": list(cpu.get_supported_isas()),
        "system": f"{platform.system()} on {platform.machine()}",
        "versions": machine.get_versions(),
    }


def _get_cache_sizes() -> dict[str, str]:
    caches = {}
    for directory in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        fields = {
            path.name: path.read_text().strip() for name in ("level", "type", "size") for path in directory.glob(name)
        }
        if len(fields) == 3 and fields["type"] != "Instruction":
            caches[f"L{fields['level']}"] = fields["size"].replace("K", " KiB")
    return caches
