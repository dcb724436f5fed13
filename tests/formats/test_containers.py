"""Models in memory, in archives, in joblib's files and in JSON; their checksums; and `read_tensors`."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import pylstm
from tests import models
from tests.compare import assert_close, assert_identical
from tests.formats.common import (
    CASES,
    GOLDEN,
    assert_rejected,
    assert_same_weights,
    get_entry_names,
    get_source_path,
    make_zip,
    read_first_check,
)
from tests.formats.test_faults import FAULTS
from tests.formats.test_sources import SINGLE_FILE_CASES

WEIGHTS = models.make_model(5, 4, 2, "both")
STATE = {f"rnn.{name}": array for name, array in WEIGHTS.export("torch").items()} | {
    "head.weight": models.random_normal(2, 8)
}


def make_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def read_case_files(case, prefix=""):
    paths = [path for path in (GOLDEN / case).rglob("*") if path.is_file() and path.suffix != ".npz"]
    return {f"{prefix}{path.relative_to(GOLDEN / case)}": path.read_bytes() for path in paths}


class Pipe(io.RawIOBase):
    def __init__(self, data):
        self.readinto = io.BytesIO(data).readinto

    def readable(self):
        return True


@pytest.mark.parametrize("case", SINGLE_FILE_CASES)
def test_bytes_and_open_files(case):
    data, expected = get_source_path(case).read_bytes(), read_first_check(get_source_path(case), case)
    (inside := io.BytesIO(b"junk" + data)).seek(4)
    with open(get_source_path(case), "rb") as file:
        for source in (data, bytearray(data), memoryview(data), inside, Pipe(data), file):
            assert_same_weights(read_first_check(source, case), expected)
        assert (file.tell(), inside.tell()) == (0, 4)


def test_rejects_unreadable_file_objects():
    (written := io.BytesIO()).write(get_source_path("torch_basic").read_bytes())
    assert_rejected(written, r"seek\(0\)")
    with open(get_source_path("torch_basic")) as text, pytest.raises(pylstm.InputError, match="'rb'"):
        pylstm.read(text)
    written.close()
    with pytest.raises(pylstm.InputError, match="not open"):
        pylstm.read(written)


def test_in_memory_source_has_no_sibling_files(monkeypatch):
    monkeypatch.chdir(GOLDEN / "onnx_torch_dynamo")
    assert_rejected(get_source_path("onnx_torch_dynamo").read_bytes(), r"model\.onnx\.data")


def test_reads_model_proto():
    assert_same_weights(
        pylstm.read(onnx.load(get_source_path("onnx_torch_dynamo"))), pylstm.read(get_source_path("onnx_torch_dynamo"))
    )


def test_reads_json_state_dict(tmp_path):
    (path := tmp_path / "m.json").write_text(json.dumps({"epoch": 3, "net": {k: a.tolist() for k, a in STATE.items()}}))
    assert_close([cell.R for cell in pylstm.read(path, "net.rnn").cells], [cell.R for cell in WEIGHTS.cells], 1e-12)


def test_reads_stable_baselines3_zip(tmp_path):
    WEIGHTS.save(tmp_path / "m.pt", prefix="lstm_actor.")
    members = dict.fromkeys(("data", "pytorch_variables.pth", "policy.optimizer.pth", "system_info.txt"), b"{}")
    members["policy.pth"] = (tmp_path / "m.pt").read_bytes()
    assert_same_weights(pylstm.read(make_zip(members), "actor"), WEIGHTS)
    assert_rejected(make_zip(members | {"other.pth": b""}), "several models: 'policy.pth', 'other.pth'")


@pytest.mark.parametrize("case", ["onnx_torch_dynamo", "tfkeras_savedmodel", "tf1_basic_stacked", "paddle3_inference"])
def test_reads_archived_multi_file_model(case):
    members = read_case_files(case, "model/") | {"__MACOSX/model/._model.onnx": b""}
    for source in (make_zip(members), make_tar(members), gzip.compress(make_tar(members))):
        assert_same_weights(read_first_check(source, case), read_first_check(get_source_path(case), case))


def test_limits_archive_nesting():
    data = get_source_path("torch_basic").read_bytes()
    for compress in (gzip.compress, bz2.compress, lzma.compress):
        data = compress(data)
        assert get_entry_names(data) == ["lstm"]
    assert_rejected(gzip.compress(data), "nested archives")
    assert_rejected(data[:-9], "truncated")


@pytest.mark.parametrize("compress", [0, 3, ("gzip", 3), ("bz2", 3), ("lzma", 3), ("xz", 3)])
def test_reads_joblib_file(compress):
    joblib = pytest.importorskip("joblib")
    other_objects = [
        np.array(["a", None], object),
        np.array(["text"]),
        np.zeros(2, "i4,f8"),
        np.zeros(3, "M8[s]"),
        np.ones(()),
    ]
    state = {name: np.asfortranarray(array) for name, array in STATE.items()}
    joblib.dump({"clutter": other_objects, "net": state, "last": np.arange(3)}, buffer := io.BytesIO(), compress)
    assert_same_weights(pylstm.read(buffer.getvalue()), WEIGHTS)
    assert_identical(pylstm.read_tensors(buffer.getvalue())["last"], np.arange(3))


@pytest.mark.parametrize("protocol", [0, 1])
def test_reads_pickle_protocols_0_and_1(protocol):
    assert_same_weights(pylstm.read(pickle.dumps(STATE, protocol)), WEIGHTS)


class PickledCall:
    """Pickles as a call of a function that need not exist here."""

    def __init__(self, argument):
        self.argument = argument

    def __reduce__(self):
        return deserialize_model_from_bytecode, (self.argument,)


def deserialize_model_from_bytecode(data):
    raise AssertionError("Nothing in a pickle may be run.")


def test_reads_keras_2_pickle():
    archive, saved_model = (
        get_source_path("tfkeras_nested_zip").read_bytes(),
        make_tar(read_case_files("tfkeras_savedmodel")),
    )
    expected = pylstm.read(get_source_path("tfkeras_nested_zip"))
    for protocol in (2, 4):
        for stored in (archive, np.frombuffer(saved_model, np.uint8)):  # since 2.13, and from 2.6 to 2.12
            assert_same_weights(
                pylstm.read(pickle.dumps({"model": PickledCall(stored), "mean": np.ones(3)}, protocol)), expected
            )
    two_models = pickle.dumps({"day": PickledCall(archive), "week": PickledCall(archive)})
    assert get_entry_names(two_models) == [f"{key}/{expected.name}" for key in ("day", "week")]


class Sequential:
    """Pickles as a model of Keras 2.2.4 does."""

    def __init__(self, group):
        self.__dict__ = self.to_dict(group)

    def to_dict(self, group):
        tree = {"_is_group": True} | {key: np.char.encode(np.array(v, str)).tolist() for key, v in group.attrs.items()}
        for key, item in group.items():
            if "weight_names" not in tree:
                tree[key] = self.to_dict(item)
        for key in map(bytes.decode, tree.get("weight_names", ())):
            tree |= {key: pickle.dumps(group[key][()], 3), f"_{key}_pickled": True}
        return tree


@pytest.mark.parametrize("protocol", [2, 3])
def test_reads_keras_2_2_pickle(protocol):
    with pytest.importorskip("h5py").File(source := get_source_path("keras224_default")) as file:
        data = pickle.dumps(Sequential(file), protocol)
    assert_same_weights(pylstm.read(data), pylstm.read(source))


@pytest.mark.parametrize("protocol", [2, 4])
def test_ignores_other_files_in_pickle(protocol):
    others = [io.BytesIO(), io.BytesIO(make_zip({"notes.txt": "hello"}))]
    assert_same_weights(pylstm.read(pickle.dumps({"others": others, "net": STATE}, protocol)), WEIGHTS)


def test_error_names_class_of_pickle_without_tensors():
    assert_rejected(pickle.dumps(range(3)), "a pickle of 'builtins.range'")


def flip_bit(data, array):
    data = bytearray(data)
    data[data.index(array.tobytes()) + 9] ^= 1
    return data


@pytest.mark.parametrize("suffix", ["keras", "npz", "pt"])
def test_detects_flipped_bit_in_archive(tmp_path, suffix):
    (weights := models.make_cell(5, 4, biases=1)).save(path := tmp_path / f"m.{suffix}")
    for data in (path.read_bytes(), make_zip({path.name: path.read_bytes()}, zipfile.ZIP_STORED)):
        assert_rejected(flip_bit(data, weights.cells[0].bias), "checksum|CRC")


def test_detects_flipped_bit_in_pickled_keras_model():
    data = (FAULTS / "keras_pickle" / "model.pkl").read_bytes()
    assert_rejected(flip_bit(data, pylstm.read(data).cells[0].bias), "checksum")


def test_detects_flipped_bit_in_shared_storage():
    torch = pytest.importorskip("torch")
    pieces = torch.from_numpy(np.concatenate([a.ravel() for a in STATE.values()])).split(
        [a.size for a in STATE.values()]
    )
    torch.save(
        {name: piece.view(STATE[name].shape) for name, piece in zip(STATE, pieces, strict=True)}, out := io.BytesIO()
    )
    assert_same_weights(pylstm.read(out.getvalue()), WEIGHTS)
    assert_rejected(flip_bit(out.getvalue(), WEIGHTS.cells[2].R), "checksum")


@pytest.mark.parametrize("case", CASES)
def test_read_tensors_gives_every_array_of_any_container(case):
    tensors = pylstm.read_tensors(get_source_path(case))
    with ThreadPoolExecutor(2) as threads:
        arrays = list(threads.map(tensors.get, tensors))
    assert any(array.ndim > 0 and array.size >= 12 for array in arrays) and len(arrays) == len(tensors)
    assert not any(array.flags.writeable for array in arrays)


def test_read_tensors_is_lazy_and_read_only(tmp_path):
    np.savez(path := tmp_path / "m.npz", **STATE, large=(large := models.random_normal(10_000)))
    path.write_bytes(flip_bit(path.read_bytes(), large[-9:]))
    tensors = pylstm.read_tensors(path)
    assert list(tensors) == [*STATE, "large"] and "large" in tensors and "head.weight (2, 8)" in repr(tensors)
    assert_identical(tensors["head.weight"], STATE["head.weight"])
    with pytest.raises(pylstm.FormatError, match=r"m\.npz.*large.*checksum"):
        tensors["large"]
    with pytest.raises(KeyError):
        tensors["absent"]
    with pytest.raises(TypeError):
        tensors["head.weight"] = 0
    assert not pylstm.read_tensors(STATE)["head.weight"].flags.writeable and STATE["head.weight"].flags.writeable


def test_read_tensors_decodes_paddle_bfloat16(tmp_path):
    (weights := models.make_cell(5, 4, dtype=ml_dtypes.bfloat16)).save(tmp_path / "m.pdparams")
    assert_identical(pylstm.read_tensors(tmp_path / "m.pdparams")["weight_hh_l0"], weights.cells[0].R)


def test_lists_modules_outside_entry():
    optimizer = {"state": {0: {"exp_avg": STATE["head.weight"], "step": np.ones(())}}}
    source = {"net": STATE | {"next.weight_ih": np.ones((4, 8)), "next.weight_hh": np.ones((4, 1))}, "opt": optimizer}
    assert [entry.outside for entry in pylstm.inspect(source)] == [("net/head", "net/next"), ("net/rnn", "net/head")]
    assert pylstm.formats.read(source, ["rnn", "next"]).outside == ("net/head",)
    for case in ("torch_basic", "paddle3_proj", "mxnet_fused_flat", "native_version_1", "fluid_peephole"):
        assert pylstm.inspect(get_source_path(case))[0].outside == (), case
