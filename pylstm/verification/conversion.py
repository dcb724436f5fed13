"""Running the source and the target of a conversion, each in its own framework where that is installed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from pylstm.cell import get_cells
from pylstm.formats import EntryInfo, inspect, paths
from pylstm.kind import Kind
from pylstm.lstm import Recurrent
from pylstm.verification.comparison import (
    ComparisonInput,
    Runtime,
    RuntimeUnavailableError,
    SequenceOutput,
    chain_runtimes,
)
from pylstm.weights import Weights, stack

# The package that runs each format. No source is passed to a loader that could execute code.
PACKAGES = {"torch": "torch", "onnx": "onnxruntime", "keras": "keras", "paddle": "paddle"}


class Framework(Protocol):
    """The interface of the `*_runtime` modules."""

    NAME: str

    def load_source(self, path: Path, entry: EntryInfo) -> Runtime: ...

    def load_target(self, path: Path, weights: Weights) -> Runtime: ...


@dataclass(frozen=True)
class RunResult:
    outputs: list[SequenceOutput]
    runtime: str  # the runtime's name and, for a fallback to pylstm, the reason
    is_independent: bool  # pylstm was not involved


def run_source(
    path: Path, entries: Sequence[EntryInfo], weights: Weights, comparison_input: ComparisonInput
) -> RunResult:
    """`entries` are the entries of the file that `weights` stacks."""

    def run_entries(framework: Framework) -> list[SequenceOutput]:
        runtimes = [framework.load_source(paths.resolve_model_path(path), entry) for entry in entries]
        return comparison_input.run_reference(
            chain_runtimes(runtimes, [len(get_cells(entry.layers)) for entry in entries])
        )

    try:
        return _run_in_framework(entries[0].format, run_entries)
    except RuntimeUnavailableError as reason:
        return run_in_pylstm(weights, comparison_input, str(reason))
    except Exception as error:  # a framework may reject files from its older versions, with any exception type
        return run_in_pylstm(weights, comparison_input, f"the framework failed: {_get_first_line(error)}")


def run_target(path: Path, format: str, weights: Weights, comparison_input: ComparisonInput) -> RunResult:
    """Errors from the target's framework propagate."""
    try:
        return _run_in_framework(
            format, lambda framework: comparison_input.run_reference(framework.load_target(path, weights))
        )
    except RuntimeUnavailableError as reason:
        return run_in_pylstm(_read_back(path, format, weights), comparison_input, str(reason))


def run_in_pylstm(weights: Weights, comparison_input: ComparisonInput, reason: str) -> RunResult:
    runtime = "pylstm" + f" ({reason})" * bool(reason)
    return RunResult(
        comparison_input.run_pylstm(Recurrent.from_weights(weights, precision="float64")), runtime, is_independent=False
    )


def get_required_read_options(format: str, weights: Weights) -> Mapping[str, Any]:
    """The keywords that `read` requires for a file written in `format`."""
    if format not in ("cudnn", "anakin"):
        return {}
    first = weights.cells[0]
    sizes = {
        "kind": weights.kind != Kind.LSTM and str(weights.kind),
        "input_size": first.input_size,
        "hidden_size": first.hidden_size,
        "num_layers": len(weights.layers) > 1 and len(weights.layers),
        "bidirectional": weights.layers[0].bidirectional,
        "proj_size": first.projection is not None and first.output_size,
    }
    return {"format": format} | {name: value for name, value in sizes.items() if value}


def _read_back(path: Path, format: str, weights: Weights) -> Weights:
    """A weights-only file does not store connections, so each layer is a separate entry, in order."""
    sizes = get_required_read_options(format, weights)
    return stack(*(Weights(entry.layers) for entry in inspect(path, **sizes)))


def _run_in_framework(format: str, run: Callable[[Framework], list[SequenceOutput]]) -> RunResult:
    if format not in PACKAGES:
        raise RuntimeUnavailableError(
            "" if format == "pylstm" else f"no other runtime is tried for the {format} format"
        )
    package = PACKAGES[format]
    if not find_spec(package):
        raise RuntimeUnavailableError(f"{package} is not installed")
    try:
        framework = _import_framework(format)
    except ImportError as error:
        raise RuntimeUnavailableError(f"{package} cannot be imported: {_get_first_line(error)}") from None
    return RunResult(run(framework), framework.NAME, is_independent=True)


def _import_framework(format: str) -> Framework:
    if format == "torch":
        from pylstm.verification import torch_runtime

        return torch_runtime
    if format == "onnx":
        from pylstm.verification import onnx_runtime

        return onnx_runtime
    if format == "keras":
        from pylstm.verification import keras_runtime

        return keras_runtime
    from pylstm.verification import paddle_runtime

    return paddle_runtime


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
