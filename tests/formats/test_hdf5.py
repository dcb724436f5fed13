"""The HDF5 reader matches h5py, and a corrupt file gives an error at a bounded cost."""

import random
import resource
import time
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest

import pylstm
from tests import models, process
from tests.compare import assert_identical
from tests.formats.common import GOLDEN, get_source_path


def write_hdf5(tmp_path, fill, **options):
    with h5py.File(path := tmp_path / "m.h5", "w", **options) as file:
        fill(file)
    return path


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*/*.h5")), ids=lambda path: path.parent.name)
def test_datasets_match_h5py(path):
    expected = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: expected.update({name: item[()]} if hasattr(item, "shape") else {}))
    tensors = pylstm.read_tensors(path)
    assert sorted(tensors) == sorted(expected)
    assert_identical([tensors[name] for name in expected], list(expected.values()))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 2**20 + 1), {}),  # rows of several megabytes, of an odd length
        ((50, 30), {"chunks": (16, 16)}),
        ((50, 30), {"compression": "gzip", "shuffle": True, "fletcher32": True}),
        ((50, 30), {"dtype": ">f8"}),
        ((), {}),
    ],
)
def test_reads_storage_layouts(tmp_path, shape, options):
    array = models.random_normal(*shape)
    path = write_hdf5(tmp_path, lambda file: file.create_dataset("a", data=array, **options))
    assert np.array_equal(pylstm.read_tensors(path)["a"], array)


def write_partial_dataset(file):
    file.create_dataset("a", (8, 8), "f4", chunks=(4, 4))[:4] = 1


@pytest.mark.parametrize(
    ("fill", "reason"),
    [
        (lambda file: file.create_dataset("a", (8, 8), "f4"), "never written"),
        (write_partial_dataset, "never written"),
        (lambda file: file.create_dataset("a", data=np.zeros((64, 64)), compression="lzf"), "only gzip"),
        (lambda file: file.update(b=np.ones(3), a=h5py.SoftLink("/b")), "symbolic link"),
    ],
)
def test_rejects_missing_data(tmp_path, fill, reason):
    with pytest.raises(pylstm.FormatError, match=reason):
        pylstm.read_tensors(write_hdf5(tmp_path, fill))["a"]


def test_rejects_truncated_dataset(tmp_path):
    path = write_hdf5(tmp_path, lambda file: file.update(a=np.ones(1000)))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(pylstm.FormatError, match="truncated"):
        pylstm.read_tensors(path)["a"]


def flip_bits(case, directory, count, seed=0):
    """The numbers of files read and rejected, the maximum time, and the growth of peak memory in bytes.

    Most of a small file is padding, so three flips in four go beside a byte that is not zero.
    """
    content, rng = get_source_path(case).read_bytes(), random.Random(seed)
    pylstm.inspect(get_source_path(case))
    used = [k for k, byte in enumerate(content[:-8]) if byte]
    before, outcomes, max_seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, [], 0.0
    resource.setrlimit(resource.RLIMIT_CPU, (60 + count // 10,) * 2)
    warnings.simplefilter("error")
    for k in range(count):
        corrupted = bytearray(content)
        corrupted[rng.choice(used) + rng.randrange(8) if k % 4 else rng.randrange(len(content))] ^= 1 << rng.randrange(
            8
        )
        (path := Path(directory, "m.h5")).write_bytes(corrupted)
        start = time.process_time()
        try:
            outcomes.append(bool(pylstm.inspect(path)))
        except pylstm.FormatError:
            outcomes.append(False)
        max_seconds = max(max_seconds, time.process_time() - start)
    growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    return outcomes.count(True), outcomes.count(False), max_seconds, growth


@process.linux_only
@process.unsanitized
@pytest.mark.parametrize("case", ["keras2_h5_hard_sigmoid", "keras3_bidir_weights_only"])
def test_flipped_bit_gives_model_or_error_in_bounded_memory(case, tmp_path):
    read, refused, _, growth = process.run_isolated(flip_bits, case, str(tmp_path), 300)
    assert min(read, refused) > 20 and growth < 2**27


def test_rejects_oversized_attribute_length(tmp_path):
    path = write_hdf5(tmp_path, lambda file: file.attrs.update(layer_names=["a"] * 37))
    path.write_bytes(path.read_bytes().replace((37).to_bytes(8, "little"), (2**28 + 37).to_bytes(8, "little")))
    with pytest.raises(pylstm.FormatError, match="an attribute claims 268,435,493 values"):
        pylstm.inspect(path)


@pytest.mark.parametrize("length", range(4040, 4072, 8))
def test_reads_nearly_full_string_heap(tmp_path, length):
    path = write_hdf5(tmp_path, lambda file: (file.attrs.update(note="x" * length), file.update(a=np.ones(3))))
    assert list(pylstm.read_tensors(path)) == ["a"]
