"""Inlines a model's functions, so that each call has its own nodes."""

from __future__ import annotations

from onnx import FunctionProto, ModelProto, inliner

from pylstm.formats.onnx.traversal import iterate_nodes


def inline_functions(model: ModelProto) -> ModelProto:
    """Return the model with its functions inlined, or unchanged if inlining would change its meaning.

    onnx's inliner loses the default values of attributes, so they are first written into each call.
    """
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    for caller in (None, *model.functions):
        for call in iterate_nodes((caller or model.graph).node):
            if not (function := functions.get((call.domain, call.op_type, call.overload))):
                continue
            call_attributes = {attribute.name: attribute for attribute in call.attribute}
            for default in function.attribute_proto:
                if default.name not in call_attributes:
                    call.attribute.append(default)
                elif caller and _may_be_absent(call_attributes[default.name].ref_attr_name, caller):
                    return model  # whether the default applies then differs from call to call
    return inliner.inline_local_functions(model)


def _may_be_absent(reference: str, function: FunctionProto) -> bool:
    return bool(reference) and all(default.name != reference for default in function.attribute_proto)
