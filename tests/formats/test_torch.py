"""Checkpoints as people really save them, checked against torch itself."""

import argparse
import collections
import functools
import json
import os
import pickle
import zipfile

import numpy as np
import pytest

import pylstm
from tests import models
from tests.compare import assert_close
from tests.formats.common import assert_rejected, get_entry_names

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.from_numpy(models.random_normal(4, 5))


class Tagger(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = nn.LSTM(5, 6, 2, **options), nn.Linear(6, 24)

    def forward(self, x):
        return self.rnn(x)[0]


def assert_matches_module(source, module, **arguments):
    assert_close(pylstm.load(source, **arguments)(X.numpy())[0], module.float()(X)[0])


@pytest.fixture(params=["zip", "legacy"])
def saved(request, tmp_path):
    def save(value, **options):
        torch.save(value, tmp_path / "model.pth.tar", _use_new_zipfile_serialization=request.param == "zip", **options)
        return tmp_path / "model.pth.tar"

    return save


@pytest.mark.parametrize("protocol", [2, 5])
def test_reads_training_checkpoint(saved, protocol):
    model = Tagger(bidirectional=True)
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    other_objects = {
        "args": argparse.Namespace(rate=0.1, seen={1, 2}, path=os.getcwd, long="x" * 5000, raw=b"\xff" * 5000),
        "best": np.float64(0.5),
        "history": [np.arange(3), np.array(["a", None], object), np.zeros(2, "i4,f4"), np.random.default_rng(0)],
        "counts": collections.defaultdict(list, {(1, 2): [1j], None: 2**200}),
        "odd": [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.cfloat), torch.empty(0), torch.device("cpu")],
    }
    other_objects["itself"], other_objects["trie"] = (
        other_objects,
        functools.reduce(lambda inner, _: {"a": inner}, range(80), {}),
    )
    path = saved(
        {"optimizer": optimizer.state_dict(), "model": model.state_dict(), **other_objects}, pickle_protocol=protocol
    )
    assert get_entry_names(path) == ["model.rnn"]
    assert_matches_module(path, model.rnn)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"nets": [m]}, lambda m: argparse.Namespace(net=m)])
def test_reads_pickled_module(saved, wrap):
    model = Tagger(proj_size=3)
    assert_matches_module(saved(wrap(model)), model.rnn)


def test_reads_parameters_inside_tuple(saved):
    model = Tagger()
    assert_matches_module(saved((3, dict(model.named_parameters()))), model.rnn)


def test_views_of_one_storage(saved):
    module, pool, state = nn.LSTM(5, 6), torch.randn(2000), {}
    for k, (name, p) in enumerate(module.named_parameters()):
        state[name] = pool.as_strided(p.shape, (2, 50) if p.ndim == 2 else (k - 2,), 7 * k)
    module.load_state_dict(state)
    assert_matches_module(saved(state), module)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_preserves_stored_dtype(saved, dtype):
    module = nn.LSTM(5, 6).to(getattr(torch, dtype))
    path = saved(module.state_dict())
    assert pylstm.read(path).cells[0].W.dtype.name == dtype
    assert_matches_module(path, module)


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("new.pt"), "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return path.with_name("new.pt")


def test_gpu_tags_compression_and_byte_order(tmp_path):
    torch.save((module := nn.LSTM(5, 6)).state_dict(), tmp_path / "m.pt")

    def change(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "f4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3")

    assert_matches_module(rewrite_archive(tmp_path / "m.pt", change), module)
    assert_rejected(
        rewrite_archive(tmp_path / "m.pt", lambda name, data: None if name.endswith("data/1") else data), "is missing"
    )


