"""The weights of each Keras layer class, in creation order, which is also the order in files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

CELL_ROLES = ("kernel", "recurrent_kernel", "bias")
SAMPLE_COUNT_ROLE = "count"  # the sample count of an adapted Normalization, which does not affect its output
ROLES_BY_ATTRIBUTE = {"adapt_mean": "mean", "adapt_variance": "variance"}  # attribute names that differ from the role
CELL_CLASSES = ("LSTMCell", "GRUCell", "CuDNNLSTM", "CuDNNGRU")
PROJECTION_CLASS = "MultiHeadAttention.EinsumDense"  # an implicit sublayer


def get_weight_roles(class_name: str, config: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return None for an unlisted class, whose weights are unknown."""
    bias = config.get("use_bias", True)
    scale, center = config.get("scale", True), config.get("center", True)
    if class_name in (*CELL_CLASSES, "SimpleRNNCell"):
        presence = {"kernel": True, "recurrent_kernel": True, "bias": bias}
    elif class_name in ("Dense", "Conv1D", "Conv2D", PROJECTION_CLASS):
        presence = {"kernel": True, "bias": bias}
    elif class_name == "BatchNormalization":
        presence = {"gamma": scale, "beta": center, "moving_mean": True, "moving_variance": True}
    elif class_name == "LayerNormalization":
        root_mean_square = config.get("rms_scaling", False)
        presence = {"gamma": scale or root_mean_square, "beta": center and not root_mean_square}
    elif class_name == "Normalization":  # statistics passed to the constructor are stored in the configuration instead
        presence = dict.fromkeys(("mean", "variance", SAMPLE_COUNT_ROLE), config.get("mean") is None)
    elif class_name == "Embedding":
        presence = {"embeddings": True}
    elif class_name == "PReLU":
        presence = {"alpha": True}
    elif class_name in ("Attention", "AdditiveAttention"):
        presence = {"scale": config.get("use_scale"), "concat_score_weight": config.get("score_mode") == "concat"}
    else:
        return None
    return tuple(role for role, present in presence.items() if present)
