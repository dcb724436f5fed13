"""Writes a whole model as ONNX.

`writer` declares the inputs, outputs and states. `operations` converts each node, with the help of `activations`,
`attention`, `recurrence` and `windows`. `tracing` derives nodes from an operation's own NumPy formula.
"""
