"""Lengths, offsets, masks and resets stored beside the input: used by name, and never ignored silently."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import pylstm
from pylstm import cli, datasets
from tests.compare import assert_close
from tests.serving.common import make_bidirectional, make_frames
from tests.serving.test_parquet import pa, pq

pytestmark = pytest.mark.usefixtures("small_batches")

LENGTHS = np.array([2, 4, 4, 0, 1, 3, 4, 4, 4, 2, 4])
VALID = np.arange(4) < LENGTHS[:, None]
RESET = make_frames(11, 4, seed=5) > 0.5
X = make_frames(11, 4, 3) * VALID[..., None]


@pytest.fixture
def lstm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_bidirectional().save("m.safetensors")
    return pylstm.LSTM(make_bidirectional())


@pytest.fixture(params=["npz", "parquet"])
def suffix(request):
    return request.param


def write_input(suffix, **arrays):
    if suffix == "npz":
        np.savez("in.npz", **arrays)
    else:
        pq.write_table(pa.table({name: np.asarray(array).tolist() for name, array in arrays.items()}), "in.parquet", 5)


def read_output(suffix, name="y"):
    if suffix == "npz":
        with np.load("out.npz") as arrays:
            return arrays[name]
    values = np.float32(pq.read_table("out.parquet")[name].to_pylist())
    return values if name == "y" else values.swapaxes(0, 1)


def run_command(suffix, *flags):
    return cli.main(["run", "m.safetensors", f"in.{suffix}", f"out.{suffix}", "--force", "--quiet", *flags])


def get_advised_flags(suffix, capsys):
    """The flags that the command's error recommends."""
    assert run_command(suffix) == 1 and not Path(f"out.{suffix}").exists()
    return [shlex.split(flag) for flag in re.findall(r"--no-\w+|--\w+ (?:'[^']*'|\w+)", capsys.readouterr().err)]


@pytest.mark.parametrize(
    "arguments",
    [{"lengths": LENGTHS}, {"lengths": LENGTHS * 1.0}, {"mask": VALID * 1}, {"reset": RESET, "lengths": LENGTHS}],
    ids=["lengths", "float lengths", "mask", "reset and lengths"],
)
def test_fields_with_a_role_name_are_used(lstm, suffix, arguments):
    write_input(suffix, x=X, **arguments)
    y, (h, c) = lstm(X, **arguments)
    assert run_command(suffix) == 0
    assert_close(read_output(suffix), y)
    assert run_command(suffix, "--final") == 0
    assert_close([read_output(suffix, "h"), read_output(suffix, "c")], [h, c])


@pytest.mark.parametrize(
    ("name", "role", "values"),
    [
        *[(name, "lengths", LENGTHS) for name in ("seq_len", "Lengths", "seqLen", "n_steps", "Sequence Length", "k")],
        *[(name, "mask", VALID) for name in ("masks", "attention_mask", "is_valid", "m")],
        ("resets", "reset", RESET),
    ],
)
def test_similar_field_is_an_error_whose_advice_works(lstm, suffix, capsys, name, role, values):
    write_input(suffix, x=X, **{name: values})
    use, decline = get_advised_flags(suffix, capsys)
    assert (use, decline) == ([f"--{role}", name], [f"--no-{role}"])
    for flags, arguments in ((use, {role: values}), (decline, {})):
        assert run_command(suffix, *flags) == 0
        assert_close(read_output(suffix), lstm(X, **arguments)[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"seq_len": np.r_[[4] * 10, 3]},  # only the last batch is padded
        {"masks": np.arange(44).reshape(11, 4) < 43},
        {"padding_mask": ~VALID},
        {"lengths": LENGTHS, "masks": VALID & ~RESET},
    ],
)
def test_similar_name_is_an_error_whatever_the_padding_value(lstm, suffix, fields):
    write_input(suffix, x=make_frames(11, 4, 3), **fields)
    with pytest.raises(pylstm.InputError, match=f"{list(fields)[-1]!r} may be"):
        datasets.run(lstm, f"in.{suffix}", f"out.{suffix}")


