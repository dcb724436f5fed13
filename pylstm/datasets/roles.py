"""The fields (columns or arrays) of a data set that describe its sequences: lengths, offsets, mask and reset.

A field has a role if the user names it, or if it has the role's name. Another field that looks like one, by its name or
its values, is an error if using it would change the result: running padding as data gives wrong numbers silently.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from enum import StrEnum

import numpy as np

from pylstm.datasets.sequences import Sequences
from pylstm.errors import InputError


class Role(StrEnum):
    LENGTHS = "lengths"
    OFFSETS = "offsets"
    MASK = "mask"
    RESET = "reset"


# Matched against a name's lowercase words, joined by spaces
_NAME_PATTERNS = {
    Role.LENGTHS: r"\b(seq)?len(gth)?s?\b|(^|\b(n|num|valid) ?)((time ?)?steps|frames|tokens)$|\b(step|frame) count",
    Role.OFFSETS: r"\boffsets?\b",
    Role.MASK: r"mask|\bvalid\b|\bpad",
    Role.RESET: r"\bresets?\b|\bepisode starts?\b|\bis first\b",
}
_DESCRIPTIONS = {
    Role.LENGTHS: "the length of each sequence",
    Role.OFFSETS: "the boundaries of concatenated sequences",
    Role.MASK: "a mask that is true at valid steps",
    Role.RESET: "flags that are true where the state is reset",
}
_SAMPLE_STEPS = 1000  # how many padding and data steps are compared with the padding value
_MIN_PADDING_VALUES = 16  # below this, only 0 and NaN count as a padding value


class RoleFields:
    """The roles of one file's fields. `compatible` lists the fields whose type and shape suit each role."""

    def __init__(
        self,
        requested: Mapping[Role, str | bool | None],
        supported: Collection[Role],
        compatible: Mapping[Role, Collection[str]],
        location: str,
    ) -> None:
        self._requested, self._supported, self._location = requested, supported, location
        self.names = {role: name for role in Role if (name := self._resolve_name(role, compatible[role]))}
        self.similar_names = sorted({name for role in Role for name in compatible[role] if _matches_role(name, role)})
        open_roles = [role for role in Role if role not in self.names and requested.get(role) is not False]
        if self.names.keys() & {Role.LENGTHS, Role.OFFSETS}:
            open_roles = [role for role in open_roles if role in (Role.MASK, Role.RESET)]
        self._candidates = [(r, name) for r in open_roles for name in compatible[r] if name not in self.names.values()]

    def get_candidates(self, role: Role) -> list[str]:
        """The unused fields that are compatible with `role`, unless it is assigned or declined."""
        return [name for candidate_role, name in self._candidates if candidate_role is role]

    def check_batch(
        self,
        x: Sequences,
        arguments: Mapping[Role, np.ndarray],
        read_field: Callable[[Role, str], np.ndarray | None],
        is_first_batch: bool,
    ) -> None:
        """Raise if an unused field appears to have a role. `read_field` gives its values for this batch.

        Fields without a suggestive name are compared with the padding of `x`, in the first batch only.
        """
        if is_first_batch and Role.LENGTHS in arguments and self._requested.get(Role.LENGTHS) is None:
            self._check_padding_side(x, arguments[Role.LENGTHS])
        for role, name in self._candidates:
            is_similar = _matches_role(name, role)
            if is_similar or (is_first_batch and role is not Role.RESET):
                values = read_field(role, name)
                if values is None or not _is_in_range(role, values):
                    self._candidates = [candidate for candidate in self._candidates if candidate != (role, name)]
                elif _has_role(role, values, is_similar, x, arguments):
                    raise self.create_ambiguity_error(role, name)

    def create_ambiguity_error(self, role: Role, name: str) -> InputError:
        use = f"Pass {role}={name!r} to use it, or" if role in self._supported else "This run cannot use it. Pass"
        polarity = " If it is true at the padding instead, store its inverse as 'mask'." * (role is Role.MASK)
        return InputError(
            f"{self._location}: {name!r} may be {_DESCRIPTIONS[role]}, which would change the result. "
            f"{use} {role}=False to ignore it.{polarity}"
        )

    def _check_padding_side(self, x: Sequences, lengths: np.ndarray) -> None:
        """Keras's `pad_sequences` pads at the start by default, where `lengths` would select the padding."""
        head, padding = x.create_prefix_mask(lengths), x.create_prefix_mask(x.lengths - lengths)
        if _marks_padding(x.steps, ~padding, padding) and not _marks_padding(x.steps, head, ~head):
            raise InputError(
                f"{self._location}: 'lengths' counts steps from the start, but the padding appears to precede the "
                "data. Move it to the end, or pass lengths=False to run every step. If the padding is at the end, "
                "pass lengths='lengths'."
            )

    def _resolve_name(self, role: Role, compatible: Collection[str]) -> str | None:
        requested = self._requested.get(role)
        if requested is False or (requested is None and role not in compatible):
            return None
        name = str(role) if requested is None or requested is True else requested
        if role not in self._supported:
            raise InputError(
                f"{self._location}: this model and input format take no {role}, got {name!r}. "
                f"Pass {role}=False to ignore it."
            )
        if name not in compatible:
            raise InputError(
                f"{self._location}: {role} is {name!r}, but no such field has the type and shape of "
                f"{_DESCRIPTIONS[role]}. Those that do: {list(compatible)}."
            )
        return name


