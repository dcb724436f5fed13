"""Files and objects with named tensors. A container is independent of the layout, and reads tensors lazily."""
