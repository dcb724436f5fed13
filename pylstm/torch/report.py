"""What `accelerate` and `enable` return."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """`accelerate` uses the names of `named_modules`, where the model itself is "". `enable` describes each layer."""

    replaced: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # each with the reason
    calls: dict[str, dict[str, int]] = field(default_factory=dict)  # kept current: "pylstm", or why torch ran the call

    def __str__(self) -> str:
        lines = []
        for name in self.replaced:
            calls = ", ".join(f"{path}: {count}" for path, count in self.calls[name].items())
            lines.append(f"accelerated {name or 'the model'}" + (f" ({calls})" if calls else ""))
        lines += [f"skipped {name or 'the model'}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines) or "No LSTM or GRU was found."
