"""The implementation of `pylstm bench`: timing a model against PyTorch, ONNX Runtime and OpenVINO."""
