"""What `torch.save`, `jit.save` and `export.save` write, and plain pickles. A tensor is a view of a storage."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from pylstm.errors import FormatError
from pylstm.formats.common import limits
from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.common.tensors import Tensor, Tensors, parse_dtype, parse_shape
from pylstm.formats.containers import module_info, pickled_arrays, pickled_objects, torch_export, unpickler
from pylstm.formats.containers.archive import ZipArchive
from pylstm.formats.containers.pickled_objects import PickleContents
from pylstm.formats.containers.unpickler import PickledDict, PickledList, PickledObject

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
STORAGE_DTYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"}
STORAGE_DTYPES |= {"Byte": "uint8", "Untyped": "uint8"}
_OTHER_ITEM_SIZES = {"ComplexDouble": 16, "ComplexFloat": 8, "QInt32": 4}  # the other quantized types take one byte
_QUANTIZED_DTYPES = {"QInt8": "int8", "QUInt8": "uint8"}
_EXPORTED_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 12: "bool"}
_EXPORTED_DTYPES |= {6: "float16", 7: "float32", 8: "float64", 13: "bfloat16"}
_VIEW_REBUILDERS = [f"torch._utils._rebuild_tensor{suffix}" for suffix in ("", "_v2", "_v3")]
_WRAPPER_REBUILDERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_device_tensor",
    "torch.nn.parameter.Parameter",
)


class Storage(NamedTuple):
    kind: str  # "Float" for torch.FloatStorage, or torch.cuda.FloatStorage
    open_data: Callable[[], ByteRange]
    offset: int = 0  # in elements
    big_endian: bool = False


def read_archive(archive: ZipArchive, pickle_name: str) -> PickleContents:
    directory = pickle_name.removesuffix("data.pkl")
    big_endian = _is_big_endian(archive, directory)
    member, file = cache(archive.open_member), archive.open_metadata(pickle_name)
    root = unpickler.load_pickle(
        file, lambda key: Storage(_get_storage_kind(key), partial(member, f"{directory}data/{key[2]}"), 0, big_endian)
    )
    return pickled_objects.collect_contents(
        root,
        file.limiter,
        partial(_rebuild_tensor, limiter=file.limiter),
        partial(_get_class_source, archive, directory),
    )


def read_exported_program(archive: ZipArchive, config_name: str) -> Tensors:
    """`torch.export.save` describes its tensors and its graph in JSON."""
    directory = config_name.partition("/")[0] + "/"
    big_endian = _is_big_endian(archive, directory)

    def load(record: Any, shape: tuple[int, ...]) -> np.ndarray:
        meta, name = record["tensor_meta"], f"{config_name.rpartition('/')[0]}/{record['path_name']}"
        if record["use_pickle"] or meta["dtype"] not in _EXPORTED_DTYPES:
            raise FormatError(f"The tensor is pickled or does not hold real numbers (dtype code {meta['dtype']}).")
        storage, strides = (
            Storage("", partial(archive.open_member, name), 0, big_endian),
            [n["as_int"] for n in meta["strides"]],
        )
        return _read_view(storage, _EXPORTED_DTYPES[meta["dtype"]], meta["storage_offset"]["as_int"], shape, strides)

    records = json.loads(archive.open_metadata(config_name).read_bytes())["config"]
    shapes = {name: parse_shape(n["as_int"] for n in r["tensor_meta"]["sizes"]) for name, r in records.items()}
    tensors = {name: Tensor(shape, partial(load, records[name], shape)) for name, shape in shapes.items()}
    module_infos = torch_export.get_modules_from_json(
        archive.open_metadata(f"{directory}models/model.json").read_bytes()
    )
    return module_info.attach_owners(tensors, module_infos.__getitem__)


def read_pickle_tensors(file: ByteRange) -> Tensors:
    return read_pickle(file).tensors


def read_pickle(file: ByteRange) -> PickleContents:
    """A plain pickle, joblib's, or torch's format before 1.6, which starts with a pickled magic number."""
    root = unpickler.load_pickle(file, on_build=pickled_arrays.skip_joblib_data)
    root = _read_legacy_format(file) if isinstance(root, int) and root == _LEGACY_MAGIC else root
    return pickled_objects.collect_contents(root, file.limiter, partial(_rebuild_tensor, limiter=file.limiter))


def _get_class_source(archive: ZipArchive, directory: str, class_name: str) -> str:
    """The source text of one TorchScript class."""
    module, _, name = class_name.rpartition(".")
    if (member := f"{directory}code/{module.replace('.', '/')}.py") not in archive.names:
        return ""
    text = "\n" + archive.open_metadata(member).read_bytes().decode(errors="replace")
    return text.partition(f"\nclass {name}(")[2].partition("\nclass ")[0]


def _is_big_endian(archive: ZipArchive, directory: str) -> bool:
    return (
        f"{directory}byteorder" in archive.names
        and archive.open_metadata(f"{directory}byteorder").read_bytes() == b"big"
    )


def _read_view(storage: Storage, dtype_name: str, offset: int, shape: tuple[int, ...], strides: Any) -> np.ndarray:
    """Read only the byte range of the storage that the tensor covers."""
    dtype, data, element_strides = parse_dtype(dtype_name), storage.open_data(), parse_shape(strides)
    data.limiter.reserve_bytes(math.prod(shape) * dtype.itemsize, f"a tensor of shape {shape}")
    count = (
        0
        if 0 in shape
        else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, element_strides, strict=True))
    )
    buffer = data.get_subrange(
        sum(parse_shape([storage.offset, offset])) * dtype.itemsize, count * dtype.itemsize
    ).read_bytes()
    if storage.big_endian:
        buffer = np.frombuffer(buffer, f"u{dtype.itemsize}").byteswap().tobytes()
    byte_strides = [
        stride * dtype.itemsize * (extent > 1) for extent, stride in zip(shape, element_strides, strict=True)
    ]
    return np.ndarray(shape, dtype, buffer, strides=byte_strides)


def _get_storage_kind(key: PickledList) -> str:
    return key[1].name.rpartition(".")[2].removesuffix("Storage")


def _read_legacy_format(file: ByteRange) -> Any:
    """After the magic: a version, the system's sizes, the object, the storages' keys, and then the storages."""
    kinds: dict[str, str] = {}
    storage_ranges: dict[str, ByteRange] = {}

    def load_persistent(key: PickledList) -> Any:
        if key[0] == "module":  # a class, beside its source text
            return key[1]
        kinds[name := str(key[2])] = _get_storage_kind(key)
        return Storage(kinds[name], lambda: storage_ranges[name], key[5][1] if len(key) > 5 and key[5] else 0)

    _, _, root, keys = (unpickler.load_pickle(file, load_persistent) for _ in range(4))
    for name in map(str, keys):
        kind = kinds[name]
        itemsize = (
            parse_dtype(STORAGE_DTYPES[kind]).itemsize if kind in STORAGE_DTYPES else _OTHER_ITEM_SIZES.get(kind, 1)
        )
        storage_ranges[name] = file.take_range(file.read_struct("q")[0] * itemsize)
    return root


def _rebuild_tensor(record: PickledObject, limiter: limits.ResourceLimiter, depth: int = 0) -> Tensor | None:
    """The tensor that a call of one of torch's rebuilding functions would make."""
    limits.check_limit(depth, limits.MAX_DEPTH, "The depth of nesting")
    name, args = record.name, record.args or PickledList()
    if name.startswith(_WRAPPER_REBUILDERS) and isinstance(args[0], PickledObject):
        return _rebuild_tensor(args[0], limiter, depth + 1)
    if name.startswith("torch._tensor._rebuild_from_type"):  # a subclass of Tensor
        return _rebuild_tensor(PickledObject(args[0].name, args[2]), limiter, depth + 1)
    if name in _VIEW_REBUILDERS:
        shape = parse_shape(args[2])
        return Tensor(shape, partial(_load_tensor, args, shape, name.endswith("v3"), limiter))
    if name == "torch._utils._rebuild_qtensor":
        return Tensor(parse_shape(args[2]), partial(_dequantize_tensor, args, limiter))
    if name.startswith("torch._utils._rebuild"):
        return Tensor.make_unreadable(f"The tensor is built by {name}, so it is not a dense tensor of real numbers.")
    return None


