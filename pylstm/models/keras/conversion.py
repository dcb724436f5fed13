"""Calls a Keras model's layers on symbolic tensors, which builds its graph. Masks travel with the tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from pylstm.errors import FormatError
from pylstm.formats.keras import recurrent
from pylstm.formats.keras.calls import LayerOutput
from pylstm.formats.keras.tree import MODEL_CLASSES, LayerNode
from pylstm.models.builder import GraphBuilder, Tensor, mark_token_inputs
from pylstm.models.graph import Graph, InputSpec, LayerSummary
from pylstm.models.keras import versions
from pylstm.models.keras.attention import ATTENTION_LAYERS
from pylstm.models.keras.connectivity import Connectivity, flatten_structure, map_structure
from pylstm.models.keras.inputs import get_structure_names, parse_input_specs
from pylstm.models.keras.layer_call import ConversionContext, LayerCall, get_policy_dtype
from pylstm.models.keras.layers import MASK_PRESERVING_LAYERS, OTHER_LAYERS, Converter
from pylstm.models.keras.merging import MERGING_LAYERS
from pylstm.models.keras.normalization import NORMALIZATION_LAYERS
from pylstm.models.keras.recurrent import convert_recurrent_layer
from pylstm.models.keras.tensor_ops import find_op_converter
from pylstm.models.keras.text import convert_text_vectorization
from pylstm.models.operations.elementwise import Activation
from pylstm.models.operations.linear import Dense
from pylstm.models.time_distributed import TimeDistributed

_IDENTITY_CLASSES = "Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout".split()
_IDENTITY_CLASSES += ["GaussianNoise", "ActivityRegularization", "Identity"]
_MASK_PRESERVING_CLASSES = {*_IDENTITY_CLASSES, *MASK_PRESERVING_LAYERS, *NORMALIZATION_LAYERS}
_MASK_DROPPING_CLASSES_IN_KERAS_2 = {"Normalization", "Rescaling", "Identity"}


def convert_model(model: LayerNode, carry_masks: bool | None) -> Graph:
    builder = GraphBuilder(parse_input_specs(model), _get_model_dtype(model))
    tracer = _Tracer(ConversionContext(builder, carry_masks))
    edges = tracer.call_layer(model, [_Edge(x, x.producer) for x in builder.inputs], {})
    if model.class_name == "Sequential":
        names, fields = [edge.source for edge in edges], dict[str, Any]()
    else:
        connectivity = Connectivity(model)
        names, fields = get_structure_names(connectivity.output_structure), _get_structure_fields(connectivity)
    summaries = {"layers": tuple(tracer.summaries), "inbound_names": tuple(tracer.inbound_names)}
    graph = builder.build_graph(
        {name: edge.tensor for name, edge in zip(names, edges, strict=True)}, **fields, **summaries
    )
    if unused := [spec.name for spec in graph.inputs if spec.dtype == "string" and not spec.vectorizer]:
        raise FormatError(f"Input {unused[0]!r} has dtype string, but no TextVectorization reads it.")
    return mark_token_inputs(graph)


def _get_model_dtype(model: LayerNode) -> str:
    """A layer casts a float64 input to its own policy, but a tensor operation does not."""
    layers = list(model.iter_descendants())
    has_operations = any(map(find_op_converter, layers))
    policies = {get_policy_dtype(layer) for layer in layers if has_operations or layer.class_name != "InputLayer"}
    return "float64" if "float64" in policies else "float32"


def _get_structure_fields(connectivity: Connectivity) -> dict[str, Any]:
    inputs, outputs = connectivity.input_structure, connectivity.output_structure
    indices = {reference: index for index, reference in enumerate(flatten_structure(outputs))}
    structure = map_structure(indices.__getitem__, LayerOutput, outputs)
    return {
        "output_structure": structure[0] if isinstance(structure, list) and len(structure) == 1 else structure,
        "requires_input_names": isinstance(inputs, dict) and list(inputs) != sorted(inputs),
    }


class _Edge(NamedTuple):
    tensor: Tensor
    source: str  # the name of the layer that returned the tensor, which may be one that passed it through


class _Tracer:
    def __init__(self, context: ConversionContext) -> None:
        self._context = context
        self.summaries: list[LayerSummary] = []
        self.inbound_names: list[tuple[str, ...]] = []

    def call_layer(self, layer: LayerNode, first_argument: Any, arguments: dict[str, Any]) -> list[_Edge]:
        """The arguments have an `_Edge` for each tensor."""
        self._context.count_call()
        tensors, tensor_arguments = map_structure(lambda edge: edge.tensor, _Edge, [first_argument, arguments])
        call = LayerCall(layer, tensors, tensor_arguments, self._context)
        if layer.class_name in MODEL_CLASSES:
            return self._call_model(call, flatten_structure(first_argument))
        edges = [item for item in flatten_structure([first_argument, arguments]) if isinstance(item, _Edge)]
        if layer.class_name != "TextVectorization" and any(self._is_text(edge.tensor) for edge in edges):
            call.fail("is called on strings")
        outputs = _convert_call(call)
        if not outputs[0].is_boolean:  # the operations that compute masks are not listed
            shapes = [output.shape for output in outputs]
            self.summaries.append(LayerSummary(layer.name, layer.class_name, shapes if shapes[1:] else shapes[0]))
            self.inbound_names.append(tuple(dict.fromkeys(name for x, name in edges if not x.is_boolean)))
        return [_Edge(output, layer.name) for output in outputs]

    def _is_text(self, tensor: Tensor) -> bool:
        builder = self._context.builder
        return tensor in builder.inputs and builder.input_specs[tensor.value].dtype == "string"

    def _call_model(self, call: LayerCall, inputs: list[_Edge]) -> list[_Edge]:
        model = call.layer
        for x, mask in zip(call.get_inputs(), flatten_structure(call.get_mask_argument()), strict=False):
            x.mask = mask or x.mask
        call.ignore_options()
        call.check_all_read()
        if model.class_name != "Sequential":
            return self._call_functional(call, inputs)
        for layer in model.layers:
            if layer.class_name != "InputLayer" and len(inputs := self.call_layer(layer, inputs, {})) > 1:
                raise FormatError(f"Layer {layer.name!r} has {len(inputs)} outputs, but is in a Sequential model.")
        return inputs

    def _call_functional(self, call: LayerCall, inputs: list[_Edge]) -> list[_Edge]:
        connectivity = Connectivity(call.layer)
        references = flatten_structure(connectivity.input_structure)
        if len(references) != len(inputs):
            call.fail(f"is called with {len(inputs)} inputs instead of {len(references)}")
        results = {connectivity.resolve_call(item): [x] for item, x in zip(references, inputs, strict=True)}

        def get_edge(reference: LayerOutput) -> _Edge:
            outputs = results.get(connectivity.resolve_call(reference), [])
            if not 0 <= reference.output_index < len(outputs):
                raise FormatError(f"Layer {reference.layer_name!r} has no output {reference.output_index}.")
            return outputs[reference.output_index]

        for name, call_index in connectivity.sort_calls():
            layer = connectivity.layers[name]
            _, arguments, first_argument = layer.calls[call_index]
            first_argument, arguments = map_structure(get_edge, LayerOutput, [first_argument, dict(arguments)])
            results[name, call_index] = self.call_layer(layer, first_argument, arguments)
        return list(map(get_edge, flatten_structure(connectivity.output_structure)))


def _convert_call(call: LayerCall) -> list[Tensor]:
    op_converter = find_op_converter(call.layer)
    outputs = flatten_structure((op_converter or _get_layer_converter(call))(call))
    call.check_all_read()
    if op_converter or call.layer.class_name not in _MASK_PRESERVING_CLASSES:
        return outputs
    return [_propagate_mask(call, outputs[0])]


def _get_layer_converter(call: LayerCall) -> Converter:
    layer = call.layer
    if recurrent.is_recurrent(layer):
        return convert_recurrent_layer
    if layer.class_name in _LAYER_CONVERTERS:
        return _LAYER_CONVERTERS[layer.class_name]
    if isinstance(function := layer.config.get("function"), str) and layer.class_name != "Lambda":
        call.fail(f"calls tf.{function}")
    raise FormatError(f"Layer {layer.name!r} has the class {layer.class_name!r}, which pylstm does not run.")


def _propagate_mask(call: LayerCall, y: Tensor) -> Tensor:
    """A layer that returns its input returns the same tensor, whose mask a later layer may clear."""
    if call.layer.class_name in _MASK_DROPPING_CLASSES_IN_KERAS_2 and call.version < versions.KERAS_3:
        return replace(y, mask=None)
    y.mask = y.mask or call.get_propagated_mask()
    return y


def _convert_identity(call: LayerCall) -> Tensor:
    call.ignore_options()
    return call.x


def _convert_time_distributed(call: LayerCall) -> Tensor:
    call.get_option("layer")
    if len(call.shape) < 2:
        call.fail(f"is called on samples of {call.shape}")
    builder = GraphBuilder([InputSpec(call.name, call.shape[1:])], call.builder.dtype)
    (step,), inner_layer = builder.inputs, call.layer.sublayers["layer"]
    if any(layer.config.get("stateful") for layer in inner_layer.iter_descendants()):
        call.fail(f"contains the stateful layer {inner_layer.name!r}")
    if mask := call.get_input_mask():  # a placeholder, which is an error if a layer reads it
        error = call.describe_unsupported(f"passes a mask to the layer {inner_layer.name!r}")
        step.mask = mask = Tensor(-1, step.shape[:-1], mask.producer, is_boolean=True, error=error)
    tracer = _Tracer(replace(call.context, builder=builder))
    (y, _), *others = tracer.call_layer(inner_layer, _Edge(step, call.name), {})
    if others or (y.mask and not y.mask.error):
        call.fail(f"contains the layer {inner_layer.name!r}, which outputs several tensors or a mask")
    graph = builder.build_graph({"y": y})
    operations = [node.operation for node in graph.nodes]
    is_chain = [node.inputs for node in graph.nodes] == [(0,), *(node.outputs for node in graph.nodes)][:-1]
    if not (is_chain and all(isinstance(operation, Dense | Activation) for operation in operations)):
        operations = [
            TimeDistributed(call.name, graph)
        ]  # a Dense or an Activation handles each step separately as it is
    y = call.x
    for operation in operations:
        y = call.apply_operation(operation, y)
    return replace(y, mask=call.get_carried_mask())


_LAYER_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_IDENTITY_CLASSES, _convert_identity),
    **MASK_PRESERVING_LAYERS,
    **NORMALIZATION_LAYERS,
    **OTHER_LAYERS,
    **MERGING_LAYERS,
    **ATTENTION_LAYERS,
    "TextVectorization": convert_text_vectorization,
    "TimeDistributed": _convert_time_distributed,
}
