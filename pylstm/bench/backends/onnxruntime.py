"""`InferenceSession.run`. In int8, each of the ways to call `quantize_dynamic` is a variant."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime

from pylstm.bench.backends import Backend, Variant
from pylstm.bench.backends.onnx_case import OnnxCase
from pylstm.bench.case import BenchmarkCase
from pylstm.errors import FormatError
from pylstm.kind import Kind


def create_variants(backend: Backend, case: BenchmarkCase, threads: Sequence[int]) -> Iterator[Variant]:
    graph = OnnxCase(case)
    if backend.precision == "int8" and case.weights.kind is Kind.GRU:
        raise FormatError("ONNX Runtime cannot quantise a GRU.")
    models = _quantize_model(graph.model) if backend.precision == "int8" else {"run": graph.model.SerializeToString()}
    for name, model in models.items():
        for thread_count in threads:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = thread_count, 3
            session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            outputs = [output.name for output in session.get_outputs()]
            yield Variant(name, thread_count, partial(session.run, outputs, graph.feed), graph.to_result)
            if backend.reuse:
                yield _create_io_binding_variant(session, graph, thread_count)


def _create_io_binding_variant(session: onnxruntime.InferenceSession, graph: OnnxCase, threads: int) -> Variant:
    binding, outputs = session.io_binding(), session.run(None, graph.feed)
    for name, value in graph.feed.items():
        binding.bind_cpu_input(name, value)
    for entry, value in zip(session.get_outputs(), outputs, strict=True):
        value[...] = 0
        binding.bind_output(entry.name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)
    return Variant(
        "I/O binding", threads, partial(session.run_with_iobinding, binding), lambda _: graph.to_result(outputs)
    )


def _quantize_model(model: onnx.ModelProto) -> dict[str, bytes]:
    """Full-range signed weights are the default. They can saturate without VNNI, which the other two avoid."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    logging.disable(logging.WARNING)  # advice to pre-process, which would do nothing to this graph
    settings = {
        "int8 weights": {"weight_type": QuantType.QInt8},
        "7-bit weights by channel": {"weight_type": QuantType.QInt8, "per_channel": True, "reduce_range": True},
        "uint8 weights by channel": {"weight_type": QuantType.QUInt8, "per_channel": True},
    }
    models = {}
    with TemporaryDirectory() as directory:
        source, target = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, source)
        for name, options in settings.items():
            quantize_dynamic(source, target, op_types_to_quantize=["LSTM"], **options)
            models[name] = target.read_bytes()
    return models
