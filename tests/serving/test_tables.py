"""Tables as pandas and Spark save them: what they mean, and that their other columns survive."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import pytest

import pylstm
from pylstm import cli, datasets
from tests.serving.common import make_cell, make_frames, make_ragged_batch
from tests.serving.test_parquet import assert_outputs, pa, pq

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.usefixtures("small_batches")
ROWS = make_ragged_batch([3, 6, 3])


@pytest.fixture
def lstm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pylstm.LSTM(make_cell(3, 5))


@pytest.fixture
def long():
    """One row for each time step, shuffled."""
    ids, times = zip(*[(k, t) for k, row in enumerate(ROWS) for t in range(len(row))], strict=True)
    x = np.concatenate(ROWS)
    table = pd.DataFrame({"id": ids, "time": times, "x": list(x), "a": x[:, 0], "b": x[:, 1], "c": x[:, 2]})
    return table.sample(frac=1, random_state=0)


def get_error_message(lstm, **options):
    with pytest.raises(pylstm.InputError) as caught:
        datasets.run(lstm, "in.parquet", "out.parquet", **options)
    return str(caught.value)


@pytest.mark.parametrize("column", [None, "x"])
def test_long_format_error_advice_works(lstm, long, column):
    long.to_parquet("in.parquet")
    advice = get_error_message(lstm, column=column).partition("as in pandas: ")[2].partition(". ")[0]
    eval(advice, {"df": long}).to_parquet("in.parquet")
    datasets.run(lstm, "in.parquet", "out.parquet", column=column)
    assert_outputs("out.parquet", lstm, ROWS)


def test_flat_confirms_sequences_of_one_step(lstm, long):
    long.to_parquet("in.parquet")
    datasets.run(lstm, "in.parquet", "out.parquet", flat=True)
    assert_outputs("out.parquet", lstm, [x[None] for x in long["x"]])


def test_one_column_for_each_feature(lstm, long):
    long.drop(columns="x").to_parquet("in.parquet")
    assert "groupby" in get_error_message(lstm) and "groupby" in get_error_message(lstm, column=["a", "b", "c"])
    grouped = long.sort_values("time").groupby("id")[["c", "b", "a"]].agg(list).reset_index()
    grouped.to_parquet("in.parquet")
    assert "repeat --column" in get_error_message(lstm) and "repeat --column" in get_error_message(lstm, column="a")
    assert "takes 3 features" in get_error_message(lstm, column=["a", "b"])
    lstm.weights.save("m.safetensors")
    assert cli.main("run m.safetensors in.parquet out.parquet --column a --column b --column c".split()) == 0
    assert_outputs("out.parquet", lstm, ROWS)
    assert list(pd.read_parquet("out.parquet")) == ["id", "y"]
    grouped["b"][1].pop()
    grouped.to_parquet("in.parquet")
    assert "row 1 (counted from 0): each feature" in get_error_message(lstm, column=["a", "b", "c"], force=True)


def test_rejects_single_feature_list_as_flat_steps(lstm, long):
    long.sort_values("time").groupby("id")[["time", "a"]].agg(list).to_parquet("in.parquet")
    assert "as long as those in 'time'" in get_error_message(lstm)


LABELS = {
    "integers": [0, 1, 2],
    "dates": pd.date_range("2020", periods=3),
    "two levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "y": pd.Index(["a", "b", "y"], name="field"),
}


@pytest.mark.parametrize("labels", LABELS)
def test_pandas_reads_the_output(lstm, labels):
    grade = pd.Categorical(["b", "a", "b"], ["z", "b", "a"], ordered=True)
    data = {0: grade, 1: pd.array([1, None, 2**60], "Int64"), 2: [x.tolist() for x in ROWS]}
    table = pd.DataFrame(data, pd.date_range("2021", periods=3, tz="Asia/Tokyo", name="day"))
    table.set_axis(LABELS[labels], axis=1).to_parquet("in.parquet", row_group_size=2)
    datasets.run(lstm, "in.parquet", "out.parquet")
    out = pd.read_parquet("out.parquet")
    assert out.columns[-1] == "y"
    pd.testing.assert_frame_equal(out.iloc[:, :2].set_axis([0, 1], axis=1), table[[0, 1]], check_freq=False)


def write_spark_table(**others):
    table = pa.table({"x": [x.tolist() for x in ROWS], **others})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    return table.drop_columns("x")


EXTREME_DATES = [datetime.datetime(9999, 12, 31, 23, 59, 59, 999999), None, datetime.datetime(1, 1, 1)]
NANOSECOND_TIMES = pa.array([1001, None, -1001], pa.timestamp("ns"))


@pytest.mark.parametrize(
    "others",
    [
        {"until": EXTREME_DATES, "price": [decimal.Decimal("1.25"), None, decimal.Decimal("-3.00")]},
        {"history": [[{"until": time, "n": 1}] for time in EXTREME_DATES]},
        {"by": pa.array([[("k", time)] for time in EXTREME_DATES], pa.map_(pa.string(), pa.timestamp("us")))},
        {"when": NANOSECOND_TIMES},
    ],
)
def test_int96_timestamps_are_lossless(lstm, others):
    expected = write_spark_table(**others)
    datasets.run(lstm, "in.parquet", "out.parquet")
    assert pq.read_table("out.parquet").drop_columns("y").to_pylist() == expected.to_pylist()


def test_rejects_unrepresentable_timestamps(lstm):
    write_spark_table(until=EXTREME_DATES, when=NANOSECOND_TIMES)
    assert "nanoseconds and dates outside" in get_error_message(lstm)


def test_nested_dictionary_across_row_groups(lstm):
    tags = pa.array([["a"], [], ["b", "a"]] * 9, pa.list_(pa.dictionary(pa.int32(), pa.string())))
    pq.write_table(pa.table({"x": make_frames(27, 2, 3).tolist(), "tags": tags}), "in.parquet", 2)
    datasets.run(lstm, "in.parquet", "out.parquet")
    assert pq.read_table("out.parquet")["tags"].to_pylist() == tags.to_pylist()


@pytest.mark.parametrize(("key", "final"), [("y", False), ("h", True)])
def test_partition_name_collision_requires_prefix(lstm, key, final):
    pd.DataFrame({"x": [x.tolist() for x in ROWS], key: [7, 8, 8]}).to_parquet("in.parquet", partition_cols=[key])
    assert "partitioned by it. Pass --prefix" in get_error_message(lstm, final=final)
    assert not Path("out.parquet").exists()
    datasets.run(lstm, "in.parquet", "out.parquet", final=final, prefix="lstm_")
    result = pd.read_parquet("out.parquet")
    assert result[key].tolist() == [7, 8, 8] and f"lstm_{key}" in result


def write_with_footer_edit(columns, old, new):
    """pyarrow cannot write enums or intervals, so this changes the bytes that give a column's type."""
    pq.write_table(pa.table({"x": [x.tolist() for x in ROWS], **columns}), "in.parquet", store_schema=False)
    data = Path("in.parquet").read_bytes()
    start = -8 - pq.read_metadata("in.parquet").serialized_size
    footer = data[start:-8].replace(old, new)
    Path("in.parquet").write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    return {leaf.converted_type for leaf in pq.ParquetFile("in.parquet").schema}


def test_enums_become_strings(lstm):
    columns = {
        "kind": ["a", None, "b"],
        "nested": [{"raw": b"\xff", "kinds": ["a", "b"]}] * 3,
        "counts": pa.array([[("a", 1)]] * 3, pa.map_(pa.string(), pa.int32())),
    }
    assert write_with_footer_edit(columns, b"\x25\x00\x4c\x1c", b"\x25\x08\x4c\x4c") == {"NONE", "ENUM"}
    datasets.run(lstm, "in.parquet", "out.parquet")
    assert pq.read_table("out.parquet", columns=list(columns)).to_pydict() == pa.table(columns).to_pydict()


def test_rejects_interval_column(lstm):
    columns = {"term": pa.array([bytes(12)] * 3, pa.binary(12))}
    assert "INTERVAL" in write_with_footer_edit(columns, b"term\x00", b"term\x25\x2a\x00")
    assert "'term' contains intervals" in get_error_message(lstm)
