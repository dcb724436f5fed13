from typing import NamedTuple

import pytest

from pylstm.cli import main


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `pylstm ...` in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYLSTM_TRACEBACK", raising=False)

    def run_command(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit_error:
            status = exit_error.code
        return CommandResult(status, *capsys.readouterr())

    return run_command
