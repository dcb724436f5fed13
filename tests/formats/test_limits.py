"""Small files that claim huge sizes are rejected immediately, and large valid files are read only in part."""

import bz2
import io
import json
import pickle
import re
import resource
import struct
import time
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import msgpack
import numpy as np
import pytest
from onnx import helper, numpy_helper

import pylstm
from pylstm.formats.containers import mxnet, protobuf
from pylstm.formats.writing import WRITERS
from tests import models, process
from tests.formats.common import make_zip

pytestmark = [process.linux_only, process.unsanitized]
HUGE = 2**18
RESERVE = 600 * 2**20  # bytes of address space, beyond what the interpreter has


def replace_member(suffix, name, change, directory):
    models.make_cell(5, 4).save(path := directory / f"plain.{suffix}")
    with zipfile.ZipFile(path) as archive:
        members = {key: archive.read(key) for key in archive.namelist()}
    return make_zip(members | {name: change(members[name])})


def make_zero_stride_file(directory):
    huge = b"J" + struct.pack("<i", HUGE)
    return replace_member(
        "pt",
        "archive/data.pkl",
        lambda data: data.replace(b"K\x10K\x05\x86K\x05K\x01", huge + huge + b"\x86K\0K\0"),
        directory,
    )


def make_oversized_member(directory):
    data = replace_member("pt", "archive/data/0", bytes, directory)
    position = data.rindex(b"archive/data/0") - 22  # in the central directory: the size once decompressed
    return data[:position] + struct.pack("<I", 2**31) + data[position + 4 :]


def make_onnx_model(nodes, functions=(), **arrays):
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    nodes = [*nodes, helper.make_node("LSTM", ["x", "w", "w"], ["y"], hidden_size=HUGE**2)]
    outputs = [helper.make_empty_tensor_value_info("y")]
    return helper.make_model(
        helper.make_graph(nodes, "g", [], outputs, stored), functions=functions
    ).SerializeToString()


def make_doubling_graph(directory):
    nodes = [helper.make_node("Concat", [f"w{k + 1}"] * 2, [f"w{k or ''}"], axis=0) for k in range(60)]
    return make_onnx_model(nodes, w60=np.float32([1]))


def make_long_argument_graph(directory):
    nodes = [helper.make_node("Expand", ["one", "n"], ["sizes"]), helper.make_node("Split", ["one", "sizes"], ["w"])]
    return make_onnx_model(nodes, one=[1], n=[2**24])


def make_doubling_functions(directory):
    def make_calls(k):
        return [helper.make_node(f"f{k}", ["a"], [name], domain="custom", doc_string="x" * 5000) for name in "bw"]

    return make_onnx_model(
        make_calls(0), [helper.make_function("custom", f"f{k}", ["a"], ["b"], make_calls(k + 1), []) for k in range(60)]
    )


def make_nested_graphs(directory):
    inner = protobuf.encode_field(2, bytes(2**15))
    for _ in range(300):
        inner = protobuf.encode_field(1, protobuf.encode_field(5, protobuf.encode_field(6, inner)))
    return b"\x08\x08" + protobuf.encode_field(7, inner)


def make_hdf5(fill):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        fill(file)
    return buffer.getvalue()


def add_unwritten_datasets(file):
    for k in range(2):
        file.create_dataset(f"layers/lstm/cell/vars/{k}", (HUGE, 4 * HUGE), "f4", chunks=(8, 8))


def make_doubling_layers(_):
    layer = {"class_name": "Dense", "config": {}}
    for _ in range(60):
        layer = {"class_name": "Bidirectional", "config": {"merge_mode": "sum", "layer": layer}}
    return json.dumps(layer).encode()


def corrupt_attribute(old, new):
    data = make_hdf5(lambda file: file.attrs.update(keras_version="2.2.4"))
    return lambda _: re.sub(old, new, data, flags=re.DOTALL)


def make_oversized_npy():
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**15, 4)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue() + bytes(240)


def make_safetensors(header):
    return struct.pack("<Q", len(text := json.dumps(header).encode())) + text


EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
# Each file, and what the error must say.
MALFORMED_FILES = {
    "pickle_memo": (lambda _: b"\x80\x02Nr\xff\xff\xff\x7f.", "No LSTM or GRU was recognised"),
    "pickle_bytes": (lambda _: b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "truncated"),
    "pickle_deep_key": (lambda _: b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "No LSTM or GRU was recognised"),
    "pickle_doubling": (lambda _: b"\x80\x02)" + b"q\0h\0\x86" * 60 + b".", "No LSTM or GRU was recognised"),
    "pickle_shared_state": (lambda _: b"\x80\x02(" + b"N" * 10**5 + b"lq\0(" + b"cm\nf\nh\0R" * 10**4 + b"l.", "limit"),
    "pickle_depth": (lambda _: b"\x80\x02)" + b"\x85" * 100 + b".", "depth of nesting"),
    "pickle_compressed": (lambda _: make_zip({"a/data.pkl": b"\x80\x02" + b"]" * 2**24}), "limit"),
    "bzip2_zeros": (lambda _: bz2.compress(bytes(2**27 + 2**20)), "limit"),
    "zip_bzip2": (lambda _: make_zip({"a/data.pkl": bytes(2**16)}, zipfile.ZIP_BZIP2), "other than deflate"),
    "zip_claimed_size": (make_oversized_member, "limit"),
    "torch_zero_strides": (make_zero_stride_file, "limit"),
    "torch_layer_number": (lambda _: make_safetensors({"weight_ih_l999999999": EMPTY}), "limit"),
    "safetensors_header": (lambda _: struct.pack("<Q", 2**31) + b'{"a', "truncated"),
    "json_depth": (lambda _: b'{"a":' + b"[" * 100_000, "RecursionError"),
    "keras_config": (
        lambda directory: replace_member("keras", "config.json", lambda _: b" " * 2**24, directory),
        "limit",
    ),
    "keras_doubling": (
        lambda directory: replace_member("keras", "config.json", make_doubling_layers, directory),
        "limit",
    ),
    "hdf5_unwritten": (lambda _: make_hdf5(add_unwritten_datasets), "limit"),
    "hdf5_string_heap": (corrupt_attribute(rb"(GCOL.{12}).{16}", rb"\1" + bytes(16)), "corrupt"),
    "hdf5_depth": (lambda _: make_hdf5(lambda file: file.create_group("a/" * 100)), "depth of nesting"),
    "hdf5_cycle": (
        lambda _: make_hdf5(lambda file: file.update(a=file["/"], b=file["/"])),
        "No LSTM or GRU was recognised",
    ),
    "onnx_expand": (
        lambda _: make_onnx_model([helper.make_node("Expand", ["a", "n"], ["w"])], a=1.0, n=[HUGE] * 3),
        "limit",
    ),
    "onnx_fill": (
        lambda _: make_onnx_model([helper.make_node("ConstantOfShape", ["n"], ["w"])], n=[HUGE] * 2),
        "limit",
    ),
    "onnx_long_argument": (make_long_argument_graph, "limit"),
    "onnx_doubling": (make_doubling_graph, "limit"),
    "onnx_cycle": (lambda _: make_onnx_model([helper.make_node("Identity", ["w"], ["w"])]), "RecursionError"),
    "onnx_functions": (make_doubling_functions, "limit"),
    "onnx_depth": (make_nested_graphs, "depth of nesting"),
    "msgpack_depth": (lambda _: b"\x81\xa1a" * 1000, "depth of nesting"),
    "msgpack_count": (lambda _: b"\xdf\xff\xff\xff\xff\xa1a\xdd\xff\xff\xff\xff", "truncated"),
    "npy_rows": (lambda _: make_oversized_npy(), "No LSTM or GRU was recognised"),
    "npz_rows": (lambda _: make_zip({"weight_ih.npy": make_oversized_npy()}), "truncated"),
    "mxnet_count": (lambda _: mxnet.MAGIC + struct.pack("<Q", 2**50), "limit"),
}


def cap_memory():
    limit = process.read_process_status("VmSize") + RESERVE
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def read_malformed_files(directory):
    """By file, the error and the CPU time. Running out of memory ends the process."""
    cap_memory()
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    outcomes = {}
    for name in MALFORMED_FILES:
        start = time.process_time()
        with pytest.raises(pylstm.FormatError) as caught:
            pylstm.read(Path(directory, name))
        outcomes[name] = str(caught.value), time.process_time() - start
        del caught
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hostile")
    for name, (make, _) in MALFORMED_FILES.items():
        (directory / name).write_bytes(make(directory))
    return process.run_isolated(read_malformed_files, str(directory))


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_rejects_within_memory_and_time_limits(outcomes, name):
    message, seconds = outcomes[name]
    assert MALFORMED_FILES[name][1] in message and seconds < 10


def count_bytes_read(path):
    def read_io_counter():
        return int(Path("/proc/self/io").read_text().split()[1])

    pylstm.inspect(path)  # the imports
    before = read_io_counter()
    assert pylstm.read(path, assume_defaults=True).cells[0].hidden_size == 32
    return read_io_counter() - before


def encode_flax_array(array):
    return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "npz", "pickle", "onnx", "h5", "flax"])
def test_only_the_lstm_is_read_from_a_large_file(tmp_path, kind):
    torch, path = pytest.importorskip("torch"), tmp_path / "big"
    weights, large_array = models.make_cell(16, 32), np.zeros(2**22, np.float32)
    arrays = {"ballast": large_array} | {f"rnn.{name}": array for name, array in weights.export("torch").items()}
    state = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if kind in WRITERS or kind == "h5":
        weights.save(path, "keras" if kind == "h5" else kind)
    with open(path, "r+b" if kind == "h5" else "ab" if kind == "onnx" else "wb") as file:
        if kind == "safetensors":
            file.write(pytest.importorskip("safetensors.numpy").save(arrays))
        elif kind == "npz":
            np.savez(file, **arrays)
        elif kind == "pickle":
            pickle.dump(arrays, file, 4)
        elif kind == "onnx":  # protobuf merges a second graph into the first
            stored = numpy_helper.from_array(large_array, "ballast").SerializeToString()
            file.write(protobuf.encode_field(7, protobuf.encode_field(5, stored)))
        elif kind == "h5":
            with h5py.File(file, "a") as tree:
                tree["layers/dense/vars/0"] = large_array
        elif kind == "flax":
            cell = weights.cells[0]
            dense = {"dense_i/kernel": cell.W.T, "dense_h/kernel": cell.R.T, "dense_h/bias": cell.bias}
            file.write(msgpack.packb({"ballast": large_array, "cell": dense}, default=encode_flax_array))
        else:
            torch.save(state, file, _use_new_zipfile_serialization=kind != "legacy")
    # Each read after a seek fills Python's buffer of 128 KiB.
    assert path.stat().st_size > large_array.nbytes and count_bytes_read(path) < large_array.nbytes / 8


def test_shared_storage_is_checksummed_once_in_blocks(tmp_path):
    torch = pytest.importorskip("torch")
    storage, arrays = torch.zeros(2**22), models.make_cell(16, 32).export("torch")
    torch.save({name: storage[: a.size].view(a.shape) for name, a in arrays.items()}, path := tmp_path / "big")
    assert storage.nbytes < count_bytes_read(path) < 1.1 * storage.nbytes
    tracemalloc.start()
    pylstm.read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < storage.nbytes / 8