@pytest.mark.parametrize(
    "fields",
    [
        {"label": np.arange(11) % 4, "is_anomaly": RESET, "tags": np.arange(44).reshape(11, 4) % 3},
        {"label": np.arange(11) % 2, "flags": np.zeros((11, 4), bool)},
        {"seq_len": [4] * 11, "masks": np.ones((11, 4), bool), "length_cm": np.linspace(0.5, 3, 11)},
        {"lengths": LENGTHS, "target_lengths": LENGTHS // 2, "masks": VALID, "padding_mask": ~VALID},
    ],
)
def test_unrelated_or_redundant_fields_are_no_error(lstm, suffix, fields):
    write_input(suffix, x=X, **fields)
    assert run_command(suffix) == 0
    assert_close(read_output(suffix), lstm(X, lengths=fields.get("lengths"))[0])


def test_left_padding_is_an_error_whose_advice_works(lstm, suffix, capsys):
    write_input(suffix, x=X[:, ::-1], lengths=LENGTHS)
    for flags, lengths in zip(get_advised_flags(suffix, capsys), (None, LENGTHS), strict=True):
        assert run_command(suffix, *flags) == 0
        assert_close(read_output(suffix), lstm(X[:, ::-1], lengths=lengths)[0])


@pytest.mark.parametrize(
    ("name", "role", "values"), [("sizes", "lengths", [3, 5, 2]), ("cu_seqlens", "offsets", [0, 3, 8, 10])]
)
def test_array_that_divides_one_sequence_is_an_error_whose_advice_works(lstm, capsys, name, role, values):
    x = make_frames(10, 3)
    write_input("npz", x=x, labels=np.arange(10), **{name: values})
    for flags, offsets in zip(get_advised_flags("npz", capsys), ([0, 3, 8, 10], None), strict=True):
        assert role in flags[0] and run_command("npz", *flags) == 0
        assert_close(read_output("npz"), lstm(x, offsets=offsets)[0])


@pytest.mark.parametrize("time_major", [False, True])
def test_vector_over_time_is_not_lengths(lstm, time_major):
    x = X.swapaxes(0, 1) if time_major else X
    write_input("npz", x=x, steps=np.arange(4))
    datasets.run(lstm, "in.npz", "out.npz", time_major=time_major)
    assert_close(read_output("npz"), lstm(x, time_major=time_major)[0])


@pytest.mark.parametrize(
    ("name", "column", "is_usable"),
    [
        ("lengths", pa.array(LENGTHS.astype(np.int8)).cast(pa.decimal128(5)), True),
        ("lengths", pa.array(list(map(str, LENGTHS))), True),
        ("mask", pa.FixedShapeTensorArray.from_numpy_ndarray(VALID.astype(np.int8)), True),
        ("lengths", pa.array(["long"] * 11), False),
        ("lengths", pa.array(LENGTHS[:, None].tolist()), False),
        ("mask", pa.array(["1100"] * 11), False),
    ],
)
def test_column_with_a_role_name_is_used_or_rejected(lstm, name, column, is_usable):
    pq.write_table(pa.table({"x": X.tolist(), name: column}), "in.parquet")
    assert run_command("parquet") == (not is_usable)
    assert is_usable or run_command("parquet", f"--no-{name}") == 0
    assert_close(read_output("parquet"), lstm(X, lengths=LENGTHS if is_usable else None)[0])


def test_time_major_arrays_are_checked(lstm):
    write_input("npz", x=X.swapaxes(0, 1), k=LENGTHS)
    with pytest.raises(pylstm.InputError, match="lengths='k'"):
        datasets.run(lstm, "in.npz", "out.npz", time_major=True)
    datasets.run(lstm, "in.npz", "out.npz", time_major=True, lengths="k")
    assert_close(read_output("npz").swapaxes(0, 1), lstm(X, lengths=LENGTHS)[0])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lengths", 5, "from 0 to the row's 4 steps, got 5"),
        ("lengths", -1, "got -1"),
        ("lengths", 1.5, "got 1.5"),
        ("lengths", None, "got None"),
        ("mask", [1, 1], "each of the row's 4 steps, got 2"),
        ("mask", [1, 2, 0, 0], "0 or 1, got 2"),
        ("mask", [1, None, 0, 0], "0 or 1, got nan"),
    ],
)
def test_invalid_parquet_value_names_its_row(lstm, name, value, message):
    values = (LENGTHS if name == "lengths" else VALID * 1).tolist()
    values[9] = value
    pq.write_table(pa.table({"x": X.tolist(), name: values}), "in.parquet")
    with pytest.raises(pylstm.InputError, match=f"column '{name}', row 9 .*{message}.*{name}=False"):
        datasets.run(lstm, "in.parquet", "out.parquet")
    datasets.run(lstm, "in.parquet", "out.parquet", **{name: False})
    assert_close(read_output("parquet"), lstm(X)[0])


def test_null_rows_need_no_lengths(lstm):
    pq.write_table(pa.table({"x": [None, X[0].tolist(), None], "lengths": [None, 2, 7]}), "in.parquet")
    datasets.run(lstm, "in.parquet", "out.parquet")
    first, y, last = pq.read_table("out.parquet")["y"].to_pylist()
    assert first is None and last is None
    assert_close(np.float32(y), lstm(X[:1], lengths=[2])[0][0])


@pytest.mark.parametrize("options", [{"lengths": "absent"}, {"mask": "label"}, {"lengths": [1, 2]}])
def test_rejects_missing_or_incompatible_field(lstm, suffix, options):
    write_input(suffix, x=X, label=LENGTHS)
    with pytest.raises(pylstm.InputError, match=r"no such field|one flag per step|must be the name"):
        datasets.run(lstm, f"in.{suffix}", f"out.{suffix}", **options)


def test_other_lengths_require_force(lstm):
    write_input("parquet", x=X, lengths=LENGTHS)
    datasets.run(lstm, "in.parquet", "out.parquet")
    assert datasets.run(lstm, "in.parquet", "out.parquet", lengths="lengths").skipped
    with pytest.raises(pylstm.InputError, match="force=True"):
        datasets.run(lstm, "in.parquet", "out.parquet", lengths=False)


@pytest.mark.parametrize(
    ("fields", "flags"),
    [({"y": [0]}, ["--prefix", "new_"]), ({"offsets": [0, 2]}, ["--no-offsets"]), ({"z": X + 1}, ["--column", "a"])],
)
def test_npz_error_advice_works(lstm, capsys, fields, flags):
    write_input("npz", a=X, **fields)
    assert run_command("npz") == 1 and flags[0] in capsys.readouterr().err
    assert run_command("npz", *flags) == 0
    assert_close(read_output("npz", "new_y" if "y" in fields else "y"), lstm(X)[0])
