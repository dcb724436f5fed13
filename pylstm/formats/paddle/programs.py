"""A Paddle program as a list of operators, from a protobuf (fluid and Paddle 2) or from JSON (Paddle 3)."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pylstm.errors import FormatError
from pylstm.formats.common.byte_ranges import ByteRange
from pylstm.formats.containers.protobuf import Message

_TENSOR_VARIABLE_TYPE = 7  # feeds, fetches and readers are persistable too, but are not saved
_JSON_SLOTS = {"rnn": ("Input", "PreState", "WeightList")}


class Variable(NamedTuple):
    name: str
    op: Op | None = None  # the last writer, since names can be reused
    slot: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    type: str
    inputs: dict[str, list[Variable]]
    attrs: dict[str, Any]

    def get_input(self, slot: str) -> Variable | None:
        return next(iter(self.inputs.get(slot, ())), None)


class Program(NamedTuple):
    ops: list[Op]
    parameter_names: list[str]  # the variables that have a record among the parameters


def read_program(file: ByteRange) -> Program:
    data = file.read_metadata()
    program = _parse_json(json.loads(data), file) if data.startswith(b"{") else _parse_protobuf(Message(data), file)
    if not program.ops:
        raise FormatError("The file is truncated or corrupt: the Paddle program has no operators.")
    return program


def _parse_protobuf(message: Message, file: ByteRange) -> Program:
    ops, parameter_names = [], set()
    latest: dict[str, Variable] = {}
    for block in message.get_messages(1):
        parameter_names |= {
            v.get_string(1)
            for v in block.get_messages(3)
            if v.get_integer(3) and v.get_message(2).get_integer(1) == _TENSOR_VARIABLE_TYPE
        }
        for item in block.get_messages(4):
            file.limiter.count_steps()
            inputs = {
                s.get_string(1): [latest.get(name, Variable(name)) for name in s.get_strings(2)]
                for s in item.get_messages(1)
            }
            ops.append(
                op := Op(
                    item.get_string(3), inputs, {a.get_string(1): _parse_attribute(a) for a in item.get_messages(4)}
                )
            )
            latest |= {
                name: Variable(name, op, s.get_string(1)) for s in item.get_messages(2) for name in s.get_strings(2)
            }
    return Program(ops, sorted(parameter_names))


def _parse_attribute(attribute: Message) -> Any:
    """Parse an integer, float, string, integer list or boolean attribute. Other types give None."""
    readers = {
        0: Message.get_integer,
        1: Message.get_float,
        2: Message.get_string,
        3: Message.get_integers,
        6: Message.get_integer,
    }
    attribute_type = attribute.get_integer(2)
    return (
        readers[attribute_type](attribute, 10 if attribute_type == 6 else 3 + attribute_type)
        if attribute_type in readers
        else None
    )


def _parse_json(document: Any, file: ByteRange) -> Program:
    """In JSON, operators take numbered values by position, and `combine` makes a list of values."""
    ops, parameter_names = [], set()
    values: dict[int, list[Variable]] = {}
    for item in _iterate_json_ops(document["program"]):
        file.limiter.count_steps()
        if item["#"] == "p":
            values[item["O"]["%"]] = [Variable(name := item["A"][3])]
            parameter_names |= set() if name.endswith("__non_persistable") else {name}
            continue
        op_type, operands = item["#"].partition(".")[2].rstrip("_"), [values.get(value["%"], []) for value in item["I"]]
        attrs = {attribute["N"]: _parse_json_attribute(attribute["AT"]) for attribute in item.get("A", ())}
        attrs["dropout_implementation"] = attrs.get("mode")
        ops.append(op := Op(op_type, dict(zip(_JSON_SLOTS.get(op_type, "X"), operands, strict=False)), attrs))
        for k, value in enumerate(item["O"]):
            outputs = [Variable(f"%{value['%']}", op, "Out" * (k == 0))]
            values[value["%"]] = [operand[0] for operand in operands if operand] if op_type == "combine" else outputs
    return Program(ops, sorted(parameter_names))


def _iterate_json_ops(parent: Any) -> Iterator[Any]:
    for block in (block for region in parent.get("regions", ()) for block in region["blocks"]):
        for item in block["ops"]:
            yield item
            yield from _iterate_json_ops(item)


def _parse_json_attribute(attribute: Any) -> Any:
    value = attribute.get("D")
    return [_parse_json_attribute(item) for item in value] if attribute["#"] == "0.a_array" else value
