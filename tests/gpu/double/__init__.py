"""Doubles of a GPU, cuDNN and CuPy, which compute on host memory and are stricter than the real ones."""
