"""A model as linked values and nodes: names are resolved through nested graphs, and functions are inlined."""

from __future__ import annotations

import struct
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from pylstm.formats.common import limits

_NODE_BYTES = 256  # each call of a function counts one more node for every so many bytes of its body
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")
UNBOUNDED_INDEX = 10**9  # exporters write a Slice's missing bound as this or more
# The number of leading inputs that supply data to these operators. The other inputs supply only a shape or a dtype.
_DATA_INPUT_COUNTS = {"Shape": 0, "Size": 0, "ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Tile": 1, "CastLike": 1}


@dataclass(eq=False, repr=False)
class Value:
    """An initializer, a node's output or, if it is neither, a run-time input."""

    name: str
    tensor: TensorProto | None = None
    node: Node | None = None
    shape: tuple[int, ...] = ()  # as declared in the file, with 0 for a dynamic dimension
    declaration: ValueInfoProto | None = None  # its entry in its graph's outputs or value_info
    overridable: bool = False  # an initializer that is also an input, so that a caller may pass another value
    is_data_dependent: bool = False  # it is random, or depends on an input's elements (not only on its shape)
    consumers: list[Node] = field(default_factory=list)  # the nodes that read its elements
    loop: Node | None = None  # the Loop or Scan whose body has it as an input
    loop_carried: tuple[Value, Value] | None = None  # for a Loop or Scan variable: its initial and next values


@dataclass(eq=False, repr=False)
class Node:
    proto: NodeProto
    inputs: list[Value | None]
    outputs: list[Value]
    caller: str = ""  # the names of the enclosing function calls
    parent: Node | None = None  # the enclosing If, Loop or Scan
    graph: GraphProto | None = None  # the graph that lists it, unless it is directly in a function
    order: int = 0  # its index in file order
    branches: dict[str, list[Value | None]] = field(default_factory=dict)  # the outputs of each nested graph
    arguments: list[Value] = field(default_factory=list)  # the inputs of the body of a Loop or a Scan

    @property
    def op_type(self) -> str:
        standard = self.proto.domain in ("", "ai.onnx", "com.microsoft")
        return self.proto.op_type if standard else f"{self.proto.domain}.{self.proto.op_type}"

    @property
    def name(self) -> str:
        return self.caller + (self.proto.name or next(filter(None, self.proto.output), self.op_type))

    @property
    def data_inputs(self) -> list[Value]:
        """The inputs whose elements, and not only their shapes, determine the output."""
        return [
            value
            for value in chain(self.inputs[: _DATA_INPUT_COUNTS.get(self.op_type)], *self.branches.values())
            if value
        ]

    def get_input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def is_input(value: Value) -> bool:
    return value.node is None and value.tensor is None


def iterate_ancestors(values: Iterable[Value | None]) -> Iterator[Value]:
    """Yield `values`, the values that they are computed from, and the other outputs of their producers."""
    worklist, visited = list(values)[::-1], set()
    while worklist:
        if (value := worklist.pop()) and value not in visited:
            visited.add(value)
            yield value
            if node := value.node:
                worklist += chain(node.outputs, *node.branches.values(), node.inputs[::-1])


def skip_identities(value: Value, *skipped: str) -> Value:
    """Return the value before any no-op nodes, and before any of the `skipped` operators."""
    for _ in range(limits.MAX_DEPTH):
        if not (node := value.node) or not (source := node.get_input(0)):
            break
        if not (node.op_type in ("Identity", *skipped) or is_lossless_cast(node) or _is_multiplication_by_ones(node)):
            break
        value = source
    return value


def _is_multiplication_by_ones(node: Node) -> bool:
    """Outside training, Keras 2 multiplies by a dropout mask of ones."""
    mask = factor.node if node.op_type == "Mul" and (factor := node.get_input(1)) else None
    fill = get_attributes(mask.proto).get("value") if mask and mask.op_type == "ConstantOfShape" else None
    return (
        fill is not None
        and (fill.raw_data == struct.pack("<f", 1) or fill.float_data == [1])
        and fill.data_type == TensorProto.FLOAT
    )


def is_lossless_cast(node: Node) -> bool:
    """Whether `node` is a Cast that preserves every float32 value."""
    return node.op_type == "Cast" and get_attributes(node.proto).get("to") in (TensorProto.FLOAT, TensorProto.DOUBLE)


class _Context(NamedTuple):
    """The scope in which a node is defined."""

    attributes: Mapping[str, AttributeProto] = {}  # those of the function call, to which the node may refer
    caller: str = ""
    parent: Node | None = None
    depth: int = 0
    graph: GraphProto | None = None


