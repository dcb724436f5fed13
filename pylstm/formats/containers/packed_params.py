"""The weights inside the opaque objects of torch's quantized modules, live or pickled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

_LINEAR, _CELL = "torch.classes.quantized.LinearPackedParamsBase", "torch.classes.rnn.CellParamsBase"


def unpack_tensors(
    path: str, packed: Any, get_object_state: Callable[[Any], tuple[Sequence[Any], str]]
) -> Iterator[tuple[str, Any]]:
    """Yield (name, tensor) pairs. `get_object_state` returns an object's state and its class name."""
    state, name = get_object_state(packed)
    if name.endswith(_LINEAR):
        yield from ((f"{path}.{key}", t) for key, t in zip(("weight", "bias"), state, strict=True) if t is not None)
    elif name.endswith(_CELL):  # its state ends with a packed linear layer for x and one for h
        for side, linear in zip(("ih", "hh"), get_object_state(state[-1])[0], strict=False):
            yield from unpack_tensors(f"{path}._packed_weight_{side}", linear, get_object_state)