def get_valid_steps(x: Sequences, arguments: Mapping[Role, np.ndarray]) -> np.ndarray | None:
    """(N,): the steps that are neither padding nor masked. None if there are no lengths and no mask."""
    mask = arguments.get(Role.MASK)
    if Role.LENGTHS not in arguments:
        return mask
    unpadded = x.create_prefix_mask(arguments[Role.LENGTHS])
    return unpadded if mask is None else unpadded & mask


def _matches_role(name: str, role: Role) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return bool(re.search(_NAME_PATTERNS[role], " ".join(words).lower()))


def _is_in_range(role: Role, values: np.ndarray) -> bool:
    if role is Role.LENGTHS:
        return not (values > np.floor(values)).any()  # NaN is a missing length
    return bool(((values == 0) | (values == 1)).all())


def _has_role(
    role: Role, values: np.ndarray, has_similar_name: bool, x: Sequences, arguments: Mapping[Role, np.ndarray]
) -> bool:
    """Whether `values`, one per sequence or one per step, appear to have `role` and would change the result."""
    if role is Role.LENGTHS:
        lengths = np.where(values >= 0, np.minimum(values, x.lengths), x.lengths)
        is_short = lengths < x.lengths
        if not is_short.any():
            return False
        # A quick test that rejects most columns: padded sequences would all end with the same step.
        last_steps = x.steps[x.offsets[1:][is_short][:_SAMPLE_STEPS] - 1]
        if not has_similar_name and not (last_steps == last_steps[:1]).all() and not np.isnan(last_steps).all():
            return False
        masks = [x.create_prefix_mask(lengths)]
    elif role is Role.RESET:
        return bool(((values == 1) & ~x.create_prefix_mask(np.ones_like(x.lengths))).any())
    else:
        masks = [values == 1, values == 0]  # torch's padding masks are true at the padding
    valid = get_valid_steps(x, arguments)
    valid = np.ones(len(x.steps), bool) if valid is None else valid
    if has_similar_name:
        return all((valid & ~mask).any() for mask in masks)
    return any(_marks_padding(x.steps, valid & mask, valid & ~mask) for mask in masks)


def _marks_padding(steps: np.ndarray, is_data: np.ndarray, is_padding: np.ndarray) -> bool:
    """Whether the `is_padding` steps all consist of one value, and nearly none of the `is_data` steps do."""
    data, padding = (steps[np.flatnonzero(mask)[:_SAMPLE_STEPS]] for mask in (is_data, is_padding))
    if not data.size or not padding.size:
        return False
    value = padding.flat[0]

    def match_value(rows: np.ndarray) -> np.ndarray:
        return (np.isnan(rows) if np.isnan(value) else rows == value).reshape(len(rows), -1).all(axis=1)

    is_padding_value = value == 0 or np.isnan(value) or padding.size >= _MIN_PADDING_VALUES
    return bool(is_padding_value and match_value(padding).all() and match_value(data).mean() < 0.1)
