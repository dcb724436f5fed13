"""The operations of a model graph. Each is written once, over NumPy and CuPy, and knows nothing of Keras."""
