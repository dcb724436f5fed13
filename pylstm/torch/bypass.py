"""Running torch's own recurrent operators, whatever has been accelerated or enabled."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

_IS_BYPASSED = ContextVar("is_bypassed", default=False)
is_bypassed = _IS_BYPASSED.get


def call_torch[T](function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Call `function` with pylstm off. The flag is set in a copy of the context, so no interrupt can leave it set."""
    context = copy_context()
    context.run(_IS_BYPASSED.set, True)
    return context.run(function, *arguments, **options)
