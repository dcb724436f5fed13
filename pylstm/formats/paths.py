"""Resolves a directory, a checkpoint prefix or any file of a multi-file model to the model's primary file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pylstm.errors import FormatError
from pylstm.formats import unsupported_formats
from pylstm.formats.common.messages import MissingFileError, escape_control_characters, format_names

# In order of precedence. The first pattern with a match must have exactly one.
_MODEL_FILE_PATTERNS = (
    r"__model__|.*\.pdmodel",
    r"saved_model\.pb",
    r"model\.weights\.h5",
    r".*\.safetensors\.index\.json",
    r".*\.(bin\.index|weights)\.json",
    r".*\.(index|safetensors|pylstm|onnx|keras|h5|hdf5|pt|pt2|pth|ckpt|jit|pdparams|pdiparams|params|msgpack)|pytorch_model\.bin",
    r"model|.*\.npz",
)
# Hidden files, and what trainers save beside a model. stable-baselines3 writes policy.optimizer.pth.
_AUXILIARY_FILE = re.compile(r"(^|/)\.[^./]|(^|[/.])(optimizer|scheduler|rng_state|pytorch_variables)\.pth?$")
# For each secondary file of a multi-file model, the suffixes that its primary file may have.
_PRIMARY_FILE_SUFFIXES = {
    r"\.(data-\d{5}-of-\d{5}|meta)$": (".index",),
    r"-\d{5}-of-\d{5}(\.safetensors|\.bin)$": (r"\1.index.json",),
    r"_\d{5}\.weights\.h5$": (".weights.json",),
    r"\.pdiparams(\.info)?$": (".pdmodel", ".json"),
    r"^__params__$": ("__model__",),
    r"^keras_metadata\.pb$": ("saved_model.pb",),
    r"-symbol\.json$": ("-0000.params",),
}
_CHECKPOINT_SUFFIXES = (".index", ".pdmodel", ".pdiparams", ".pdparams", "-0000.params")


def resolve_model_path(path: Path) -> Path:
    if path.is_dir():
        path = _find_model_in_directory(path)
    elif path.name == "checkpoint" and path.is_file():
        path = _find_latest_checkpoint(path.parent) or path
    elif not path.exists():
        path = _find_sibling_file(path, [path.name + suffix for suffix in _CHECKPOINT_SUFFIXES]) or path
    if not path.exists():
        raise MissingFileError(escape_control_characters(f"{path}: No such file, directory or checkpoint."))
    if not path.is_file():
        raise FormatError("The path is not a regular file.")
    return get_primary_file(path)


def get_primary_file(path: Path, exists: Callable[[Path], bool] = Path.is_file) -> Path:
    """For any file of a multi-file model, the file that references the others."""
    for pattern, suffixes in _PRIMARY_FILE_SUFFIXES.items():
        if re.search(pattern, path.name):
            return _find_sibling_file(path, [re.sub(pattern, suffix, path.name) for suffix in suffixes], exists) or path
    return path


def select_model_file(names: Iterable[str]) -> str | None:
    """The model file among the files of a directory or an archive."""
    candidates = {name: name.rpartition("/")[2] for name in names if not _AUXILIARY_FILE.search(name)}
    for pattern in _MODEL_FILE_PATTERNS:
        matches = [name for name, base_name in candidates.items() if re.fullmatch(pattern, base_name, re.IGNORECASE)]
        if len(matches) > 1:
            raise FormatError(
                f"The source has several models: {format_names(matches)}. Pass the path of one, after unpacking "
                "any archive."
            )
        if matches:
            return matches[0]
    return None


def select_single_file(names: Iterable[str]) -> str | None:
    """The only file in `names`, whatever its name, or None if there are several."""
    files = [name for name in names if not name.endswith("/") and not _AUXILIARY_FILE.search(name)]
    return files[0] if len(files) == 1 else None


def _find_sibling_file(sibling: Path, names: list[str], exists: Callable[[Path], bool] = Path.is_file) -> Path | None:
    return next((sibling.with_name(name) for name in names if exists(sibling.with_name(name))), None)


def _find_model_in_directory(directory: Path) -> Path:
    if latest := _find_latest_checkpoint(directory):
        return latest
    names = sorted(path.name for path in directory.iterdir() if path.is_file() and not path.name.startswith("."))
    if name := select_model_file(names) or select_single_file(names):
        return directory / name
    if any(re.fullmatch(r"lstmp?_\d+\.w_0", name) for name in names):
        raise FormatError("The directory has fluid parameters without their __model__ file, which defines the graph.")
    unsupported_formats.check_file_names([*names, directory.name])
    raise FormatError(
        f"The directory has no model file with a known name. It contains {format_names(names) or 'no file'}."
    )


def _find_latest_checkpoint(directory: Path) -> Path | None:
    """TensorFlow stores the latest checkpoint's path in a text file, often as a path on the training machine."""
    if not (directory / "checkpoint").is_file():
        return None
    with open(directory / "checkpoint", encoding="utf-8", errors="replace") as file:
        match = re.match(r'model_checkpoint_path: "(?:.*[/\\])?([^/\\\0]+)"', file.readline(1024))
    return _find_sibling_file(directory / "checkpoint", [f"{match[1]}.index"]) if match else None
