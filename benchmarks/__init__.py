"""The published benchmark suite, its page and its chart. scripts/benchmark.py runs it."""
