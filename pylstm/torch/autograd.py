"""Calls that need gradients, on any device: one `torch.autograd.Function` for each layer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pylstm.kind import Kind
from pylstm.torch import private_api
from pylstm.torch.bypass import call_torch
from pylstm.torch.call import Architecture, BatchShape, Call
from pylstm.torch.tensors import UnsupportedCall


class LayerPasses(Protocol):
    """A device's two passes. x is time-major or packed, and None stands for zeros in a state or a gradient."""

    def forward(
        self, call: LayerCall, x: Tensor, state: Sequence[Any], weights: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return `(y, *state)`, and the tape. No result may be a view, or share memory with the tape."""

    def backward(
        self,
        call: LayerCall,
        x: Tensor,
        weights: Sequence[Tensor],
        tape: Sequence[Tensor],
        dy: Tensor | None,
        dstate: Sequence[Any],
        is_needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """Return the gradients of `(x, *state, *weights)`. Raises `UnsupportedCall` unless dy and dstate are plain."""


class LayerCall(NamedTuple):
    """The arguments of `LayerFunction` that are not differentiable."""

    passes: LayerPasses
    architecture: Architecture
    batch: BatchShape
    layout: Any  # the location of each sequence's rows, in the form that `passes` takes
    state_axes: tuple[int, ...]  # the shape of a part of the layer's state, without its last axis
    batch_sizes: Tensor | None


def run_differentiable(
    call: Call, architecture: Architecture, batch: BatchShape, layout: Any, passes: Sequence[LayerPasses]
) -> Any:
    """The operator's result, for a call that has been checked."""
    state, count = call.get_state_parts(), architecture.direction_count
    state_axes = (batch.sequence_count,) if call.is_cell else (count, batch.sequence_count)
    x = _copy_unless_saved(call.x.transpose(0, 1) if call.batch_first else call.x, call.weights[0])
    final_states = []
    for index, weights in enumerate(architecture.split_by_layer(call.weights)):
        if index and call.dropout:
            x = torch.dropout(x, call.dropout, True)
        initial = state
        if state[0] is not None:
            if architecture.layer_count > 1:
                initial = [part[index * count : (index + 1) * count] for part in state]
            initial = [_copy_unless_saved(part, weights[1]) for part in initial]
        layer_call = LayerCall(passes[index], architecture, batch, layout, state_axes, call.batch_sizes)
        x, *final = LayerFunction.apply(layer_call, x, *initial, *weights)
        final_states.append(final)
    if call.is_cell:
        return tuple(final) if len(final) > 1 else final[0]
    if len(final_states) > 1:
        final = [torch.cat(parts) for parts in zip(*final_states, strict=True)]
    return x.transpose(0, 1) if call.batch_first else x, *final


def _copy_unless_saved(operand: Tensor, matrix: Tensor) -> Tensor:
    """torch saves a product's operand only for the matrix's gradient, and as a copy unless it is contiguous.

    Otherwise the caller may modify the operand in place before the backward pass, so `LayerFunction` needs a copy.
    """
    is_saved = matrix.requires_grad and operand.is_contiguous()
    return operand if is_saved else operand.clone(memory_format=torch.contiguous_format)


class LayerFunction(torch.autograd.Function):
    """`apply(call, x, *state, *weights)` returns `y, *state`.

    The tape is saved with the inputs. So torch frees it after the backward pass, and checkpointing can drop it.
    """

    @staticmethod
    def forward(ctx: Any, call: LayerCall, x: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        part_count = len(call.architecture.state_sizes)
        state, weights = inputs[:part_count], inputs[part_count:]
        outputs, tape = call.passes.forward(call, x, state, weights)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *state, *_alias_weights(ctx, weights), *tape)
        return tuple(outputs)

    @staticmethod
    @private_api.exclude_from_dynamo
    def backward(ctx: Any, *doutputs: Any) -> tuple[Tensor | None, ...]:
        is_needed, saved, first_weight = _find_needed_gradients(ctx, len(doutputs)), ctx.saved_tensors, len(doutputs)
        inputs, tape = saved[: len(is_needed)], saved[len(is_needed) :]
        dy, *dstate = (None if each is None or private_api.is_zero_tensor(each) else each for each in doutputs)
        if not (torch.is_grad_enabled() or private_api.is_tracing()):
            try:
                call, weights = ctx.call, inputs[first_weight:]
                return None, *call.passes.backward(call, inputs[0], weights, tape, dy, dstate, is_needed)
            except UnsupportedCall:  # a gradient is not a plain tensor, as with `is_grads_batched`
                pass
        return None, *_differentiate_with_torch(ctx, inputs, is_needed, (dy, *dstate))


def _alias_weights(ctx: Any, weights: Sequence[Tensor]) -> list[Tensor]:
    """What to save for each weight. An alias of a leaf keeps its memory if `.data` is assigned between the passes.

    Modifying a weight in place raises torch's error if the backward pass reads it. The other weights are saved with a
    version counter of their own, and only `_differentiate_with_torch` checks the original one.
    """
    call: LayerCall = ctx.call
    needs_dx, needs_dh = ctx.needs_input_grad[1:3]
    is_read = [needs_dx, needs_dh or call.batch.step_count > 1, *[False, False] * call.architecture.has_bias, True]
    count = len(weights) // call.architecture.direction_count
    aliases, ctx.unread_weights = [], []
    for index, weight in enumerate(weights):
        if not weight.is_leaf:
            aliases.append(weight)
        elif is_read[index % count]:
            aliases.append(weight.detach())
        else:
            aliases.append(weight.data)
            ctx.unread_weights.append((weight, private_api.get_version(weight)))
    return aliases


def _find_needed_gradients(ctx: Any, first_weight: int) -> list[bool]:
    """For each input. `torch.autograd.grad` may ask for the gradient of x alone, even of a trainable model."""
    is_needed = list(ctx.needs_input_grad[1:])
    edges = ctx.next_functions[first_weight - len(is_needed) :]
    if any(private_api.is_gradient_requested(node) for node, _ in edges):
        return is_needed
    return is_needed[:first_weight] + [False] * len(edges)


def _differentiate_with_torch(
    ctx: Any, inputs: Sequence[Any], is_needed: list[bool], doutputs: Sequence[Any]
) -> list[Tensor | None]:
    """Run the layer again in torch's operators, whose gradients can be differentiated, batched and traced."""
    if any(private_api.get_version(weight) != version for weight, version in ctx.unread_weights):
        raise RuntimeError("A weight needed for gradient computation has been modified by an inplace operation.")
    create_graph, first_weight = torch.is_grad_enabled(), len(doutputs)
    edges = ctx.next_functions[first_weight - len(inputs) :]
    with torch.enable_grad():
        # Views, since one input may have been computed from another, and that path must not count here.
        sources = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs[:first_weight]]
        sources += [_attach_weight(saved, node) for saved, (node, _) in zip(inputs[first_weight:], edges, strict=True)]
        outputs = _run_torch_layer(ctx.call, sources[0], sources[1:first_weight], sources[first_weight:])
        pairs = [(y.reshape(dy.shape), dy) for y, dy in zip(outputs, doutputs, strict=True) if dy is not None]
    targets: list[Any] = [source for source, needed in zip(sources, is_needed, strict=True) if needed]
    if not pairs or not targets:
        return [None] * len(inputs)
    ys, dys = zip(*pairs, strict=True)
    gradients = iter(torch.autograd.grad(ys, targets, dys, create_graph=create_graph, allow_unused=True))
    return [next(gradients) if needed else None for needed in is_needed]


