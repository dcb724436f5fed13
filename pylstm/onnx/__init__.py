"""ONNX Runtime's session, with the graph's LSTM and GRU nodes run by pylstm."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime

from pylstm import _cpu
from pylstm.errors import FormatError, InputError
from pylstm.formats.common.byte_ranges import SourceFiles
from pylstm.formats.common.messages import wrap_parse_errors
from pylstm.onnx import options as session_options
from pylstm.onnx.rewrite import ModelRewriter
from pylstm.onnx.source import ModelSource

__all__ = ["PRECISIONS", "InferenceSession"]

PRECISIONS = ("float32", "int16", "int8")


class InferenceSession(onnxruntime.InferenceSession):
    """An ONNX Runtime session in which pylstm runs the LSTM and GRU nodes, as a custom operator.

    It takes ONNX Runtime's arguments, and `precision`. By default a node runs in float32, or in int8 if the model
    has it quantised.

    replaced:  the names of the nodes that pylstm runs.
    skipped:   the recurrent parts that ONNX Runtime keeps, each with the reason.
    """

    _enable_fallback: bool
    _model_path: str | None
    _model_bytes: bytes | None

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        precision: str | None = None,
        **keywords: Any,
    ) -> None:
        if precision is not None and precision not in PRECISIONS:
            raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, but it is {precision!r}.")
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        self._user_options, self._precision, self._keywords = sess_options, precision, keywords
        self._open_session(providers, provider_options)

    @property
    def calls(self) -> dict[str, int]:
        """How many times each node in `replaced` has run."""
        return {name: node.calls for name, node in self._nodes.items()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Open the model again, since the providers decide whether its nodes are replaced."""
        fallback = self._enable_fallback
        self._open_session(providers, provider_options)
        self._enable_fallback = fallback

    def _open_session(self, providers: Any, provider_options: Any) -> None:
        source, options = self._source, self._user_options or onnxruntime.SessionOptions()
        create_session = partial(
            super().__init__, providers=providers, provider_options=provider_options, **self._keywords
        )
        with SourceFiles() as source_files:
            try:
                model, nodes, skipped = self._rewrite_model(source_files, options, providers)
                if nodes:
                    if not self._user_options and model.has_external_data():  # a caller's options may be reused
                        session_options.set_external_data_directory(options, model.link_external_data())
                    edited = source_files.enter_context(model.serialize_edited())
            except (FormatError, OSError) as error:  # ONNX Runtime raises its own error for a missing or corrupt model
                nodes, skipped = {}, {"*": str(error)}
            if nodes:
                session_options.register_operator(options)
                create_session(edited, options)
            else:
                create_session(source, self._user_options)
        self._nodes, self.replaced, self.skipped = nodes, list(nodes), skipped
        # Other libraries read these two attributes of the base class, and expect the caller's model.
        self._model_path, self._model_bytes = (None, source) if isinstance(source, bytes) else (str(source), None)

    def _rewrite_model(
        self, source_files: SourceFiles, options: onnxruntime.SessionOptions, providers: Any
    ) -> tuple[ModelSource, dict[str, _cpu.OnnxNode], dict[str, str]]:
        with wrap_parse_errors("pylstm does not read this model"):
            model = ModelSource(self._source, source_files)
            rewriter = ModelRewriter(model.file, self._precision, options.intra_op_num_threads)
        if reason := session_options.get_skip_reason(options, providers):
            rewriter.skip_all(reason)
        elif self._user_options and model.has_external_data() and session_options.redirects_external_data(options):
            rewriter.skip_all("The session's options supply the model's external data, or name a directory for it.")
        elif self._user_options:
            rewriter.skip_overridden(partial(session_options.find_overridden, options))
        return model, rewriter.replace_nodes(), rewriter.skipped
