"""A write that fails, for whatever reason, leaves the old file whole."""

import operator
import os
import resource
import signal
import subprocess

import pytest

from pylstm.formats.writing import WRITERS
from pylstm.support import files
from pylstm.support.files import atomic_write
from tests import models, process


def test_file_is_replaced_only_on_success(tmp_path):
    (path := tmp_path / "model.bin").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["model.bin"]


def test_preserves_links_and_permissions(tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    with atomic_write(link) as temporary_path:
        temporary_path.write_text("new")
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o640


def test_rejects_unwritable_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/m\.pt"):
        models.make_cell_k().save(tmp_path / "absent" / "m.pt")
    with pytest.raises(OSError, match="not a regular file"):
        models.make_cell_k().save(tmp_path, "torch")


def save_with_size_limit(directory, fatal):
    """The limit fails a write as a full disk does or, if its signal is not ignored, kills the process mid-write."""
    weights, errors = models.make_cell(64, 64), []
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    for format in WRITERS:
        with pytest.raises(OSError) as caught:
            weights.save(f"{directory}/model", format)
        errors.append(caught.value.strerror)
    return errors


def test_full_disk_preserves_old_file(tmp_path):
    (tmp_path / "model").write_text("old")
    assert process.run_isolated(save_with_size_limit, str(tmp_path), False) == ["File too large"] * len(WRITERS)
    assert (tmp_path / "model").read_text() == "old" and os.listdir(tmp_path) == ["model"]


def test_killed_writer_preserves_old_file(tmp_path):
    (tmp_path / "model").write_text("old")
    command = process.build_command(save_with_size_limit, str(tmp_path), True)
    assert subprocess.run(command, cwd=process.ROOT, check=False).returncode == -signal.SIGXFSZ
    assert (tmp_path / "model").read_text() == "old"
    assert [path.stat().st_size for path in tmp_path.glob(".*/model")] == [50_000]


def test_removes_unlocked_temporary_directory(tmp_path):
    (tmp_path / ".pylstm-empty").mkdir()
    files.remove_stale_temporary_directories(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("before", ["_remove_on_termination", "fcntl.flock"])
def test_writer_retries_when_temporary_directory_is_removed(tmp_path, monkeypatch, before):
    original = operator.attrgetter(before)(files)

    def sweep_first(*arguments):
        monkeypatch.undo()
        files.remove_stale_temporary_directories(tmp_path)
        assert not list(tmp_path.iterdir())
        return original(*arguments)

    monkeypatch.setattr(f"pylstm.support.files.{before}", sweep_first)
    with files.atomic_write(tmp_path / "out") as temporary_path:
        temporary_path.write_text("whole")
        files.remove_stale_temporary_directories(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]
