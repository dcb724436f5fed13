"""Error messages about files, whose names and contents are untrusted text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from errno import ENOENT

from pylstm.errors import Error, FormatError


class MissingFileError(FormatError, FileNotFoundError):
    """The source path does not exist."""

    errno = ENOENT


def escape_control_characters(text: str, max_length: int = 2000) -> str:
    """Escape non-printable characters, so that a terminal does not interpret them, and truncate to `max_length`."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:max_length])
    return escaped + "..." * (len(text) > max_length)


def format_names(names: Iterable[object], max_count: int = 24) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:max_count]) + f" and {len(quoted) - max_count} more" * (len(quoted) > max_count)


@contextmanager
def wrap_parse_errors(context: str) -> Iterator[None]:
    """Convert any parsing exception into a `FormatError` whose message starts with `context`.

    A corrupt file can have a value of any type in any field. So the parsers validate only what could otherwise give
    a wrong result or an unbounded cost, and a wrong type or a missing key is reported here.
    """
    try:
        yield
    except (MemoryError, ImportError, PermissionError, MissingFileError):
        raise
    except Error as error:
        raise FormatError(escape_control_characters(f"{context}: {error}")) from None
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        raise FormatError(
            escape_control_characters(f"{context}: The data is corrupt or truncated ({detail}).")
        ) from error
