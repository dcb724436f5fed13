"""Atomic file writes: a reader sees the old contents or the new contents, never a partial file."""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TEMPORARY_PREFIX = ".pylstm-"  # the prefix of a hidden directory that holds a temporary file
_LOCK_FILE_NAME = ".pylstm-lock"  # a file in that directory, locked while the writing process is alive


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move the file written there onto `path` if the block succeeds.

    The temporary file has the final name, in a hidden directory next to the target, so writers that depend on the
    suffix work. A symbolic link is followed, and a file that is replaced keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"{os.fspath(path)} cannot be written: it exists and is not a regular file.")
    with _create_temporary_directory(target.parent, path) as directory:
        temporary_path = directory / Path(path).name
        yield temporary_path
        with open(temporary_path, "rb+") as file:
            os.fsync(file.fileno())  # a full disk may report itself only here
        if target.exists():
            shutil.copymode(target, temporary_path)
        os.replace(temporary_path, target)


def matches_any_file(path: Path, files: Iterable[Path]) -> bool:
    """Whether `path` exists and is one of these files, under any name or through any link."""
    return path.exists() and any(file.exists() and path.samefile(file) for file in files)


def remove_stale_temporary_directories(directory: Path) -> None:
    """Delete the temporary directories that killed processes left in `directory`. Locked ones are kept."""
    for temporary_directory in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        with suppress(OSError):  # an empty directory has no lock file to test
            temporary_directory.rmdir()
        with suppress(OSError):
            with open(temporary_directory / _LOCK_FILE_NAME, "rb+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(file.name)
            shutil.rmtree(temporary_directory)


@contextmanager
def _create_temporary_directory(parent: Path, path: str | os.PathLike[str]) -> Iterator[Path]:
    """A locked, hidden directory. Another process may remove it as stale before it is locked, so this retries."""
    while True:
        try:
            temporary_directory = tempfile.TemporaryDirectory(
                prefix=_TEMPORARY_PREFIX, dir=parent, ignore_cleanup_errors=True
            )
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        directory = Path(temporary_directory.name)
        with _remove_on_termination(directory), temporary_directory:
            try:
                lock_file = open(directory / _LOCK_FILE_NAME, "wb")
            except FileNotFoundError:
                continue
            with lock_file:
                with suppress(OSError):  # on a file system without locks, the directory is never considered stale
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
                if (directory / _LOCK_FILE_NAME).exists():
                    yield directory
                    return


@contextmanager
def _remove_on_termination(directory: Path) -> Iterator[None]:
    """Remove `directory` on SIGTERM and SIGHUP, which skip clean-up, unless the program has its own handlers."""
    owner_pid = os.getpid()

    def handle_signal(signal_number: int, frame: object) -> None:
        if os.getpid() == owner_pid:  # a forked child inherits the handler, but does not own the directory
            shutil.rmtree(directory, ignore_errors=True)
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
        os._exit(128 + signal_number)  # PID 1 of a container ignores the default action

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        n for n in (signal.SIGTERM, signal.SIGHUP) if is_main_thread and signal.getsignal(n) is signal.SIG_DFL
    ]
    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, handle_signal)
        yield
    finally:
        for signal_number in signal_numbers:
            if signal.getsignal(signal_number) is handle_signal:
                signal.signal(signal_number, signal.SIG_DFL)
