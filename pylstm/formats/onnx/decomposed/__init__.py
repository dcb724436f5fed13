"""Cells that an exporter decomposed into primitive operators, instead of writing an LSTM or GRU node.

`equations` matches one step's gating, `terms` parses each gate's sum, and `steps` groups the steps by their weights.
`cells` turns each group into a layer, `bidirectional` pairs directions, and `unsupported` describes the rest.
"""