def _attach_weight(saved: Tensor, node: Any) -> Tensor:
    """A new tensor with the saved values, whose gradient flows to the weight."""
    if not hasattr(node, "variable"):  # not a leaf that requires a gradient
        return saved.view_as(saved)
    attached = node.variable.to(saved, copy=True)
    attached.detach().copy_(saved.detach())
    return attached


def _run_torch_layer(call: LayerCall, x: Any, state: Sequence[Any], weights: Sequence[Any]) -> Sequence[Tensor]:
    architecture, B = call.architecture, call.batch.sequence_count
    D = architecture.direction_count
    parts = [
        x.new_zeros(D, B, size) if part is None else part.reshape(D, B, size)
        for part, size in zip(state, architecture.state_sizes, strict=True)
    ]
    operator, hx = (torch.lstm, parts) if architecture.kind is Kind.LSTM else (torch.gru, parts[0])
    arguments = hx, weights, architecture.has_bias, 1, 0.0, True, D == 2
    with torch.backends.cudnn.flags(enabled=False) if x.is_cuda else nullcontext():  # cuDNN has no second derivative
        if call.batch_sizes is None:
            return call_torch(operator, x.reshape(-1, B, x.shape[-1]), *arguments, False)
        return call_torch(operator, x, call.batch_sizes, *arguments)
