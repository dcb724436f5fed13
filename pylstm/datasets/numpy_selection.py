"""Selection of the arrays in a .npy or .npz file: the model's inputs, and those with a role."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from textwrap import shorten

import numpy as np

from pylstm.datasets.job import InputSpec, Job
from pylstm.datasets.numpy_files import ArrayReader
from pylstm.datasets.recurrent_job import RecurrentJob
from pylstm.datasets.roles import Role, RoleFields
from pylstm.errors import InputError
from pylstm.sequence.counts import parse_lengths, parse_offsets


def choose_arrays(job: Job, arrays: dict[str, ArrayReader], path: Path) -> list[str]:
    """The name of the array for each input of the model."""
    if len(job.inputs) > 1 and path.suffix.lower() == ".npy":
        raise InputError(f"The model has {len(job.inputs)} inputs, so it requires a .npz file, got {path}.")
    return [_choose_array(job, *pair, arrays, path) for pair in zip(job.inputs, job.options.columns, strict=True)]


def find_role_arrays(
    job: Job, arrays: dict[str, ArrayReader], input_names: Collection[str], step_shape: tuple[int, ...], path: Path
) -> RoleFields:
    """`step_shape` is (N,) for concatenated sequences, (B, T) or (T, B) for padded ones, and () without a time axis."""
    others = {name: array for name, array in arrays.items() if name not in input_names}
    numeric = {name: array for name, array in others.items() if array.dtype.kind in "fiub" and step_shape}
    flags = [name for name, array in numeric.items() if array.shape in (step_shape, (*step_shape, 1))]
    vectors = [name for name, a in numeric.items() if a.shape[1:] in ((), (1,)) and a.shape and a.dtype.kind != "b"]
    is_padded = len(step_shape) == 2
    lengths = [name for name in vectors if arrays[name].size in step_shape] if is_padded else vectors
    compatible = {
        Role.LENGTHS: lengths,
        Role.OFFSETS: [] if is_padded else vectors,
        Role.MASK: flags,
        Role.RESET: flags,
    }
    for role in (Role.MASK, Role.RESET):
        name = job.options.roles.get(role)
        name = name or (role if name is None else None)
        if name in others and name not in flags and role in job.supported_roles:
            array = others[name]
            raise InputError(
                f"{array.location} must be {step_shape}, one flag per step, got {array.dtype} {array.shape}."
            )
    # An array with a role's own name is used even if it is malformed, so that it raises an error.
    compatible = {role: [*names, *({role} & others.keys() - set(names))] for role, names in compatible.items()}
    return RoleFields(job.options.roles, job.supported_roles, compatible, str(path))


def read_lengths(
    roles: RoleFields, arrays: dict[str, ArrayReader], step_shape: tuple[int, ...], path: Path
) -> np.ndarray | None:
    """The sequence lengths of an input whose leading axes are `step_shape`: (N,) or (B, T)."""
    vectors = {role: arrays[name] for role, name in roles.names.items() if role in (Role.LENGTHS, Role.OFFSETS)}
    if not vectors:
        if len(step_shape) == 1:
            _check_single_sequence(roles, arrays, step_shape[0])
        return None
    try:
        return _parse_lengths({role: _read_vector(array) for role, array in vectors.items()}, step_shape)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _choose_array(job: Job, spec: InputSpec, named: tuple[str, ...], arrays: dict[str, ArrayReader], path: Path) -> str:
    if len(named) > 1:
        raise InputError(f"{path} is a NumPy file, so --column names one array per input, got {list(named)}.")
    is_only_input = len(job.inputs) == 1
    if named or not is_only_input:
        named = named or (spec.name,)
        names = [name for name in arrays if name in named or path.suffix.lower() == ".npy"]
    else:
        names = [name for name in arrays if name not in (*Role, *job.options.roles.values())]
    names = [name for name in names if _accepts_array(job, spec, arrays[name])]
    if len(names) > 1 and (defaults := [name for name in ("x", spec.name) if name in names]):
        names = defaults[:1]
    if len(names) != 1:
        contents = shorten(", ".join(f"{name} {array.shape}" for name, array in arrays.items()) or "nothing", 300)
        expected = f"an array named {named[0]!r}" if named else "exactly one array"
        flag = "--column" if is_only_input else f"--column {spec.name}=NAME"
        hint = f" Name one with {flag}." if names or not is_only_input else ""
        raise InputError(f"{path} must contain {expected} of {_format_input(job, spec)}, but has {contents}.{hint}")
    return names[0]


def _accepts_array(job: Job, spec: InputSpec, array: ArrayReader) -> bool:
    shape, sample_shape = array.shape, spec.shape
    if not shape or spec.is_text != array.is_text:
        return False
    if isinstance(job, RecurrentJob):
        return len(shape) in (2, 3) and shape[-1] == sample_shape[-1]
    if len(shape) == len(sample_shape) + 1:  # the model validates the other axes
        return len(sample_shape) < 2 or sample_shape[-1] in (None, shape[-1])
    # As in Keras, a last axis of size 1 may be missing or extra.
    return {0: sample_shape[-1:], 2: shape[-1:]}.get(len(shape) - len(sample_shape)) == (1,)


def _format_input(job: Job, spec: InputSpec) -> str:
    if isinstance(job, RecurrentJob):
        return f"(T, {spec.shape[-1]}) or (B, T, {spec.shape[-1]})"
    if spec.is_text:
        return "strings (convert an object array with astype(str))"
    return f"({', '.join(['B', *(str(size or 'any') for size in spec.shape)])})"


def _read_vector(array: ArrayReader) -> np.ndarray:
    values = array.read_all()
    return values[:, 0] if values.shape[1:] == (1,) else values


def _parse_lengths(vectors: dict[Role, np.ndarray], step_shape: tuple[int, ...]) -> np.ndarray:
    if Role.OFFSETS not in vectors:
        lengths = parse_lengths(vectors[Role.LENGTHS])
    elif len(vectors) == len(step_shape) == 1:
        lengths = np.diff(parse_offsets(vectors[Role.OFFSETS]))
    else:
        raise InputError("offsets requires an (N, I) input and no lengths. Pass offsets=False to ignore it.")
    if len(step_shape) == 1:
        if lengths.sum() != step_shape[0]:
            raise InputError(f"The sequences must fill the input's {step_shape[0]} rows, got {lengths.sum()} steps.")
    elif len(lengths) != step_shape[0]:
        raise InputError(f"lengths must have an entry for each of the {step_shape[0]} sequences, got {len(lengths)}.")
    elif lengths.max(initial=0) > step_shape[1]:
        raise InputError(f"lengths[{lengths.argmax()}] is {lengths.max()}, but the input has {step_shape[1]} steps.")
    return lengths


def _check_single_sequence(roles: RoleFields, arrays: dict[str, ArrayReader], step_count: int) -> None:
    """Raise if an unused array divides the `step_count` rows of the input into several sequences."""
    names = dict.fromkeys(roles.get_candidates(Role.LENGTHS) + roles.get_candidates(Role.OFFSETS))
    for name in (name for name in names if 1 < arrays[name].size < step_count):  # the others are per-step data
        values = _read_vector(arrays[name])
        for role in (role for role in (Role.LENGTHS, Role.OFFSETS) if name in roles.get_candidates(role)):
            try:
                lengths = _parse_lengths({role: values}, (step_count,))
            except InputError:
                continue
            if np.count_nonzero(lengths) > 1:
                raise roles.create_ambiguity_error(role, name)
