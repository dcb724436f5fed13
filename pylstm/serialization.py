"""The pickle format of pylstm's objects: a type name, a version and named fields, passed to `from_serialized`.

A pickle therefore depends on no private class, module path or field order.
"""

from __future__ import annotations

import dataclasses
import pkgutil
from typing import Any, ClassVar, Self

from pylstm.errors import FormatError

# The names are a stored format, and never change. The locations may.
SERIALIZED_TYPES = {
    "Activation": "pylstm.activations:Activation",
    "Cell": "pylstm.cell:Cell",
    "GRU": "pylstm.lstm:GRU",
    "LSTM": "pylstm.lstm:LSTM",
    "Layer": "pylstm.cell:Layer",
    "Model": "pylstm.models.model:Model",
    "SequencePlan": "pylstm.sequence.plan:SequencePlan",
    "TorchAccelerator": "pylstm.torch.accelerator:Accelerator",
    "Weights": "pylstm.weights:Weights",
}
_TYPE_NAMES = {location: name for name, location in SERIALIZED_TYPES.items()}


class Serializable:
    """Base class of the types in `SERIALIZED_TYPES`. By default, the stored fields are those of the dataclass.

    To rename a field or change its meaning, increment `_serialized_version` and migrate in `_from_fields`.
    """

    _serialized_version: ClassVar[int] = 1

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        serialized_type = _TYPE_NAMES.get(f"{cls.__module__}:{cls.__qualname__}", cls)
        return from_serialized, (serialized_type, self._serialized_version, self._to_fields())

    def _to_fields(self) -> dict[str, Any]:
        """The object as built-in values, arrays and other `Serializable` objects."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    @classmethod
    def _from_fields(cls, fields: dict[str, Any], version: int) -> Self:
        """The inverse of `_to_fields`, for `version` up to `_serialized_version`."""
        return cls(**fields)


def from_serialized(serialized_type: str | type[Serializable], version: int, fields: dict[str, Any]) -> Any:
    """Construct an object from the data in its pickle. `pickle.load` calls this.

    `serialized_type` is a name such as "LSTM", or the class itself for a user's subclass.
    """
    if not isinstance(serialized_type, str):
        cls = serialized_type
    elif serialized_type in SERIALIZED_TYPES:
        cls = pkgutil.resolve_name(SERIALIZED_TYPES[serialized_type])
    else:
        raise FormatError(f"The pickle holds a {serialized_type!r}, which this pylstm does not have. Upgrade pylstm.")
    if version > cls._serialized_version:
        raise FormatError(
            f"The pickle holds a {cls.__name__} of version {version}, but this pylstm reads versions up to "
            f"{cls._serialized_version}. Upgrade pylstm."
        )
    return cls._from_fields(fields, version)


from_serialized.__module__ = "pylstm"  # so that pickles name the public location
