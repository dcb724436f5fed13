"""Helpers for the gradient tests. It does not import torch, which is too slow under sanitizers and emulators."""


def flatten_gradients(gradients):
    return gradients.x, gradients.state, [tensor for cell in gradients.weights for tensor in cell.values()]
