import os
import subprocess
import sys

import numpy as np
import pytest

import pylstm
from pylstm import cli, datasets
from pylstm.lstm import Recurrent
from tests.compare import assert_close
from tests.serving.common import MODELS, make_bidirectional, make_cell, make_frames, make_ragged_batch

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
parquet_input = pytest.importorskip("pylstm.datasets.parquet_input")
pytestmark = pytest.mark.usefixtures("small_batches")

STEPS = pa.list_(pa.list_(pa.float32()))


def write_sequences(path, rows, arrow_type=STEPS, row_group_size=None, **others):
    path.parent.mkdir(parents=True, exist_ok=True)
    x = pa.array([row.tolist() if isinstance(row, np.ndarray) else row for row in rows], arrow_type)
    pq.write_table(pa.table({"id": pa.array(range(len(rows)), pa.int64()), "x": x, **others}), path, row_group_size)
    return path


def assert_outputs(path, lstm, rows, name="y"):
    results = pq.read_table(path, partitioning=None)[name].to_pylist()
    for row, y in zip(rows, results, strict=True):
        if row is None:
            assert y is None
        else:
            assert_close(np.array(y, lstm.dtype).reshape(-1, lstm.weights.output_size), lstm(row)[0])


@pytest.fixture
def lstm():
    return pylstm.LSTM(make_bidirectional())


@pytest.mark.parametrize("outer", [pa.list_, pa.large_list])
@pytest.mark.parametrize("inner", [pa.list_, pa.large_list, lambda kind: pa.list_(kind, 3), None])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_list_type_with_empty_and_null_rows(tmp_path, lstm, outer, inner, dtype):
    rows = [x.astype(dtype) for x in make_ragged_batch([4, 0, 1, 9, 2, 0, 3])]
    rows[1:1] = rows[5:5] = [None]
    number = pa.from_numpy_dtype(dtype)
    stored = [x if x is None else list(map(list, x)) if inner else list(x.ravel()) for x in rows]
    write_sequences(tmp_path / "in", stored, outer(inner(number) if inner else number), row_group_size=4)
    assert datasets.run(lstm, tmp_path / "in", tmp_path / "out") == datasets.Summary(9)
    assert_outputs(tmp_path / "out", lstm, rows)
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == list(range(9))


