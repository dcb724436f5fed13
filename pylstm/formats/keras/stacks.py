"""Groups a tree's recurrent layers into entries, where one layer's output sequence is provably the next one's input."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from pylstm.formats.common import limits
from pylstm.formats.common.entries import Entry, ParsedLayers, SourceItems, UnsupportedLayer, find_chains
from pylstm.formats.common.tensors import Tensors
from pylstm.formats.keras import activations, calls, recurrent, roles, weights_only
from pylstm.formats.keras.calls import Call, LayerOutput
from pylstm.formats.keras.layer_calls import CallContext, parse_called_layer
from pylstm.formats.keras.tree import MODEL_CLASSES, LayerNode
from pylstm.kind import Kind

# These are the identity function at inference.
_IDENTITY_CLASSES = {"Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout", "AlphaDropout", "Identity"}
_IDENTITY_CLASSES |= {"ActivityRegularization"}


@dataclass(frozen=True, eq=False)
class _RecurrentUse:
    """One recurrent layer within its model."""

    node: LayerNode
    model: LayerNode | None
    source: _RecurrentUse | None  # the recurrent layer whose output sequence is this one's input
    context: CallContext
    bit: int  # its bit in the bitsets of recurrent layers
    stack_bits: int  # the bitset of itself and its transitive sources


class _Provenance(NamedTuple):
    """The provenance of a tensor."""

    producer: _RecurrentUse | None = None  # the recurrent layer whose output sequence it is
    dependency_bits: int = 0  # the bitset of every recurrent layer that it may depend on


_UNKNOWN = _Provenance(None, -1)


def find_entries(root: LayerNode, tensors: Tensors, names: Mapping[str, str] = {}) -> SourceItems:
    """`tensors` has all of the source's tensors, including those of cells that a custom layer hides from the tree."""
    uses: list[_RecurrentUse] = []
    _trace_layer(root, None, _Provenance(), CallContext(), uses)
    unique_uses: dict[object, _RecurrentUse] = {}
    for use in uses:
        cells = recurrent.get_cell_nodes(use.node)
        if description := recurrent.describe_unsupported_cells(cells):
            yield UnsupportedLayer(use.node.name, description)
        elif any(cell.tensors for cell in cells) or _must_have_tensors(use, root):
            tensor_ids = [id(tensor) for cell in cells for tensor in (cell.tensors or {}).values()]
            unique_uses.setdefault((use.node.name, *tensor_ids), use)  # a shared layer is in each model that uses it
    for stack in find_chains({use: use.source for use in unique_uses.values()}):
        origin = tuple(use.node.name for use in stack)
        get_excluded_layers = partial(_iter_excluded_layers, root, {use.node.name for use in stack})
        yield Entry(
            "+".join(origin),
            "keras",
            partial(_parse_stack, stack),
            origin,
            _get_kind(stack[0].node),
            get_excluded_layers,
        )
    if all(cell.tensors for use in unique_uses.values() for cell in recurrent.get_cell_nodes(use.node)):
        used_ids = {
            id(tensor)
            for use in uses
            for node in use.node.iter_descendants()
            for tensor in (node.tensors or {}).values()
        }
        unused_tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) not in used_ids}
        yield from weights_only.find_entries(unused_tensors, root.version, names)


def _trace_layer(
    node: LayerNode, model: LayerNode | None, provenance: _Provenance, context: CallContext, uses: list[_RecurrentUse]
) -> _Provenance:
    """Append the recurrent layers in `node` to `uses`, and return the provenance of its first output."""
    context = context.add_calls(node.calls)
    if recurrent.is_recurrent(node):
        return _add_recurrent_use(node, model, provenance, context, uses)
    if node.class_name in MODEL_CLASSES and node.outputs:
        for sublayer in node.sublayers.values():
            _trace_layer(sublayer, None, _UNKNOWN, context, uses)
        return _trace_model(node, provenance, context, uses)
    if _is_identity(node) and not context.is_training:
        return provenance
    if "layer" in node.sublayers and node.class_name != "TimeDistributed":
        context = context._replace(wrapper=node.class_name)
    child_outputs = [
        _trace_layer(child, None, _Provenance(None, provenance.dependency_bits), context, uses)
        for child in node.children
    ]
    return _Provenance(
        None, reduce(or_, (output.dependency_bits for output in child_outputs), provenance.dependency_bits)
    )


def _add_recurrent_use(
    node: LayerNode, model: LayerNode | None, provenance: _Provenance, context: CallContext, uses: list[_RecurrentUse]
) -> _Provenance:
    limits.check_limit(len(uses) + 1, limits.MAX_CELLS, "The number of recurrent layers")
    source, layer_config, bit = provenance.producer, recurrent.get_layer_config(node), 1 << len(uses)
    if source and (_get_kind(source.node), _is_time_major(source.node)) != (_get_kind(node), _is_time_major(node)):
        source = None
    if source and context.has_constant_mask and not source.context.has_constant_mask:  # mask= applies to a whole stack
        source = None
    uses.append(use := _RecurrentUse(node, model, source, context, bit, bit | (source.stack_bits if source else 0)))
    returns_sequence = layer_config.get("return_sequences") and node.config.get("merge_mode", "concat")
    return _Provenance(use if returns_sequence else None, provenance.dependency_bits | bit)