def test_detects_flipped_bit_in_tensor(tmp_path):
    torch.save(state := nn.LSTM(5, 6).state_dict(), path := tmp_path / "m.pt")
    data = bytearray(path.read_bytes())
    data[data.index(state["weight_hh_l0"].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    assert_rejected(path, "weight_hh_l0.*checksum")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("convert", [lambda t: t, lambda t: t.numpy(), lambda t: np.asfortranarray(t.numpy(), ">f4")])
def test_plain_pickles(tmp_path, protocol, convert):
    module = nn.LSTM(5, 40)
    (tmp_path / "m").write_bytes(pickle.dumps({k: convert(t) for k, t in module.state_dict().items()}, protocol))
    assert_matches_module(tmp_path / "m", module)


def test_numpy_files(tmp_path):
    module = nn.LSTM(5, 6)
    state = {name: np.asfortranarray(tensor.numpy()) for name, tensor in module.state_dict().items()}
    np.savez(tmp_path / "plain", **state, note="text")
    np.savez_compressed(tmp_path / "small", **state)
    np.savez(tmp_path / "boxed", net=state)
    np.save(tmp_path / "boxed", state)
    for name in ("plain.npz", "small.npz", "boxed.npz", "boxed.npy"):
        assert_matches_module(tmp_path / name, module)
    assert_matches_module(np.load(tmp_path / "plain.npz"), module)
    assert_matches_module(json.loads(json.dumps({name: array.tolist() for name, array in state.items()})), module)
    assert get_entry_names(tmp_path / "boxed.npz") == ["net"]


def test_pickle_code_is_not_executed(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    module = nn.LSTM(5, 6)
    assert_matches_module(saved({"trap": Trap(), **module.state_dict()}), module)
    assert not (tmp_path / "sprung").exists()


def test_reads_exported_program(tmp_path):
    model = Tagger()
    torch.export.save(torch.export.export(model, (X,)), tmp_path / "m.pt2")
    assert_matches_module(tmp_path / "m.pt2", model.rnn)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_with_an_index(tmp_path, suffix):
    save = pytest.importorskip("safetensors.torch").save_file if suffix == "safetensors" else torch.save
    model = Tagger()
    weight_map = {name: f"model-0000{1 + k % 2}-of-00002.{suffix}" for k, name in enumerate(model.state_dict())}
    for part in set(weight_map.values()):
        save({name: t for name, t in model.state_dict().items() if weight_map[name] == part}, tmp_path / part)
    (index := tmp_path / f"model.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_matches_module(index, model.rnn)
    assert_matches_module(tmp_path, model.rnn)
    assert_matches_module(shard := tmp_path / f"model-00001-of-00002.{suffix}", model.rnn)
    index.write_text(json.dumps({"weight_map": {"a": f"../{tmp_path.name}/{shard.name}"}}))
    assert_rejected(index, "outside its directory")
    index.unlink()
    assert_rejected(shard, "is missing")


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("norm", ["weight_norm", "parametrizations.weight_norm"])
def test_weight_norm(norm, dim):
    model = Tagger()
    apply = nn.utils.weight_norm if norm == "weight_norm" else nn.utils.parametrizations.weight_norm
    apply(model.rnn, "weight_hh_l1", dim)
    for parameter in model.parameters():
        parameter.data *= 1.5
    for source in (model.state_dict(), model.rnn.state_dict(), model):
        assert_matches_module(source, model.rnn)


def test_pruning():
    from torch.nn.utils import prune

    prune.l1_unstructured(module := nn.LSTM(5, 6), "weight_ih_l0", 0.5)
    assert_matches_module(module.state_dict(), module)


@pytest.mark.parametrize("raw", ["rnns.0.module.weight_hh_l0_raw", "rnns.0.weight_hh_l0_raw"])
@pytest.mark.parametrize("rate", [0.0, 0.4, 1.0, None])
def test_weight_drop_uses_raw_weight(raw, rate):
    module = nn.LSTM(5, 6)
    state = {f"rnns.0.module.{name}": tensor for name, tensor in module.state_dict().items()}
    state[raw] = state.pop("rnns.0.module.weight_hh_l0")
    if rate is not None:
        state["rnns.0.module.weight_hh_l0"] = nn.functional.dropout(state[raw], rate)
    assert_matches_module(state, module)


@pytest.mark.parametrize("change", [torch.randn_like, lambda weight: weight / 2, torch.sign])
def test_unrelated_raw_weight_is_not_weight_drop(saved, change):
    module = nn.LSTM(5, 6)
    module.weight_hh_l0_raw = nn.Parameter(change(module.weight_hh_l0.detach()))
    for source in (module, saved(module)):
        assert_matches_module(source, module)
    for source in (module.state_dict(), nn.Sequential(module)):
        assert_rejected(source, r"weight_hh_l0 is not a copy of it.*dict\(read_tensors\(source\)\)")
    del (tensors := dict(pylstm.read_tensors(module.state_dict())))["weight_hh_l0_raw"]
    assert_matches_module(tensors, module)
    assert np.array_equal(pylstm.read(source, assume_defaults=True).cells[0].R, module.weight_hh_l0_raw.detach())


def test_other_parametrizations_need_the_live_module():
    nn.utils.parametrizations.spectral_norm(module := nn.LSTM(5, 6), "weight_hh_l0")
    assert_rejected(module.state_dict(), "parametrizations.weight_hh_l0.original")
    assert_matches_module(module.eval(), module)
    assert_rejected(nn.utils.spectral_norm(nn.LSTM(5, 6), "weight_hh_l0").state_dict(), "weight_hh_l0_orig")


@pytest.mark.parametrize("prefix", ["", "rnn.", "state_dict/", "module."])
@pytest.mark.parametrize("extra", ["layernorm_c.weight", "ln_h.bias", "gamma", "weight_ch", "weight_hh_mask", "bias"])
def test_extra_tensors_are_never_dropped(prefix, extra):
    state = nn.LSTMCell(5, 6).state_dict() | {extra: torch.ones(6)}
    assert_rejected({prefix + name: tensor for name, tensor in state.items()}, extra)


def test_ignores_unrelated_tensors_beside_bare_state_dict():
    module = nn.LSTM(5, 6)
    others = {"fc.weight": torch.ones(2, 6), "embedding": torch.ones(9, 5), "total_ops": torch.ones(1)}
    assert_matches_module(module.state_dict() | others | {"ema": {"weight": torch.ones(3)}}, module)


@pytest.mark.parametrize("name", list(nn.LSTM(5, 6, 2, bidirectional=True, proj_size=3).state_dict()))
def test_error_names_missing_tensor(name):
    state = nn.LSTM(5, 6, 2, bidirectional=True, proj_size=3).state_dict()
    del state[name]
    assert_rejected(state, f"'{name}' is missing")


def test_error_names_unsupported_layers():
    assert_rejected(nn.RNN(5, 8), "is a plain RNN")
    assert_rejected(nn.Linear(5, 8), "No LSTM or GRU was recognised")
    both = nn.ModuleDict({"rnn": nn.RNN(5, 8), "lstm": nn.LSTM(8, 4)})
    assert get_entry_names(both) == ["lstm"]
    assert_rejected(both, "'rnn' is a plain RNN", name="rnn")


def test_rejects_non_float_weights(saved):
    state = nn.LSTM(5, 6).state_dict()
    assert_rejected(saved(state | {"weight_ih_l0": torch.ones(24, 5, dtype=torch.int8)}), "int8")
    assert_rejected(saved(state | {"weight_ih_l0": torch.ones(24, 5, dtype=torch.cfloat)}), "real numbers")
    assert_rejected(saved(state | {"weight_hh_l0": torch.ones(24, 7)}), r"\(24, 7\)")
    assert_rejected(nn.LSTM(5, 6, device="meta"), "meta")


def test_weights_are_copied_from_module():
    module = nn.LSTM(5, 6)
    weights, before = pylstm.read(module), module.weight_ih_l0.detach().numpy().copy()
    module.weight_ih_l0.data += 1
    assert np.array_equal(weights.cells[0].W, before)


def test_reading_does_not_advance_spectral_norm():
    nn.utils.parametrizations.spectral_norm(module := nn.LSTM(5, 6), "weight_hh_l0")
    module.parametrizations.weight_hh_l0.original.data.normal_()
    before = [buffer.clone() for buffer in module.buffers()]
    weights = pylstm.read(module)
    assert all(map(torch.equal, before, module.buffers())) and all(part.training for part in module.modules())
    assert_close(pylstm.LSTM(weights)(X.numpy())[0], module.eval()(X)[0])


def test_twelve_square_layers(saved):
    module = nn.LSTM(5, 5, 12, bidirectional=True)
    assert_matches_module(saved(dict(sorted(module.state_dict().items()))), module)
    assert_matches_module(saved(module), module)


def test_reads_negated_view(saved):
    module = nn.LSTM(5, 6)
    module.weight_ih_l0.data = torch._neg_view(module.weight_ih_l0.data)
    for source in (module, saved(module.state_dict())):
        assert_matches_module(source, module)
