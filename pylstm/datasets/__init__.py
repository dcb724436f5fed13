"""Running a model over a data set in bounded memory: .npy, .npz or Parquet, locally or on a Dask cluster."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pylstm.datasets.job import Job, Progress, RunOptions, Summary
from pylstm.datasets.prediction_job import PredictionJob
from pylstm.datasets.recurrent_job import RecurrentJob
from pylstm.datasets.roles import Role
from pylstm.errors import InputError
from pylstm.lstm import Recurrent
from pylstm.models import Model
from pylstm.support.files import matches_any_file, remove_stale_temporary_directories
from pylstm.weights import Weights

__all__ = ["Summary", "run"]

_NUMPY_SUFFIXES = (".npy", ".npz")
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pqt", ".pq", "")


def run(
    model: Recurrent | Weights | Model,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    column: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    lengths: str | bool | None = None,
    offsets: str | bool | None = None,
    mask: str | bool | None = None,
    reset: str | bool | None = None,
    flat: bool = False,
    time_major: bool | None = None,
    final: bool = False,
    prefix: str = "",
    force: bool = False,
    scheduler: str | None = None,
    progress: Progress = lambda done, total: None,
    **settings: Any,
) -> Summary:
    """Run every sequence of `source`, and write `target` atomically. For a whole model, `y` is its prediction.

    column:      the Parquet column or .npz array with the input. Default: the only one that matches the model.
                 Several Parquet columns are one feature each. For a model with several inputs, a dict by input
                 name, or a list with one name per input. Default: the inputs' own names.
    lengths, offsets, mask, reset:
                 the column or array to pass as that argument of a call, or False for none. Default: the one with
                 that name. If another one looks like it and would change the result, this raises `InputError`.
    flat:        confirms that a Parquet row's flat list of numbers is a sequence of concatenated steps.
    time_major:  whether a 3-D NumPy array is (T, B, I). Default: the model's axis order.
    final:       write the final state (`h`, and an LSTM's `c`) instead of `y`.
    prefix:      is prepended to those names.
    force:       replace existing outputs, and skip no completed part.
    scheduler:   the address of a Dask scheduler whose workers see `source` and `target` under the same paths.
    progress:    is called with the completed and the total row count.
    settings:    `device`, `precision` and `threads`. They default to the model's.
    """
    roles = {Role.LENGTHS: lengths, Role.OFFSETS: offsets, Role.MASK: mask, Role.RESET: reset}
    for role, name in roles.items():
        if not isinstance(name, str | bool | None):
            raise InputError(f"{role} must be the name of a column or array, or False, got {type(name).__name__}.")
    job = create_job(model, settings, RunOptions((), roles, bool(flat), time_major, bool(final), prefix))
    job.options = job.options._replace(columns=_parse_columns([spec.name for spec in job.inputs], column))
    source, target = Path(source), Path(target)
    _check_paths_disjoint(source, target)
    remove_stale_temporary_directories(target.resolve().parent)
    if source.suffix.lower() in _NUMPY_SUFFIXES and not source.is_dir():
        if scheduler is not None:
            raise InputError(f"scheduler requires Parquet input, but {source} is a NumPy file.")
        from pylstm.datasets.numpy_run import run_numpy

        return run_numpy(job, source, target, force, progress)
    _check_parquet_arguments(source, target, time_major)
    from pylstm.datasets.parts import run_parquet

    return run_parquet(job, source, target, force, scheduler, progress)


def create_job(model: Any, settings: dict[str, Any], options: RunOptions) -> Job:
    """The job reuses `model`'s packed weights if `settings` changes nothing."""
    if isinstance(model, Weights):
        return RecurrentJob(model, settings, options)
    if not isinstance(model, Recurrent | Model):
        raise InputError(
            f"model must come from pylstm.load, pylstm.load_model or pylstm.read, got {type(model).__name__}."
        )
    settings = model.settings | settings
    packed = model if settings == model.settings else None
    if isinstance(model, Recurrent):
        return RecurrentJob(model.weights, settings, options, packed)
    return PredictionJob(model.graph, settings, options, packed)


def _parse_columns(input_names: list[str], column: Any) -> tuple[tuple[str, ...], ...]:
    """The column names for each input of the model. An empty tuple selects the default."""

    def to_tuple(names: Any) -> tuple[str, ...]:
        return (names,) if isinstance(names, str) else tuple(names or ())

    if isinstance(column, Mapping):
        if unknown := [name for name in column if name not in input_names]:
            raise InputError(f"column refers to the input {unknown[0]!r}, but the model's inputs are {input_names}.")
        return tuple(to_tuple(column.get(name)) for name in input_names)
    names = to_tuple(column)
    if len(input_names) == 1 or not names:
        return (names,) * len(input_names)
    if len(names) != len(input_names):
        raise InputError(f"column must have one name for each of the model's inputs {input_names}, got {list(names)}.")
    return tuple(zip(names))


def _check_paths_disjoint(source: Path, target: Path) -> None:
    resolved_source, resolved_target = source.resolve(strict=True), target.resolve()
    is_nested = resolved_source.is_relative_to(resolved_target) or resolved_target.is_relative_to(resolved_source)
    if is_nested or matches_any_file(resolved_target, [resolved_source]):
        raise InputError(f"The output {target} and the input {source} must not overlap.")


def _check_parquet_arguments(source: Path, target: Path, time_major: bool | None) -> None:
    suffix = target.suffix.lower()
    if suffix in _NUMPY_SUFFIXES or not (source.is_dir() or suffix in _PARQUET_SUFFIXES):
        raise InputError(
            f"The input {source} is not .npy or .npz, so it is read as Parquet. "
            f"The output must be .parquet too, got {target}."
        )
    if time_major:
        raise InputError("time_major applies to a 3-D NumPy array. In Parquet, each row is one sequence.")
