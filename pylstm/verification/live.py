"""`verify`: compare an LSTM, a GRU or a whole model with a reference model in this process."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pylstm.errors import InputError
from pylstm.lstm import Recurrent
from pylstm.models import Model
from pylstm.verification import black_box, causes, whole_model
from pylstm.verification.comparison import ComparisonInput, Difference, Runtime, SequenceOutput, compare_outputs
from pylstm.weights import Weights

# The rounding error of a trained model over a few steps, by the lower precision of the two models.
TOLERANCES = {"int16": 3e-3, "tf32": 1e-2, "float16": 2e-2, "bfloat16": 0.1, "int8": 0.1}
TOLERANCE = 1e-4


@dataclass(frozen=True)
class VerificationReport:
    """The result of `verify`. Truthy if the models agree; `str()` gives `message`."""

    ok: bool
    difference: float  # the maximum, in y or the final state: absolute up to 1, and relative above it
    tolerance: float
    step: int | None  # where y first differs, in the order of computation
    sequence: int | None
    cause: str | None  # a change of options after which the models agree
    message: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message


def verify(
    lstm: Recurrent | Weights | Model,
    against: Any,
    x: Any = None,
    *,
    time_major: bool | None = None,
    tolerance: float | None = None,
    quiet: bool = False,
) -> VerificationReport:
    """Run both models, then print and return their difference. On a mismatch, test the common causes.

    against:    a torch LSTM, GRU or cell, or a Keras `LSTM`, `GRU` or `Bidirectional`, which runs ragged sequences
                from non-zero states. Anything else is called as `against(x)`, and returns y, or a tuple that starts
                with it. So does an ONNX Runtime session.
    x:          (T, I), (B, T, I) or a list of (T_i, I) arrays. The default is seeded and standard normal.
    time_major: x is (T, B, I). The default is a torch layer's own setting, True for a session, or else the model's.
    tolerance:  the default is 1e-4, or more where either side's precision needs it.

    For a whole model, `against` is a Keras model, a session or a function, and x is as for `predict`.
    """
    if isinstance(lstm, Model):
        if time_major:
            raise InputError("A whole model is batch-major, so omit time_major.")
        report = _verify_whole_model(lstm, against, x, tolerance)
    elif isinstance(lstm, Recurrent | Weights):
        layers = Recurrent.from_weights(lstm) if isinstance(lstm, Weights) else lstm
        report = _verify_layers(layers, against, x, time_major, tolerance)
    else:
        raise InputError(
            f"lstm must be an LSTM, a GRU, Weights or a Model, got {type(lstm).__name__}. Use pylstm.load."
        )
    if not quiet:
        print(report)
    return report


def _verify_whole_model(model: Model, against: Any, x: Any, tolerance: float | None) -> VerificationReport:
    tolerance = TOLERANCES.get(model.precision, TOLERANCE) if tolerance is None else tolerance
    difference, name = whole_model.compare_with_reference(model, against, x, tolerance), _get_model_name(against)
    if difference.first_mismatch is None:
        message = f"pylstm agrees with {name}: the largest difference is {difference}."
        return VerificationReport(True, difference.maximum, tolerance, None, None, None, message)
    output_index, sample_index, _ = difference.first_mismatch
    message = (
        f"pylstm DIFFERS from {name}: by up to {difference}. The tolerance is {tolerance:.0e}.\n"
        f"The first difference is in sample {sample_index} of output {output_index} "
        f"({model.output_names[output_index]})."
    )
    return VerificationReport(False, difference.maximum, tolerance, None, sample_index, None, message)


def _verify_layers(
    lstm: Recurrent, against: Any, x: Any, time_major: bool | None, tolerance: float | None
) -> VerificationReport:
    if time_major is None:
        default = black_box.is_session(against) or lstm.weights.time_major
        time_major = not getattr(against, "batch_first", not default)
    comparison_input, expected, swap_axes = _run_reference(lstm.weights, against, x, time_major)
    reference_tolerance = TOLERANCES.get(expected[0].y.dtype.name, TOLERANCE)
    if tolerance is None:
        tolerance = max(reference_tolerance, TOLERANCES.get(lstm.precision, TOLERANCE))
    difference, cause = _compute_difference(lstm, comparison_input, expected, tolerance), None
    ok = difference.maximum <= tolerance
    if not ok:
        cause = _diagnose_mismatch(
            lstm, comparison_input, expected, swap_axes, max(reference_tolerance, min(tolerance, TOLERANCE))
        )
    sequence, step, _ = difference.first_mismatch or (None, None, None)
    message = _format_message(_get_model_name(against), comparison_input, difference, tolerance, cause)
    return VerificationReport(ok, difference.maximum, tolerance, step, sequence, cause, message)


def _run_reference(
    weights: Weights, against: Any, x: Any, time_major: bool
) -> tuple[ComparisonInput, list[SequenceOutput], Callable[[], tuple[ComparisonInput, list[SequenceOutput]]] | None]:
    """The input, the reference outputs and, if the reference's axis order is unknown, both with swapped axes."""
    if runtime := _wrap_live_layer(against, weights):
        comparison_input = ComparisonInput.create_ragged(
            weights, None if x is None else black_box.to_sequences(x, weights, time_major)
        )
        return comparison_input, comparison_input.run_reference(runtime), None
    x = black_box.create_default_input(weights, time_major) if x is None else x
    black_box.to_sequences(x, weights, time_major)  # validate x before the reference model raises its own error
    y = black_box.call_model(against, x)
    return *black_box.split_by_sequence(x, y, weights, time_major), lambda: black_box.split_by_sequence(
        x, y, weights, not time_major
    )


