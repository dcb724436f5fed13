"""What scripts/gpu_check runs on a GPU beside the tests: questions for cuDNN, and the benchmark."""
