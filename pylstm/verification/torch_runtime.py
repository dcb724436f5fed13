"""Running an LSTM or a GRU in PyTorch."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pylstm.errors import InputError
from pylstm.formats import EntryInfo
from pylstm.formats.common import torch_names
from pylstm.kind import Kind
from pylstm.support.arrays import to_host
from pylstm.torch.bypass import call_torch
from pylstm.verification.comparison import Runtime, RuntimeUnavailableError, SequenceOutput, State
from pylstm.weights import Weights

NAME = f"PyTorch {torch.__version__}"
_CLASSES: dict[Kind, Any] = {Kind.LSTM: torch.nn.LSTM, Kind.GRU: torch.nn.GRU}
_CELLS = {Kind.LSTM: torch.nn.LSTMCell, Kind.GRU: torch.nn.GRUCell}
_WEIGHT_NORM = {"_g": "g", ".original0": "g", "_v": "v", ".original1": "v"}  # by the suffix of a stored name


def to_torch_module(weights: Weights) -> torch.nn.RNNBase:
    """An `nn.LSTM` or `nn.GRU` in float32 with these weights. `FormatError` if torch does not support them."""
    return _create_module({name: torch.from_numpy(a.astype(np.float32)) for name, a in weights.export("torch").items()})


def wrap_layer(layer: Any, weights: Weights) -> Runtime | None:
    """The runtime of a live LSTM, GRU or cell of either, and None for anything else."""
    if not isinstance(layer, (*_CLASSES.values(), *_CELLS.values())):
        return None
    if not isinstance(layer, (_CLASSES[weights.kind], _CELLS[weights.kind])):
        raise InputError(f"The two models differ in kind: lstm is {weights!r}, but against is {layer!r}.")
    cell_count = getattr(layer, "num_layers", 1) * (1 + getattr(layer, "bidirectional", False))
    reference_sizes = (
        layer.input_size,
        [(layer.hidden_size, getattr(layer, "proj_size", 0) or layer.hidden_size)] * cell_count,
    )
    sizes = weights.input_size, [(cell.hidden_size, cell.output_size) for cell in weights.cells]
    if sizes != reference_sizes:
        raise InputError(f"The two models differ in size: lstm is {weights!r}, but against is {layer!r}.")
    return partial(_run_module, layer)


def load_source(path: Path, entry: EntryInfo) -> Runtime:
    """The stock module, with the tensors that torch's own safe loader finds under the entry's prefix."""
    prefix = entry.origin[0].replace("/", ".")
    parameters: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in _flatten_tensors(_load_checkpoint(path)):
        if (name := torch_names.parse_name(key)) and name.variant == "_raw":
            raise RuntimeUnavailableError("torch's modules do not implement weight drop")
        if name and name.prefix == prefix:
            layered = name.weight._replace(layer=name.weight.layer or 0)  # a cell is run as one layer
            parameters.setdefault(str(layered), {})[_WEIGHT_NORM.get(name.variant, name.variant)] = tensor.float()
    try:
        return partial(
            _run_module,
            _create_module(
                {
                    name: _apply_weight_norm(**parts) if "" not in parts else parts[""]
                    for name, parts in parameters.items()
                }
            ),
        )
    except (KeyError, TypeError, RuntimeError):
        raise RuntimeUnavailableError("the tensors are not the state dict of a standard torch module") from None


def load_target(path: Path, weights: Weights) -> Runtime:
    return partial(_run_module, _create_module(torch.load(path, weights_only=True)))


def call_module(module: torch.nn.Module, x: Any) -> Any:
    """`module(x)` in eval mode, with x on the device and in the dtype of the module's parameters."""
    with _enter_eval_mode(module):
        tensors = (
            [_to_module_tensor(module, part) for part in x] if isinstance(x, list) else _to_module_tensor(module, x)
        )
        return call_torch(module, tensors)


def _load_checkpoint(path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (SafetensorError, OSError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:
        raise RuntimeUnavailableError("torch.load(weights_only=True) rejects the file") from None


def _flatten_tensors(value: Any, name: str = "", depth: int = 8) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name.replace("/", "."), value
    elif isinstance(value, Mapping | list | tuple) and depth:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_tensors(item, f"{name}.{key}" if name else str(key), depth - 1)


def _apply_weight_norm(g: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """With weight norm applied, by torch."""
    return v * (g / torch.norm_except_dim(v, 2, int(np.argmax(g.shape)) if g.ndim else -1))


def _create_module(tensors: Mapping[str, torch.Tensor]) -> torch.nn.RNNBase:
    sizes = torch_names.infer_sizes({name: tensor.shape for name, tensor in tensors.items()})._asdict()
    module_class = _CLASSES[sizes.pop("kind")]
    module = module_class(**{key: value for key, value in sizes.items() if key != "proj_size" or value}, device="meta")
    module.load_state_dict({name: tensor.detach().float() for name, tensor in tensors.items()}, assign=True)
    return module.eval()


@contextmanager
def _enter_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    training = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
            yield
    finally:
        for part, mode in training.items():
            part.training = mode


def _to_module_tensor(module: torch.nn.Module, value: Any) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else torch.tensor(np.asarray(value))
    return tensor.detach().to(next(module.parameters(), torch.empty(0)))


def _run_module(module: Any, x: np.ndarray, state: State | None) -> SequenceOutput:
    assert state is not None
    steps, *parts = (_to_module_tensor(module, value) for value in (x, *state))
    carried: Any = tuple(parts) if len(parts) > 1 else parts[0]  # a GRU's state is h alone
    with _enter_eval_mode(module):
        if isinstance(module, torch.nn.RNNBase):
            y, carried = call_torch(module, steps, carried)
        else:
            outputs = []
            for frame in steps:
                carried = call_torch(module, frame[None], carried)
                outputs.append(carried[0] if len(parts) > 1 else carried)
            y = torch.cat(outputs)
    results = y, *(carried if len(parts) > 1 else [carried])
    output, *final = (to_host(tensor.detach().cpu(), "torch's result") for tensor in results)
    return SequenceOutput(output, tuple(map(list, final)))
