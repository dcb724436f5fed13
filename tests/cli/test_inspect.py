"""`pylstm inspect` and `pylstm info`."""

import json
from pathlib import Path

import numpy as np

from pylstm.engines import cpu
from tests import models

GOLDEN = Path(__file__).parents[1] / "golden"


def test_table_has_sizes_options_and_cudnn_support(command):
    models.make_model(3, [4, 6], direction="both").save("plain.safetensors")
    models.make_model(3, 4, peepholes=True, cell_clip=3).save("special.safetensors")
    plain, special = (" ".join(command("inspect", f"{name}.safetensors").out.split()) for name in ("plain", "special"))
    assert "3 -> 4 -> 6, 2 layers, both ways" in plain and "output width 12" in plain and "cuDNN yes" in plain
    assert "options peepholes, cell_clip=3.0" in special and "cuDNN no: " in special


def test_json_lists_entries_and_assumptions(command):
    case = GOLDEN / "tf1_basic_stacked"
    source = case / json.loads((case / "case.json").read_text())["source"]
    (default,) = json.loads(command("inspect", source, "--json").out)
    (overridden,) = json.loads(command("inspect", source, "--json", "--forget-bias", "0.5").out)
    assert default["assumptions"]["forget_bias"] == 1 and overridden["assumptions"]["forget_bias"] == 0.5
    assert default["num_layers"] == len(default["layers"]) == 2 and default["cudnn"] is True
    assert "forget_bias=1" in command("inspect", source).out


def test_lists_unreadable_entry(command):
    arrays = models.make_model(3, 4).export("torch")
    broken = {f"broken.{name}": array for name, array in arrays.items() if name != "bias_hh_l0"}
    np.savez("m.npz", **broken, **{f"whole.{name}": array for name, array in arrays.items()})
    records = {record["name"]: record for record in json.loads(command("inspect", "m.npz", "--json").out)}
    assert "bias_hh_l0" in records["broken"]["problem"]
    assert records["whole"]["problem"] is None and records["whole"]["parameters"] == 16 * (3 + 4 + 2)
    assert "unreadable" in command("inspect", "m.npz").out


def test_info_reports_isa_threads_and_gpu_status(command, monkeypatch):
    isa = cpu.get_supported_isas()[-1]
    monkeypatch.setenv("PYLSTM_ISA", isa)
    monkeypatch.setenv("PYLSTM_GPU_ENGINE", "cudnn")
    fields = json.loads(command("info", "--json").out)
    assert isa in fields["CPU path"] and fields["threads"] == cpu.get_default_thread_count()
    assert all(fields[part] for part in ("driver", "CuPy", "cuDNN")) and fields["PYLSTM_GPU_ENGINE"] == "cudnn"


def test_info_reports_unsupported_isa(command, monkeypatch):
    monkeypatch.setenv("PYLSTM_ISA", "z80")
    status, out, _ = command("info")
    assert status == 0 and "z80" in out and cpu.get_supported_isas()[0] in out
