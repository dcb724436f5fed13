"""Parses a gate's argument as a sum of biases and of products with stored matrices.

Exporters split the product into gates, or split the matrices first, or mix the two. So each term records the Split
and Slice nodes that follow it, and they are applied to its stored tensor instead.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pylstm.formats.common.tensor_reader import require_float_weights
from pylstm.formats.onnx.axis_reversal import get_slices
from pylstm.formats.onnx.constants import ConstantEvaluator
from pylstm.formats.onnx.decomposed.equations import ActivationCall, match_gated_product
from pylstm.formats.onnx.graph import Node, Value, get_attributes, skip_identities

_MAX_DEPTH = 6  # Keras's GRU needs five levels
_COLUMN_AXES = (1, -1)  # the axis of the gates in a (B, gates) value


class Term(NamedTuple):
    stored: Value  # a matrix or a bias
    data: Value | None = None  # what the matrix multiplies
    transposed: bool = False  # the matrix is stored as (gates, K)
    product_input: Value | None = None  # for a bias, the `data` of the one product that it is added to
    column_slices: tuple[Value, ...] = ()  # outputs of the nodes that select its columns, in order
    reset: ActivationCall | None = None  # the gate that multiplies it

    def read_array(self, constants: ConstantEvaluator) -> np.ndarray:
        """Return a matrix as (K, H), or a bias as (rows, H)."""
        array = np.atleast_2d(require_float_weights(constants.evaluate_weight(self.stored)))
        array = array.T if self.transposed else array
        if not self.data and array.size <= 1:  # a scalar is added to every column
            return array
        for column_slice in self.column_slices:
            assert column_slice.node and column_slice.node.inputs[0]
            array = constants.with_bindings({column_slice.node.inputs[0]: array}).evaluate(column_slice)
        return array


def parse_terms(value: Value, constants: ConstantEvaluator, depth: int = 0) -> list[Term] | None:
    """Return the terms whose sum is `value`, or None if it is not such a sum."""
    constants.limiter.count_steps()
    node = (source := skip_identities(value)).node
    terms = _expand_node(node, source, constants, depth + 1) if node and depth < _MAX_DEPTH else None
    return terms or (None if value.is_data_dependent else [Term(value)])


def _expand_node(node: Node, value: Value, constants: ConstantEvaluator, depth: int) -> list[Term] | None:
    first, second = node.get_input(0), node.get_input(1)
    if node.op_type in ("Gemm", "MatMul") and first and second and not second.is_data_dependent:
        node_attributes, bias = get_attributes(node.proto), node.get_input(2)
        if (node_attributes.get("alpha", 1), node_attributes.get("beta", 1), node_attributes.get("transA", 0)) != (
            1,
            1,
            0,
        ):
            return None
        product = [Term(second, skip_identities(first), bool(node_attributes.get("transB")))]
        return _add_terms(product, parse_terms(bias, constants, depth)) if bias else product
    if node.op_type == "Add" and first and second:
        return _add_terms(parse_terms(first, constants, depth), parse_terms(second, constants, depth))
    if first and _selects_columns(node, constants):
        terms = parse_terms(first, constants, depth) or []
        return (
            None
            if any(term.reset for term in terms)
            else [t._replace(column_slices=(*t.column_slices, value)) for t in terms]
        )
    for gate, other in match_gated_product(value, constants) if value.is_data_dependent else ():
        inner = parse_terms(other, constants, depth)
        if inner and not any(term.reset for term in inner):
            return [term._replace(reset=gate) for term in inner]
    return None


def _add_terms(left: list[Term] | None, right: list[Term] | None) -> list[Term] | None:
    if not left or not right:
        return None
    data = [term.data for term in left + right if term.data]
    return [term._replace(product_input=data[0]) if len(data) == 1 else term for term in left + right]


def _selects_columns(node: Node, constants: ConstantEvaluator) -> bool:
    if node.op_type == "Split":
        return get_attributes(node.proto).get("axis") in _COLUMN_AXES
    return (parts := get_slices(node, constants)) is not None and all(axis in _COLUMN_AXES for axis in parts)