@pytest.mark.parametrize("form", ["nested", "flat", "tensor"])
def test_rows_of_a_fixed_size(tmp_path, lstm, form):
    x = make_frames(7, 4, 3)
    column = {
        "nested": pa.array(x.tolist(), pa.list_(pa.list_(pa.float32(), 3), 4)),
        "flat": pa.array(x.reshape(7, 12).tolist(), pa.list_(pa.float32(), 12)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(x),
    }[form]
    pq.write_table(pa.table({"x": column}), tmp_path / "in")
    datasets.run(lstm, tmp_path / "in", tmp_path / "out")
    assert_outputs(tmp_path / "out", lstm, x)


def test_rejects_tensor_with_time_last(tmp_path, lstm):
    pq.write_table(pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(make_frames(2, 3, 4))}), tmp_path / "in")
    with pytest.raises(pylstm.InputError, match="tensors must be"):
        datasets.run(lstm, tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("model", [*MODELS.values(), make_bidirectional])
def test_final_writes_state_per_row(tmp_path, model):
    lstm, rows = Recurrent.from_weights(model()), [*make_ragged_batch([3, 0]), None, *make_ragged_batch([8, 1])]
    datasets.run(lstm, write_sequences(tmp_path / "in", rows), tmp_path / "out", final=True)
    table = pq.read_table(tmp_path / "out")
    names = lstm.kind.state_names
    assert table.column_names == ["id", *names]
    for x, row in zip(rows, table.to_pylist(), strict=True):
        if x is None:
            assert all(row[k] is None for k in names)
        else:
            parts = lstm.final(x) if len(names) > 1 else [lstm.final(x)]
            assert_close([[np.float32(entry) for entry in row[k]] for k in names], [list(part) for part in parts])


def test_preserves_other_columns_and_metadata(tmp_path, lstm):
    others = {
        "label": pa.array(["a", None, "a"]).dictionary_encode(),
        "when": pa.array([1, 2, 3], pa.timestamp("us", "UTC")),
        "nest": pa.array([{"a": [1], "b": "x"}, None, {"a": [], "b": None}]),
        "x.scores": pa.array([[0.5], [0.1, 0.2], []]),
    }
    table = pq.read_table(write_sequences(tmp_path / "in", make_ragged_batch([9, 9, 9]), **others))
    pq.write_table(table.replace_schema_metadata({"custom": "1", "huggingface": "{}"}), tmp_path / "in")
    datasets.run(lstm, tmp_path / "in", tmp_path / "out")
    result = pq.read_table(tmp_path / "out")
    assert result.drop_columns("y").to_pylist() == table.drop_columns("x").to_pylist()
    assert result.drop_columns("y").schema.equals(table.drop_columns("x").schema)
    assert set(result.schema.metadata) == {b"custom"}


@pytest.mark.parametrize("final", [False, True])
def test_no_rows(tmp_path, lstm, final):
    datasets.run(lstm, write_sequences(tmp_path / "in", []), tmp_path / "out", final=final)
    assert pq.read_table(tmp_path / "out").shape == (0, 2 + final)


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        ([[1, 2, 3], [1, 2], [1, 2, 3, 4]], STEPS, "step 1 has 2 values"),
        ([[1, 2, 3], None], STEPS, "step 1 is null"),
        ([[1, 2, 3], [1, 2, 3], [1, None, 3]], STEPS, "step 2 contains a null"),
        ([1, 2, 3, 4], pa.list_(pa.float32()), "has 4 values"),
    ],
)
def test_invalid_row_is_named_and_output_preserved(tmp_path, lstm, bad, kind, message):
    good = [x if kind == STEPS else x.ravel() for x in make_ragged_batch([5] * 20)]
    write_sequences(tmp_path / "in", [*good, None, [], bad, *good], kind, row_group_size=6)
    (tmp_path / "out").write_text("old")
    with pytest.raises(pylstm.InputError, match=f"column 'x', row 22 .*{message}"):
        datasets.run(lstm, tmp_path / "in", tmp_path / "out", force=True)
    assert (tmp_path / "out").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_column_selection_and_prefix(tmp_path, lstm):
    rows, out = make_ragged_batch([2, 3]), tmp_path / "out"
    source = write_sequences(
        tmp_path / "in", rows, y=[0, 1], z=pa.array([x.tolist() for x in make_ragged_batch([4, 1])], STEPS)
    )
    for options, message in [
        ({}, "'x' and 'z' could each"),
        ({"column": "w"}, "one column named 'w'"),
        ({"column": "id"}, "must contain lists"),
        ({"column": "x"}, "adds 'y'"),
    ]:
        with pytest.raises(pylstm.InputError, match=message):
            datasets.run(lstm, source, out, **options)
    datasets.run(lstm, source, out, column="z", prefix="new_")
    assert_outputs(out, lstm, make_ragged_batch([4, 1]), "new_y")
    pq.write_table(pa.table({"id": [1]}), source)
    with pytest.raises(pylstm.InputError, match="no column can"):
        datasets.run(lstm, source, out)


@pytest.fixture
def input_parts(tmp_path):
    parts = {
        "day=1/a.parquet": make_ragged_batch([2, 7]),
        "day=1/b.parquet": [],
        "day=2/a.parquet": make_ragged_batch([3, 0, 4]),
    }
    for name, rows in parts.items():
        write_sequences(tmp_path / "in" / name, rows)
    (tmp_path / "in" / "_SUCCESS").touch()
    (tmp_path / "in" / ".a.crc").write_text("not Parquet")
    (tmp_path / "in" / "README.md").write_text("not Parquet")
    return parts


