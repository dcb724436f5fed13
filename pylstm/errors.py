"""The exceptions that pylstm raises. A message names the argument or file, the rule and what was received."""


class Error(Exception):
    """Base class of pylstm's exceptions."""


class InputError(Error, ValueError):
    """An argument is invalid."""


class FormatError(Error, ValueError):
    """A source cannot be read as a recurrent model, or a target format cannot represent the model."""


class DeviceError(Error, RuntimeError):
    """The requested device is unavailable."""
