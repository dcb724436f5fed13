"""Running functions in a fresh interpreter, so that no two libraries share threads, allocators or settings."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


class WorkerProcess(ProcessPoolExecutor):
    """One long-lived child process. A context manager."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _initialize_worker)

    def call_function[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return self.submit(function, *arguments).result()


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a child at once, and without a traceback
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
