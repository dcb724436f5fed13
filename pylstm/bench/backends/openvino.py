"""An infer request in float32, compiled for fixed shapes and for latency, that copies neither inputs nor outputs."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial

from pylstm.bench.backends import Backend, Variant
from pylstm.bench.backends.onnx_case import OnnxCase
from pylstm.bench.case import BenchmarkCase


def create_variants(backend: Backend, case: BenchmarkCase, threads: Sequence[int]) -> Iterator[Variant]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then reports to nobody
    import openvino

    graph, core = OnnxCase(case), openvino.Core()
    model = core.read_model(graph.model.SerializeToString())
    for thread_count in threads:
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": thread_count,
        }
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        call = partial(request.infer, graph.feed, share_inputs=True, share_outputs=True)
        yield Variant("infer", thread_count, call, lambda result: graph.to_result(result.to_tuple()))
