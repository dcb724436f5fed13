"""The axis order of 3-D input, for a model whose source does not determine it."""

from __future__ import annotations

from pylstm.errors import InputError


def infer_time_major(shape: tuple[int, ...], batch_size: int | None) -> bool:
    """Whether 3-D input of this shape is (T, B, I). Raise InputError if both orders fit and give different results.

    `batch_size` is what the call's other arguments imply, or None. If it fits neither order, the result is False, so
    that the argument's own validation reports it.
    """
    first, second, _ = shape
    if batch_size is not None and not first == second == batch_size:
        return batch_size == second
    if first == second <= 1:
        return False
    raise InputError(
        f"The axis order of x is ambiguous: x is {tuple(shape)}, and the model's source may take time first, as "
        f"torch's default batch_first=False does. Pass time_major=True if x is (time={first}, batch={second}, input), "
        f"or time_major=False if it is (batch={first}, time={second}, input). To state it once for all calls, pass "
        "it to pylstm.load."
    )
