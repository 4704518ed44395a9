"""Declares protobuf messages at import.

Code made by `protoc` refuses runtimes older than itself, so the schema is spelled out in Python instead.
It lives in the protobuf package `tfd`, because a process can define the `tensorflow` names only once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.internal import builder

_PACKAGE = "tfd"


def field(kind: str, name: str, number: int, *, repeated: bool = False) -> FieldDescriptorProto:
    """`[repeated] kind name = number;` where `kind` is a scalar type or one of our messages."""
    label = FieldDescriptorProto.LABEL_REPEATED if repeated else FieldDescriptorProto.LABEL_OPTIONAL
    result = FieldDescriptorProto(name=name, number=number, label=label)
    if kind.islower():
        result.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        result.type = FieldDescriptorProto.TYPE_MESSAGE
        result.type_name = f".{_PACKAGE}.{kind}"
    return result


def message(name: str, *fields: FieldDescriptorProto, oneof: str | None = None) -> DescriptorProto:
    """`message name { fields }`, with all the fields inside one `oneof` if that is named."""
    result = DescriptorProto(name=name, field=fields)
    if oneof is not None:
        result.oneof_decl.add(name=oneof)
        for member in result.field:
            member.oneof_index = 0
    return result


def map_message(name: str, value_kind: str, field_name: str) -> DescriptorProto:
    """`message name { map<string, value_kind> field_name = 1; }`"""
    entry_name = field_name.title().replace("_", "") + "Entry"
    entry = message(entry_name, field("string", "key", 1), field(value_kind, "value", 2))
    entry.options.map_entry = True
    result = message(name, field(f"{name}.{entry_name}", field_name, 1, repeated=True))
    result.nested_type.append(entry)
    return result


def define(
    namespace: dict[str, Any], name: str, messages: Sequence[DescriptorProto], imports: Sequence[str] = ()
) -> None:
    """Register the proto3 file `name`, and put `DESCRIPTOR` and its classes into a module's `namespace`."""
    file = FileDescriptorProto(
        name=name, package=_PACKAGE, syntax="proto3", dependency=imports, message_type=messages
    )
    pool: Any = descriptor_pool.Default()
    descriptor = namespace["DESCRIPTOR"] = pool.AddSerializedFile(file.SerializeToString())
    builder.BuildMessageAndEnumDescriptors(descriptor, namespace)
    builder.BuildTopDescriptorsAndMessages(descriptor, namespace["__name__"], namespace)
