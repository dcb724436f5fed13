"""The CUDA backend: the persistent kernels, on torch's tensors."""
