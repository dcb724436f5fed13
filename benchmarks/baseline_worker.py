"""One build's side of `baseline`. It answers pickled requests on standard input, until that is closed.

PYTHONPATH chooses the build, so this file uses nothing but the public interface of pylstm 0.1.0.
"""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any

import pylstm

SLEEP_SECONDS = 0.03  # seconds, in which this build's threads stop spinning before the other build's turn


def create_call(layers: list[Any], precision: str, x: Any, state: Any, offsets: Any) -> Callable[[], Any]:
    """The call to time. Each layer is a list of one or two cells, and a cell is (W, R, b, reverse)."""

    def create_layer(cells: list[Any]) -> Any:
        if len(cells) == 2:
            forward, backward = (pylstm.from_arrays(W, R, b) for W, R, b, _ in cells)
            return pylstm.bidirectional(forward, backward)
        W, R, b, reverse = cells[0]
        return pylstm.from_arrays(W, R, b, reverse=reverse)

    lstm = pylstm.LSTM(pylstm.stack(*map(create_layer, layers)), precision=precision)
    if state is not None:
        return lambda: lstm.step(x, state)
    return (lambda: lstm(x)) if offsets is None else (lambda: lstm(x, offsets=offsets))


def main() -> None:
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        match pickle.load(sys.stdin.buffer):
            case "prepare", *arguments:
                call = create_call(*arguments)
                reply: Any = call()[0], Path(pylstm.__file__).resolve().parent
            case "time", number, blocks:
                reply = median(repeat(call, number=number, repeat=blocks)) / number
        time.sleep(SLEEP_SECONDS)
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