class OnnxGraph:
    """Every node and every initializer of a model, in the file's order, and the model's outputs."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._item_count = 0
        self._defaults_are_inputs = model.ir_version >= 4  # before that, every initializer had to be listed as an input
        self.nodes: list[Node] = []
        self.initializers: list[TensorProto] = []
        self.outputs = self._add_graph(model.graph, ChainMap(), _Context())
        self._mark_data_dependent()

    @cached_property
    def live_nodes(self) -> set[Node]:
        """The nodes whose data reaches a graph output."""
        worklist, nodes = list(self.outputs), set()
        while worklist:
            if (value := worklist.pop()) and value.node and value.node not in nodes:
                nodes.add(value.node)
                worklist += value.node.data_inputs
        return nodes

    def _add_graph(self, graph: GraphProto, outer: ChainMap[str, Value], context: _Context) -> list[Value | None]:
        scope = outer.new_child({value.name: Value(value.name) for value in graph.input})
        declared = set(scope.maps[0]) if self._defaults_are_inputs else set()
        scope.update({t.name: Value(t.name, t, overridable=t.name in declared) for t in graph.initializer})
        self.initializers += graph.initializer
        self._count_items(len(graph.input) + len(graph.initializer) + len(graph.output) + len(graph.value_info))
        self._add_nodes(graph.node, scope, context._replace(graph=graph))
        for info in (*graph.value_info, *graph.output):
            if info.name in scope.maps[0]:
                scope[info.name].declaration = info
        for info in (*graph.input, *graph.value_info):
            if info.name in scope.maps[0]:
                scope[info.name].shape = tuple(max(axis.dim_value, 0) for axis in info.type.tensor_type.shape.dim)
        outputs = [scope.get(value.name) for value in graph.output]
        if (loop := context.parent) and loop.op_type in ("Loop", "Scan"):
            loop.arguments = [scope[value.name] for value in graph.input]
            self._connect_variables(loop, outputs)
        return outputs

    def _add_nodes(self, protos: Iterable[NodeProto], scope: ChainMap[str, Value], context: _Context) -> None:
        limits.check_limit(context.depth, limits.MAX_DEPTH, "The depth of nesting")
        nodes = [self._create_node(_bind_attributes(proto, context.attributes), context) for proto in protos]
        scope.update({value.name: value for node in nodes for value in node.outputs})  # nodes may be unsorted
        for node in nodes:
            node.inputs = [scope.get(name, Value(name)) if name else None for name in node.proto.input]
            function = self._functions.get((node.proto.domain, node.proto.op_type, node.proto.overload))
            if function is not None:
                self._inline_function(function, node, context)
                continue
            self._append_node(node)
            for attribute in node.proto.attribute:
                if attribute.HasField("g"):
                    inner = context._replace(parent=node, depth=context.depth + 1)
                    node.branches[attribute.name] = self._add_graph(attribute.g, scope, inner)

    def _create_node(self, proto: NodeProto, context: _Context) -> Node:
        self._count_items(1 + (proto.ByteSize() // _NODE_BYTES if context.caller else 0))
        return Node(proto, [], [Value(name) for name in proto.output], context.caller, context.parent, context.graph)

    def _append_node(self, node: Node) -> None:
        node.order = len(self.nodes)
        self.nodes.append(node)
        for value in node.outputs:
            value.node = node

    def _add_identity(self, value: Value, source: Value | None) -> None:
        self._append_node(Node(NodeProto(op_type="Identity"), [source], [value]))

    def _inline_function(self, function: FunctionProto, call: Node, context: _Context) -> None:
        arguments = dict(zip(function.input, call.inputs, strict=False))
        scope: ChainMap[str, Any] = ChainMap({name: arguments.get(name) for name in function.input})
        call_attributes = {
            attribute.name: attribute for attribute in (*function.attribute_proto, *call.proto.attribute)
        }
        self._count_items(len(scope) + len(call_attributes))
        caller = f"{call.name}/"[-limits.MAX_NAME_LENGTH :]
        self._add_nodes(function.node, scope, _Context(call_attributes, caller, context.parent, context.depth + 1))
        for value, name in zip(call.outputs, function.output, strict=False):
            self._add_identity(value, scope[name])

    def _connect_variables(self, loop: Node, outputs: list[Value | None]) -> None:
        """A Loop's variables follow its iteration number and condition. A Scan's precede its scan inputs."""
        arguments = loop.arguments
        for argument in arguments:
            argument.loop = loop
        if loop.op_type == "Loop":
            variables = zip(arguments[2:], loop.inputs[2:], outputs[1:], strict=False)
        else:
            scan_input_count = get_attributes(loop.proto).get("num_scan_inputs", 0)
            variables = zip(
                arguments[: -scan_input_count or None], loop.inputs[-len(arguments) :], outputs, strict=False
            )
        for variable, initial_value, next_value in variables:
            if next_value and skip_identities(next_value) is variable:  # invariant: tf2onnx passes weights this way
                self._add_identity(variable, initial_value)
            elif initial_value and next_value:
                variable.loop_carried = initial_value, next_value

    def _mark_data_dependent(self) -> None:
        worklist = [
            value for node in self.nodes if node.op_type.startswith(_RANDOM_OPERATORS) for value in node.outputs
        ]
        for node in self.nodes:
            for value in node.data_inputs:
                value.consumers.append(node)
            worklist += [value for value in (*node.inputs, *node.data_inputs) if value and is_input(value)]
        reached: set[Node] = set()
        while worklist:
            if not (value := worklist.pop()).is_data_dependent:
                value.is_data_dependent, unvisited = True, set(value.consumers) - reached
                worklist += [output for consumer in unvisited for output in consumer.outputs]
                reached |= unvisited

    def _count_items(self, items: int) -> None:
        self._item_count += items
        limits.check_limit(self._item_count, limits.MAX_NODES, "The number of nodes and values")


def _bind_attributes(proto: NodeProto, call_attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """Return a function's node with its attribute references resolved from `call_attributes`."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    bound = NodeProto(op_type=proto.op_type, domain=proto.domain, overload=proto.overload, name=proto.name)
    bound.input.extend(proto.input)
    bound.output.extend(proto.output)
    for attribute in proto.attribute:
        source = call_attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound
