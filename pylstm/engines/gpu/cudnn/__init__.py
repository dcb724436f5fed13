"""The cuDNN implementation. `runner` turns plans into batches, `network` chooses an algorithm, and `call` runs it."""