def test_directory_input_gives_directory_output(tmp_path, lstm, input_parts):
    seen = []
    summary = datasets.run(lstm, tmp_path / "in", tmp_path / "out", progress=lambda *counts: seen.append(counts))
    assert summary == datasets.Summary(5, 3, 0)
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ((0, 5), (5, 5))
    for name, rows in input_parts.items():
        assert_outputs(tmp_path / "out" / name, lstm, rows)
    assert pq.read_table(tmp_path / "out")["day"].to_pylist() == [1, 1, 2, 2, 2]
    assert (tmp_path / "out" / "_SUCCESS").exists()


@pytest.mark.parametrize("rows", [[None, None], [[], None], []])
def test_part_with_null_type(tmp_path, lstm, input_parts, rows):
    write_sequences(tmp_path / "in" / "day=2/b.parquet", rows, arrow_type=None)
    datasets.run(lstm, tmp_path / "in", tmp_path / "out")
    assert pq.read_table(tmp_path / "out")["y"].to_pylist()[5:] == rows


def test_rerun_skips_only_identical_parts(tmp_path, lstm, input_parts):
    def count_skipped(model, **options):
        return datasets.run(model, tmp_path / "in", tmp_path / "out", **options).skipped

    def interrupt_run(done, total):
        if done > 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        count_skipped(lstm, progress=interrupt_run)
    assert not (tmp_path / "out" / "_SUCCESS").exists()
    assert [count_skipped(lstm), count_skipped(make_bidirectional(), column="x", threads=1)] == [2, 3]

    path = tmp_path / "in" / "day=1/a.parquet"
    before = path.stat()
    write_sequences(path, [-x for x in make_ragged_batch([2, 7])])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(pylstm.InputError, match="different input"):
        count_skipped(lstm)
    (tmp_path / "out" / "day=1/a.parquet").unlink()
    assert count_skipped(lstm) == 2
    assert_outputs(tmp_path / "out" / "day=1/a.parquet", lstm, [-x for x in make_ragged_batch([2, 7])])

    for model, options in [
        (make_cell(3, 5), {}),
        (make_cell(3, 5, seed=1), {}),
        (make_cell(3, 5, seed=1, cell_clip=0.5), {}),
        (make_cell(3, 5, seed=1, cell_clip=0.5), {"precision": "float64"}),
        (make_cell(3, 5, seed=1, cell_clip=0.5), {"precision": "float64", "final": True}),
    ]:
        with pytest.raises(pylstm.InputError, match="force=True"):
            count_skipped(model, **options)
        assert [count_skipped(model, force=True, **options), count_skipped(model, **options)] == [0, 3]


def test_rejects_overlapping_or_foreign_output_directory(tmp_path, lstm, input_parts):
    source = tmp_path / "in"
    write_sequences(tmp_path / "same names" / "day=1/a.parquet", make_ragged_batch([1]))
    datasets.run(lstm, source, tmp_path / "stale")
    (source / "day=1/b.parquet").unlink()
    (tmp_path / "link").symlink_to(source)
    for target, message in [
        (source, "overlap"),
        (source / "out", "overlap"),
        (tmp_path, "overlap"),
        (tmp_path / "link", "overlap"),
        (tmp_path / "same names", "a.parquet exists"),
        (tmp_path / "stale", "contains .*b.parquet"),
    ]:
        with pytest.raises(pylstm.InputError, match=message):
            datasets.run(lstm, source, target)


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:4] + b"\xff" * 200 + data[204:]])
def test_error_names_corrupt_file(tmp_path, lstm, damage):
    path = write_sequences(tmp_path / "in.parquet", make_ragged_batch([30]))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(pylstm.InputError, match=r"in\.parquet cannot be read as Parquet"):
        datasets.run(lstm, path, tmp_path / "out")


def test_on_every_engine(tmp_path, engine):
    lstm, rows = engine.load(make_bidirectional()), make_ragged_batch([4, 0, 6])
    datasets.run(lstm, write_sequences(tmp_path / "in", rows), tmp_path / "out")
    assert_outputs(tmp_path / "out", lstm, rows)


