"""Inspects the caller's `SessionOptions` for settings that prevent replacement, and registers the custom operator."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NoSuchFile, RuntimeException

from pylstm import _cpu
from pylstm.support.locks import CallLock

_CPU = "CPUExecutionProvider"
_CPU_ONLY_PROVIDERS = (_CPU, "AzureExecutionProvider")  # the second is in every build, and takes no node
_PLACEHOLDER = np.frombuffer(b"a placeholder from pylstm", np.uint8)
_FATAL = 4  # the log level that silences a probe session's errors
_SESSION_ERRORS = (Fail, InvalidArgument, NoSuchFile, RuntimeException)

# Options cannot be copied, so the caller's own are changed, and several threads may be opening sessions with them.
_lock = CallLock()
_registered: WeakSet[onnxruntime.SessionOptions] = WeakSet()


def get_skip_reason(options: onnxruntime.SessionOptions, providers: Any) -> str | None:
    """Return the reason why a session with these arguments cannot have its nodes replaced, or None."""
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    others = [
        name for name in names if name not in _CPU_ONLY_PROVIDERS and name in onnxruntime.get_available_providers()
    ]
    if others or (options.has_providers() and not names):
        return f"The session runs on {others[0] if others else 'the providers in its options'}."
    if options.optimized_model_filepath:
        return "The session saves its optimised graph, which has to load without pylstm."
    return None


def find_overridden(options: onnxruntime.SessionOptions, names: Collection[str]) -> set[str]:
    """Return the subset of `names` whose values the options override.

    `SessionOptions` has no getter for them, so this runs a probe model that returns a placeholder under each name.
    """
    stored = [numpy_helper.from_array(_PLACEHOLDER, name) for name in names]
    return _find_replaced_outputs(options, _build_probe_model(stored), names)


def redirects_external_data(options: onnxruntime.SessionOptions) -> bool:
    """Whether the options make ONNX Runtime read external data from memory, or from another directory.

    `SessionOptions` has no getter for that either, so this runs a probe model with one external tensor.
    """
    tensor = TensorProto(name="data", data_type=TensorProto.UINT8, dims=_PLACEHOLDER.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=tensor.name)
    with TemporaryDirectory(prefix="pylstm-") as directory:
        Path(directory, tensor.name).write_bytes(_PLACEHOLDER.tobytes())
        (path := Path(directory, "model.onnx")).write_bytes(_build_probe_model([tensor]))
        return bool(_find_replaced_outputs(options, path, [tensor.name]))


def set_external_data_directory(options: onnxruntime.SessionOptions, directory: str) -> None:
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", directory)


def _build_probe_model(tensors: list[TensorProto]) -> bytes:
    outputs = [helper.make_tensor_value_info(tensor.name, tensor.data_type, None) for tensor in tensors]
    graph = helper.make_graph([], "placeholders", [], outputs, tensors)
    return bytes(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )


def _find_replaced_outputs(
    options: onnxruntime.SessionOptions, model: bytes | Path, names: Collection[str]
) -> set[str]:
    """Run the probe `model` with `options`, and return the outputs among `names` that differ from the placeholder."""

    def run_probe() -> set[str]:
        settings = options.enable_profiling, options.log_severity_level
        options.enable_profiling, options.log_severity_level = False, _FATAL
        try:
            values = onnxruntime.InferenceSession(model, options, [_CPU]).run(None, {})
        except _SESSION_ERRORS:  # what the options supply must match a tensor or a file of the model
            return set(names)
        finally:
            options.enable_profiling, options.log_severity_level = settings
        return {name for name, value in zip(names, values, strict=True) if not np.array_equal(value, _PLACEHOLDER)}

    return _lock.run(run_probe)


def register_operator(options: onnxruntime.SessionOptions) -> None:
    """Register once for each `options`: ONNX Runtime rejects a duplicate registration."""

    def register_once() -> None:
        if options not in _registered:
            options.register_custom_ops_library(_cpu.__file__)
            _registered.add(options)

    _lock.run(register_once)
