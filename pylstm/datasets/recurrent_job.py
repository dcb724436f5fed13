"""The job of an LSTM or a GRU."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pylstm.datasets.job import InputSpec, Job
from pylstm.datasets.roles import Role, get_valid_steps
from pylstm.datasets.sequences import Sequences
from pylstm.lstm import Recurrent
from pylstm.weights import Weights


class RecurrentJob(Job):
    description: Weights
    supported_roles = frozenset(Role)

    @property
    def inputs(self) -> list[InputSpec]:
        return [InputSpec("x", (None, self.description.input_size))]

    @property
    def result_names(self) -> list[str]:
        return [
            self.options.prefix + name for name in (self.description.kind.state_names if self.options.final else "y")
        ]

    def compute_outputs(self, inputs: Sequence[Sequences], arguments: Mapping[Role, np.ndarray]) -> list[Sequences]:
        (x,) = inputs
        y, _ = self.model(x.steps, **_to_keywords(x, arguments))
        return [x._replace(steps=y.astype(self.dtype, copy=False))]

    def compute_states(self, x: Sequences, arguments: Mapping[Role, np.ndarray]) -> list[Any]:
        return self.split_state(self.model.final(x.steps, **_to_keywords(x, arguments)))

    def split_state(self, state: Any) -> list[Any]:
        """An LSTM's h and c, or a GRU's h."""
        return list(state) if len(self.description.kind.state_names) > 1 else [state]

    def _create_model(self) -> Recurrent:
        return Recurrent.from_weights(self.description, **self.settings)

    def _compute_model_digest(self) -> str:
        digest = hashlib.sha256()
        for layer in self.description.layers:
            digest.update(repr((layer.merge, layer.flip_output, [cell.options for cell in layer.cells])).encode())
            for name, tensor in (item for cell in layer.cells for item in cell.tensors.items()):
                digest.update(repr((name, tensor.shape, tensor.dtype.name)).encode() + tensor.tobytes())
        return digest.hexdigest()

    def _get_values_per_step(self) -> int:
        return max(self.description.input_size, *(layer.output_size for layer in self.description.layers))

    def _get_values_per_row(self) -> int:
        return sum(sum(cell.state_sizes) for cell in self.description.cells)


def _to_keywords(x: Sequences, arguments: Mapping[Role, np.ndarray]) -> dict[str, Any]:
    """Padding is masked, so that y stays aligned with the steps of its row."""
    return {"offsets": x.offsets, "mask": get_valid_steps(x, arguments), "reset": arguments.get(Role.RESET)}
