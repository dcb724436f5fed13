"""Utilities that are independent of recurrent cells: arrays, CuPy and files."""