def test_run_command(tmp_path, lstm, input_parts, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pylstm.cli.run._LOG_SECONDS", 0)
    lstm.weights.save("model.safetensors")
    assert cli.main(["run", "model.safetensors", "in", "out"]) == 0
    assert "5 of 5 rows" in capsys.readouterr().err
    assert_outputs("out/day=2/a.parquet", lstm, input_parts["day=2/a.parquet"])
    assert cli.main(["run", "model.safetensors", "in", "out"]) == 0
    assert "Skipped 3 of 3" in capsys.readouterr().out
    assert cli.main(["run", "model.safetensors", "absent", "out"]) == 1
    assert "absent: No such file" in capsys.readouterr().err
    os.link("model.safetensors", "link.parquet")
    assert cli.main(["run", "model.safetensors", "in/day=1/a.parquet", "link.parquet", "--force"]) == 1
    assert "overwrite the model" in capsys.readouterr().err


def test_memory_is_independent_of_file_size(tmp_path):
    """128 MB in one row group, with batches of 1 MB."""
    x = pa.FixedSizeListArray.from_arrays(make_frames(1 << 25), 256)
    table = pa.table({"x": pa.ListArray.from_arrays(np.arange(0, len(x) + 1, 64, dtype=np.int32), x)})
    pq.write_table(table, tmp_path / "in", use_dictionary=False, compression="none", write_statistics=False)
    script = """
import sys, numpy as np, pyarrow as pa, pylstm, pylstm.datasets
pylstm.datasets.job.BATCH_VALUES = 1 << 18
pylstm.datasets.run(pylstm.from_arrays(np.ones((16, 256)), np.ones((16, 4))), *sys.argv[1:])
print(pa.default_memory_pool().max_memory())
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "in", tmp_path / "out"])) < 32e6


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_run_command_overwrites_only_with_force(tmp_path, lstm, suffix, capsys):
    lstm.weights.save(model := tmp_path / "model.safetensors")
    source, target = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    for path in (source, target):
        np.save(path, make_frames(2, 3)) if suffix == "npy" else write_sequences(path, make_ragged_batch([2]))
    before, command = target.read_bytes(), ["run", str(model), str(source), str(target)]
    assert cli.main(command) == 1
    assert "--force" in capsys.readouterr().err and target.read_bytes() == before
    assert cli.main([*command, "--force"]) == 0 and target.read_bytes() != before
    assert cli.main(command) == (0 if suffix == "parquet" else 1)  # only Parquet stores a fingerprint
    assert cli.main([*command, "--precision", "float64"]) == 1


@pytest.mark.parametrize("order", ["rising", "falling", "two sizes"])
def test_batch_size_is_bounded_for_sorted_lengths(tmp_path, monkeypatch, order):
    monkeypatch.setattr("pylstm.datasets.job.BATCH_VALUES", 5 * 2000)
    lengths = np.sort(np.random.default_rng(0).lognormal(2, 1.2, 5000).astype(np.int32).clip(1, 500))
    lengths = {"rising": lengths, "falling": lengths[::-1], "two sizes": np.repeat([1, 400], [9000, 200])}[order]
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    steps = pa.FixedSizeListArray.from_arrays(make_frames(3 * offsets[-1]), 3)
    pq.write_table(pa.table({"x": pa.ListArray.from_arrays(offsets, steps)}), tmp_path / "in")
    sizes, read = [], parquet_input.read_input

    def measure(*arguments):
        sizes.append(len((x := read(*arguments)).steps))
        return x

    monkeypatch.setattr(parquet_input, "read_input", measure)
    datasets.run(make_cell(3, 5), tmp_path / "in", tmp_path / "out")
    assert max(sizes) <= 2 * 2000 and len(sizes) < 400
    y = pq.read_table(tmp_path / "out")["y"].combine_chunks().flatten().flatten().to_numpy().reshape(-1, 5)
    assert_close(y, pylstm.LSTM(make_cell(3, 5))(make_frames(offsets[-1], 3), offsets=offsets)[0])
