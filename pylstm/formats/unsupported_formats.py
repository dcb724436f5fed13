"""Identifies unsupported file formats, with advice on how to obtain a supported file."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pylstm.errors import FormatError
from pylstm.formats.common.byte_ranges import ByteRange, SourceFiles
from pylstm.formats.common.entries import UnsupportedLayer
from pylstm.formats.containers import protobuf

_USE_ORIGINAL_MODEL = "which is not supported. Use the Keras, torch or ONNX model that it was converted from"
_USE_FROM_ARRAYS = "which is not supported. Extract its arrays with that framework, and pass them to pylstm.from_arrays"
_CORE_ML = f"a Core ML model, {_USE_ORIGINAL_MODEL}"
_OPENVINO = f"an OpenVINO IR model, {_USE_ORIGINAL_MODEL}"
_TFJS = (
    "a TensorFlow.js model, which is not supported. Convert it with "
    "`tensorflowjs_converter --input_format tfjs_layers_model --output_format keras`"
)
_DESCRIPTIONS_BY_SIGNATURE = {
    rb"\Z": "empty",
    rb"\s*(<\?xml[^>]*>\s*)?<net\s": _OPENVINO,
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML, not a model. The download may have failed",
    rb"7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!": "an archive. Unpack it first",
    rb"\x04\x22\x4d\x18|ZF0x": (
        "compressed with LZ4 or by an old joblib, which is not supported. If joblib wrote it, open it with "
        "joblib.load and pass the result"
    ),
    rb"....TFL3": f"a TensorFlow Lite model, {_USE_ORIGINAL_MODEL}",
    rb"....ORTM": "in ONNX Runtime's .ort format, which is not supported. Use the original .onnx file",
    rb"....ET\d\d": f"an ExecuTorch program, {_USE_ORIGINAL_MODEL}",
    rb"[fp]trt": f"a TensorRT engine, {_USE_ORIGINAL_MODEL}",
    rb"7767517\s": f"an ncnn model, {_USE_ORIGINAL_MODEL}",
    rb"GGUF": f"a GGUF file, {_USE_ORIGINAL_MODEL}",
    rb"\n.{2,200}?\x12.(Placeholder|Const)": "a frozen TensorFlow graph, which is not supported. Use its checkpoint",
}
_DESCRIPTIONS_BY_NAME = {
    r".*\.index": "a truncated or corrupt checkpoint index: it does not end with the magic number",
    r".*\.pdiparams": "a file of Paddle parameters without names, and their .pdmodel or .json is missing",
    r"group\d+-shard\d+of\d+(\.bin)?": _TFJS,
    r"coremldata\.bin|.*\.(mlmodel|mlpackage|mlmodelc)": _CORE_ML,
    r".*\.caffemodel": f"a Caffe model, {_USE_FROM_ARRAYS}",
    r".*\.t7": f"a Lua Torch file, {_USE_FROM_ARRAYS}",
    r".*\.traineddata": "a Tesseract model, which is not supported",
}
# A version and a description, which also matches a SavedModel
_CORE_ML_SIGNATURE = rb"\x08.\x12[\x80-\xff]*[^\x80-\xff]\n"
_CORE_ML_MIN_MODEL_FIELD = 200  # the lowest field number of a Core ML model body


def _make_error(description: str) -> FormatError:
    return FormatError(f"The file is {description}.")


def make_unknown_file_error(file: ByteRange, path: Path, source_files: SourceFiles) -> FormatError:
    header = file.read_prefix(512)
    descriptions = [
        description
        for signature, description in _DESCRIPTIONS_BY_SIGNATURE.items()
        if re.match(signature, header, re.DOTALL)
    ]
    descriptions += [
        description for name, description in _DESCRIPTIONS_BY_NAME.items() if re.fullmatch(name, path.name)
    ]
    if (
        path.suffix == ".bin"
        and source_files.has_file(xml := path.with_suffix(".xml"))
        and b"<net" in source_files.open_file(xml).read_prefix(99)
    ):
        descriptions.insert(0, _OPENVINO)
    fallback = (
        f"truncated or in an unknown format: it starts with {header[:8]!r}. "
        "For a raw blob, pass format='anakin' or 'cudnn', and its sizes"
    )
    return _make_error(descriptions[0] if descriptions else fallback)


def check_protobuf(file: ByteRange) -> None:
    """Reject Core ML models, whose first bytes also match ONNX and SavedModel."""
    if re.match(_CORE_ML_SIGNATURE, file.read_prefix(16), re.DOTALL) and any(
        field.number >= _CORE_ML_MIN_MODEL_FIELD for field in protobuf.iterate_fields(file)
    ):
        raise _make_error(_CORE_ML)


def check_json(document: Any) -> None:
    if "weightsManifest" in document or "modelTopology" in document:
        raise _make_error(_TFJS)
    if "itemInfoEntries" in document:  # the manifest of an .mlpackage
        raise _make_error(_CORE_ML)
    if {"class_name", "config"} <= document.keys():
        raise _make_error(
            "a Keras model's configuration in JSON, which has no weights. Pass the path of the weights file"
        )


def identify_nam_model(document: dict[str, Any]) -> Iterator[UnsupportedLayer]:
    if {"architecture", "config", "weights"} <= document.keys():
        yield UnsupportedLayer(
            "",
            f"a Neural Amp Modeler (.nam) model with the architecture {document['architecture']!r}, which is not "
            "supported. read_tensors(source)['weights'] has its parameters as one vector",
        )


def check_file_names(names: Collection[str]) -> None:
    """Raise if the file names of a directory or an archive identify an unsupported format."""
    if any(name.endswith(".xml") and f"{name[:-4]}.bin" in names for name in names):
        raise _make_error(_OPENVINO)
    for pattern, description in _DESCRIPTIONS_BY_NAME.items():
        if any(re.fullmatch(pattern, name.rpartition("/")[2]) for name in names):
            raise _make_error(description)