def _wrap_live_layer(against: Any, weights: Weights) -> Runtime | None:
    """Only imported frameworks are checked, since `against` cannot be a layer of any other."""
    if "torch" in sys.modules:
        from pylstm.verification import torch_runtime

        if runtime := torch_runtime.wrap_layer(against, weights):
            return runtime
    if "keras" in sys.modules:
        from pylstm.verification import keras_runtime

        return keras_runtime.wrap_layer(against, weights)
    return None


def _compute_difference(
    lstm: Recurrent, comparison_input: ComparisonInput, expected: Sequence[SequenceOutput], tolerance: float
) -> Difference:
    actual, layers = comparison_input.run_pylstm(lstm), lstm.weights.layers
    backwards = all(cell.reverse for cell in lstm.weights.cells) and not layers[-1].flip_output
    if expected[0].y.ndim == 1:
        actual = [output._replace(y=_get_last_output(layers[-1], output.y, backwards)) for output in actual]
        expected = [output._replace(y=output.y[None]) for output in expected]
        difference = compare_outputs(actual, expected, tolerance, backwards)
        return Difference(difference.y, difference.state, None)
    return compare_outputs(actual, expected, tolerance, backwards)


def _get_last_output(layer: Any, y: np.ndarray, backwards: bool) -> np.ndarray:
    """What Keras returns without `return_sequences`: each direction's last step, as (1, width)."""
    if not layer.bidirectional:
        return y[:1] if backwards else y[-1:]
    if layer.merge != "concat":
        raise InputError(f"With merge={layer.merge!r}, against must return y at every step, not only the last.")
    P = layer.cells[0].output_size
    return np.concatenate([y[-1:, :P], y[:1, P:]], axis=1)


def _diagnose_mismatch(
    lstm: Recurrent, comparison_input: ComparisonInput, expected: list[SequenceOutput], swap_axes: Any, tolerance: float
) -> str | None:
    def agrees(
        weights: Weights,
        comparison_input: ComparisonInput = comparison_input,
        expected: list[SequenceOutput] = expected,
    ) -> bool:
        return (
            _compute_difference(Recurrent.from_weights(weights), comparison_input, expected, tolerance).maximum
            <= tolerance
        )

    if lstm.precision in TOLERANCES and agrees(lstm.weights):
        return f"precision: the models agree in float32, so the difference is the rounding of {lstm.precision}"
    if swap_axes and expected[0].y.ndim == 2 and agrees(lstm.weights, *swap_axes()):
        return "axis order: the reference model has the batch and time axes swapped (time_major)"
    return causes.find_cause(lstm.weights, agrees)


def _get_model_name(against: Any) -> str:
    kind = type(against)
    return getattr(against, "__name__", f"{kind.__module__.partition('.')[0].strip('_')} {kind.__name__}")


def _format_message(
    name: str, comparison_input: ComparisonInput, difference: Difference, tolerance: float, cause: str | None
) -> str:
    sequence_count, steps = len(comparison_input.sequences), sum(map(len, comparison_input.sequences))
    start = "a non-zero state" if comparison_input.states[0] else "the starting state"
    coverage = f"over {steps} steps in {sequence_count} sequence{'s' * (sequence_count > 1)}, from {start}"
    if difference.maximum <= tolerance:
        return f"pylstm agrees with {name}: the largest difference is {difference}, {coverage}."
    lines = [f"pylstm DIFFERS from {name}: by up to {difference}, {coverage}. The tolerance is {tolerance:.0e}."]
    if difference.first_mismatch:
        lines.append(
            "The first difference is at step {1} of sequence {0}, in column {2} of y.".format(
                *difference.first_mismatch
            )
        )
    if cause:
        lines.append(f"The models agree after this change. {cause[0].upper()}{cause[1:]}.")
    elif np.isinf(difference.maximum):
        lines.append("One output contains NaN or infinity. Check x and the weights.")
    else:
        lines.append(
            "Gate order, forget bias, hard-sigmoid slope, activation and direction do not explain the difference. "
            "Check that both models have the same weights, and that the reference has no other layers."
        )
    return "\n".join(lines)
