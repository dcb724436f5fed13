"""The CPU backend: inference on cached packed weights, and the two passes of training."""
