"""The `pylstm` command.

Each public module is one subcommand, with `add_arguments(parser)` and `main(arguments) -> int`. The first line of its
docstring is its help text. All are imported at startup, so they import heavy packages lazily.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import pylstm
from pylstm.cli import bench, convert, info, inspect, run
from pylstm.cli._options import replace_keywords_with_flags
from pylstm.cli._terminal import print_error

_COMMANDS = {"bench": bench, "convert": convert, "info": info, "inspect": inspect, "run": run}
_REQUIREMENTS = {"distributed": "dask[distributed]"}  # by module, where the names differ


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for a failure, 2 for a usage error, 130 after Ctrl-C."""
    arguments = _build_parser().parse_args(argv)
    try:
        status = arguments.command_main(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader exited, as `head` does. Python would flush stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("PYLSTM_TRACEBACK"):
            raise
        print_error(f"pylstm {arguments.command}: {_format_error(error)}")
        return 1


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pylstm", description=pylstm.__doc__)
    parser.add_argument("--version", action="version", version=f"pylstm {pylstm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(command_main=module.main)
    return parser


def _format_error(error: Exception) -> str:
    if isinstance(error, pylstm.Error):
        return replace_keywords_with_flags(str(error))
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else str(error)
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}".strip()
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith("pylstm"):
        package = error.name.partition(".")[0]
        requirement = _REQUIREMENTS.get(package, package)
        return f"This requires the package {package}, which is not installed: pip install '{requirement}'"
    return f"Unexpected {type(error).__name__}: {error}\nSet PYLSTM_TRACEBACK=1 to print the traceback."