def _trace_model(
    model: LayerNode, provenance: _Provenance, context: CallContext, uses: list[_RecurrentUse]
) -> _Provenance:
    if len(model.inputs) > 1 or any(len(call.inputs) > 1 for call in model.calls):
        provenance = _Provenance(None, provenance.dependency_bits)
    outputs = {reference.layer_name: provenance for reference in model.inputs}
    chained_names = _find_chained_layers(model)
    for layer in model.layers:
        if layer.class_name != "InputLayer":
            is_first = model.class_name == "Sequential" and not layer.calls[0].inputs
            layer_input = provenance if is_first else _trace_layer_input(layer, outputs)
            layer_context = context._replace(is_chained=context.is_chained or layer.name in chained_names)
            outputs[layer.name] = _trace_layer(layer, model, layer_input, layer_context, uses)
    first, *others = (_resolve_provenance(reference, outputs) for reference in model.outputs)
    return _Provenance(
        None if others else first.producer,
        reduce(or_, (other.dependency_bits for other in others), first.dependency_bits),
    )


def _find_chained_layers(model: LayerNode) -> set[str]:
    """Return the layers that receive their own output sequence again, through layers that could form a stack."""
    predecessors, call_counts = defaultdict[str, set[str]](set), Counter[str]()
    for layer in model.layers:
        if (is_stackable := recurrent.is_recurrent(layer) or layer.class_name in MODEL_CLASSES) or _is_identity(layer):
            inputs = [reference for call in layer.calls for reference in call.inputs[:1]]
            predecessors[layer.name] |= {reference.layer_name for reference in inputs if not reference.output_index}
            call_counts[layer.name] += len(layer.calls) * is_stackable
    shared_names = [name for name, count in call_counts.items() if count > 1]
    limits.check_limit(len(shared_names), limits.MAX_CELLS, "The number of shared layers")
    return {name for name in shared_names if name in _find_ancestors(name, predecessors)}


def _find_ancestors(name: str, predecessors: Mapping[str, set[str]]) -> set[str]:
    ancestors, worklist = set[str](), [name]
    while worklist:
        worklist += (unvisited := predecessors.get(worklist.pop(), set()) - ancestors)
        ancestors |= unvisited
    return ancestors


def _trace_layer_input(layer: LayerNode, outputs: dict[str, _Provenance]) -> _Provenance:
    """A layer continues a stack only if all of its calls do."""
    inputs = [_trace_call_input(call, outputs) for call in layer.calls] or [_UNKNOWN]
    producer = inputs[0].producer if all(other.producer is inputs[0].producer for other in inputs) else None
    return _Provenance(producer, reduce(or_, (other.dependency_bits for other in inputs)))


def _trace_call_input(call: Call, outputs: dict[str, _Provenance]) -> _Provenance:
    """A layer does not continue a stack if its state or its mask depends on a layer of that stack."""
    first, *others = [_resolve_provenance(reference, outputs) for reference in call.inputs] or [_UNKNOWN]
    others += [_resolve_provenance(reference, outputs) for reference in calls.iter_layer_outputs(dict(call.arguments))]
    argument_dependency_bits = reduce(or_, (other.dependency_bits for other in others), 0)
    return _Provenance(
        None if first.producer and argument_dependency_bits & first.producer.stack_bits else first.producer,
        first.dependency_bits | argument_dependency_bits,
    )


def _resolve_provenance(reference: LayerOutput, outputs: dict[str, _Provenance]) -> _Provenance:
    provenance = outputs.get(reference.layer_name, _UNKNOWN)
    return _Provenance(None, provenance.dependency_bits) if reference.output_index else provenance


def _is_identity(node: LayerNode) -> bool:
    if node.class_name == "TimeDistributed":
        return _is_identity(node.sublayers["layer"])
    is_linear = (
        node.class_name == "Activation" and activations.resolve_function(node.config.get("activation"), ()) == "linear"
    )
    return is_linear or node.class_name in _IDENTITY_CLASSES


def _is_time_major(node: LayerNode) -> bool:
    return bool(recurrent.get_layer_config(node).get("time_major"))


def _get_kind(node: LayerNode) -> Kind:
    return recurrent.get_cell_kind(recurrent.get_cell_nodes(node)[0])


def _must_have_tensors(use: _RecurrentUse, root: LayerNode) -> bool:
    """A custom layer may contain a built-in layer's configuration and store the tensors under any path."""
    is_builtin = all(cell.class_name in roles.CELL_CLASSES for cell in recurrent.get_cell_nodes(use.node))
    return is_builtin and (use.model is not None or use.node is root)


def _iter_excluded_layers(node: LayerNode, included_names: set[str]) -> Iterator[str]:
    if node.class_name in MODEL_CLASSES and node.outputs:
        call_counts = Counter(layer.name for layer in node.layers for _ in layer.calls)
        yield from (
            f"{name} (called {call_counts[name]} times)"
            for name in call_counts
            if name in included_names and call_counts[name] > 1
        )
        for layer in node.layers:
            yield from _iter_excluded_layers(layer, included_names)
    elif node.class_name != "InputLayer" and node.name not in included_names and not _is_identity(node):
        yield f"{node.name} ({node.class_name})"


def _parse_stack(stack: list[_RecurrentUse]) -> ParsedLayers:
    parsed_uses = [parse_called_layer(use.node, use.model, use.context) for use in stack]
    assumptions = {key: value for parsed in parsed_uses for key, value in parsed.assumed.items()}
    return parsed_uses[0]._replace(
        layers=[layer for parsed in parsed_uses for layer in parsed.layers], assumed=assumptions
    )