def _resolve_storage(stored: Any, limiter: limits.ResourceLimiter) -> Storage:
    if isinstance(stored, PickledObject) and stored.name == "torch.storage._load_from_bytes" and stored.args:
        # `pickle.dump` of a tensor embeds a whole legacy file.
        inner = pickled_arrays.to_byte_range(stored.args[0], limiter)
        unpickler.load_pickle(inner)
        return _read_legacy_format(inner)
    return stored


def _dequantize_tensor(args: PickledList, limiter: limits.ResourceLimiter) -> np.ndarray:
    """(q - zero point) * scale in float32, as torch has it. Both are numbers, or tensors along one axis."""
    storage, (_, scale, zero_point, *axis) = _resolve_storage(args[0], limiter), args[4]
    values = _read_view(storage, _QUANTIZED_DTYPES[storage.kind], args[1], parse_shape(args[2]), args[3])
    if axis:
        broadcast_shape = [-1 if k == axis[0] else 1 for k in range(values.ndim)]
        scale, zero_point = (
            _load_quantization_parameter(value, limiter).reshape(broadcast_shape) for value in (scale, zero_point)
        )
    return (values - np.float32(zero_point)) * np.float32(scale)


def _load_quantization_parameter(value: Any, limiter: limits.ResourceLimiter) -> np.ndarray:
    """A tensor, or a list in files of torch 1.5 and earlier."""
    tensor = _rebuild_tensor(value, limiter) if isinstance(value, PickledObject) else None
    return tensor.load() if tensor else np.array([float(number) for number in value])


def _load_tensor(
    args: PickledList, shape: tuple[int, ...], has_dtype: bool, limiter: limits.ResourceLimiter
) -> np.ndarray:
    storage = _resolve_storage(args[0], limiter)
    if not has_dtype and storage.kind not in STORAGE_DTYPES:
        raise FormatError(f"The tensor has a {storage.kind}Storage, but must hold real numbers.")
    dtype = args[6].name.removeprefix("torch.") if has_dtype else STORAGE_DTYPES[storage.kind]
    array = _read_view(storage, dtype, args[1], shape, args[3])
    is_negated_view = isinstance(args[-1], PickledDict) and args[-1].get("neg")
    return -array if is_negated_view else array
