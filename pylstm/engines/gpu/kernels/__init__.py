"""pylstm's CUDA kernels: their source, their compilation with NVRTC, and their launch through the driver API."""
