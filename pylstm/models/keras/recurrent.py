"""The converter for recurrent layers."""

from __future__ import annotations

from dataclasses import replace

from pylstm.cell import Layer, check_layer_stack
from pylstm.errors import Error, FormatError
from pylstm.formats.common.entries import RequiredOption
from pylstm.formats.keras import recurrent
from pylstm.formats.keras.tree import LayerNode
from pylstm.models.builder import Tensor
from pylstm.models.keras import versions
from pylstm.models.keras.connectivity import flatten_structure
from pylstm.models.keras.layer_call import LayerCall
from pylstm.models.operations.recurrence import Recurrence


def convert_recurrent_layer(call: LayerCall) -> list[Tensor]:
    call.ignore_options()  # `recurrent.parse_layers` validates them
    config, builder, weights = recurrent.get_layer_config(call.layer), call.builder, call.context.weights
    if config.get("time_major"):
        call.fail("has time_major=True")
    if call.layer not in weights:
        weights[call.layer] = _parse_layers(call.layer)
    x, *state = call.get_inputs()  # Keras 2 lists the state after the input
    state += flatten_structure(call.get_argument("initial_state", 2, []))
    operation = Recurrence(
        call.name,
        weights[call.layer],
        returns_sequences=bool(config.get("return_sequences")),
        is_stateful=bool(config.get("stateful")),
        takes_state=bool(state),
        returns_state=bool(config.get("return_state")),
    )
    _check_initial_state(call, operation, state)
    # Keras 3 passes an input's own mask only to a layer that is called with a single tensor argument.
    mask = call.get_mask_argument() if state and call.version >= versions.KERAS_3 else call.get_input_mask()
    if mask:
        operation = replace(operation, is_masked=True, zeroes_masked_steps=_zeroes_masked_steps(call, operation))
    y, *final_state = builder.add_node(
        operation, builder.to_real(x), *filter(None, [mask]), *map(builder.to_real, state)
    )
    outputs = [y]
    if call.layer.config.get("merge_mode", "concat") is None:
        width = operation.layers[0].cells[0].output_size
        outputs = [
            builder.add_slice(call.name, y, len(y.shape), item) for item in ((0, width, None), (width, None, None))
        ]
    output_mask = call.get_carried_mask() if operation.returns_sequences else None
    return [*(replace(output, mask=output_mask) for output in outputs), *final_state]


def _parse_layers(layer: LayerNode) -> tuple[Layer, ...]:
    try:
        parsed = recurrent.parse_layers(layer)
        check_layer_stack(parsed.layers)
    except Error as error:
        raise FormatError(f"Layer {layer.name!r} cannot be read. {error}") from None
    if unknown := [key for key, value in parsed.assumed.items() if isinstance(value, RequiredOption)]:
        raise FormatError(f"Layer {layer.name!r} has a value of {unknown[0]} that pylstm's cells do not implement.")
    return tuple(parsed.layers)


def _check_initial_state(call: LayerCall, operation: Recurrence, state: list[Tensor]) -> None:
    if not all(isinstance(tensor, Tensor) for tensor in state):
        call.fail("is called with a constant initial_state")
    if state and operation.is_stateful:
        call.fail("is stateful, and is also called with an initial_state")
    if operation.is_stateful and call.layer in call.context.stateful_layers:
        call.fail("is stateful, and is called more than once")
    call.context.stateful_layers.add(call.layer)
    if len(state) not in (0, len(operation.state_shapes)):
        call.fail(f"is called with {len(state)} state tensors instead of {len(operation.state_shapes)}")


def _zeroes_masked_steps(call: LayerCall, operation: Recurrence) -> bool:
    config = recurrent.get_layer_config(call.layer)
    top, returns_sequences = operation.layers[-1], operation.returns_sequences
    # TensorFlow's own copy of Keras, which alone records time_major, had this behavior earlier.
    is_recent = call.version >= versions.BIDIRECTIONAL_ZEROES_MASKED_STEPS or "time_major" in config
    zeroes = returns_sequences and is_recent if top.bidirectional else bool(config.get("zero_output_for_mask"))
    if zeroes and returns_sequences and config.get("unroll") and top.cells[-1].reverse:
        call.fail("runs backwards with unroll=True and a mask, where Keras's backends disagree")
    return zeroes
