"""Execution of a model on an engine: the driver, the state, the fast path and live streams."""
