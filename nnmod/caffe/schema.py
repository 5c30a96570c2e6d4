"""Caffe's protobuf message classes, built at run time so that no protobuf compiler is needed."""

import enum
import functools
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from optim.extras import require

from .fields import ENUMS, FORK_MESSAGES, MESSAGES

type Scalar = bool | int | float | str
type Members = Mapping[str, MemberDefault]
type MemberDefault = Scalar | enum.Enum | type[Scalar | Filler] | Members | list[Members]

_SCALAR_TYPES = {bool: "bool", int: "int32", float: "float", str: "string"}
_FIELD_PATTERN = re.compile(r"(?:(\d+):)?(\w+):(\w+)(\[\w*\])?(?:=(.*))?")
_FIRST_EXTENSION_NUMBER = 10_000
# All that is read from a layer of a weights file. Forks give the other numbers different meanings.
_STORED_LAYER_FIELDS = ("name", "type", "top", "blobs", "layer")


class Filler:
    """In the `fields` of `register`, it declares a filler, such as `weight_filler { ... }`."""


class Extension(NamedTuple):
    """A field that `register` adds. It has a `type_name`, `enum_labels`, or else `members`."""

    name: str
    type_name: str = ""
    repetition: str = ""
    default: str = ""
    enum_labels: tuple[str, ...] = ()
    members: tuple[Extension, ...] = ()


# The fields that `register` added to the Layer message, in the order of registration.
layer_extensions: list[Extension] = []


class Message(Protocol):
    """A protobuf message. Its fields, listed in `fields.MESSAGES`, are dynamic attributes."""

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object, /) -> None: ...
    def HasField(self, name: str, /) -> bool: ...


class _Field(NamedTuple):
    number: int  # 0 for a field that is only read from text
    name: str
    type_name: str
    repetition: str = ""  # "", "[]" or "[packed]"
    default: str = ""


type _Messages = dict[str, dict[str, _Field]]
type _Enums = dict[str, dict[str, int]]


def import_protobuf(submodule: str) -> ModuleType:
    return require(f"google.protobuf.{submodule}", extra="caffe")


def create_message(message_type: str, /, raw: bool = False, **fields: object) -> Message:
    """A message of a type such as "Net", "Solver", "BlobProto" or "Datum".

    With `raw`, a blob's values are a bytes field. Its wire format equals that of packed numbers,
    and NumPy reads it without creating one Python object per element. A layer has no options then.
    """
    extensions = () if raw else tuple(layer_extensions)
    descriptor = _build_pool(raw, extensions).FindMessageTypeByName(f"caffe.{message_type}")
    return import_protobuf("message_factory").GetMessageClass(descriptor)(**fields)


def is_train_phase(spec: Message, default: bool | None = None) -> bool | None:
    """Whether a layer's own `phase`, which overrides the net's, is TRAIN; `default` if unset."""
    return get_enum_name(spec, "phase") == "TRAIN" if spec.HasField("phase") else default


def get_enum_name(message: Message, field: str) -> str:
    """The name of an enum field's value."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return values[getattr(message, field)].name


def get_optional(message: Message, field: str, default: object = None) -> Any:
    """The value of `field` if it is set explicitly, and `default` otherwise."""
    return getattr(message, field) if message.HasField(field) else default


def get_v1_type_names() -> list[str]:
    return list(_collect_enums()["LayerType"])


def extend_layer_message(fields: Members) -> None:
    """Add `fields` to the syntax of a layer. After an error, nothing has changed."""
    extensions = [_create_extension(name, default, name) for name, default in fields.items()]
    _collect_types(False, (*layer_extensions, *extensions))  # raises if a field is Caffe's own
    layer_extensions.extend(extensions)


def _create_extension(name: str, default: object, path: str) -> Extension:
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise ValueError(f"fields: {path!r} is not a valid field name")
    match default:
        case Mapping():
            members = (_create_extension(*item, f"{path}.{item[0]}") for item in default.items())
            return Extension(name, members=tuple(members))
        case [Mapping() as element]:
            return _create_extension(name, element, path)._replace(repetition="[]")
        case enum.Enum():
            return Extension(name, default=default.name, enum_labels=(*type(default).__members__,))
        case type() if default is Filler:
            return Extension(name, "Filler")
        case type() if default in _SCALAR_TYPES:
            return Extension(name, _SCALAR_TYPES[default], "[]")
        case _ if type(default) in _SCALAR_TYPES:
            text = str(default).lower() if isinstance(default, bool) else str(default)
            return Extension(name, _SCALAR_TYPES[type(default)], default=text)
    raise TypeError(
        f"{path} must be a bool, int, float or str, one of those types, a member of an Enum, "
        f"caffe.Filler, a dict, or a list of one dict; got {default!r}"
    )


def _split_entries(table: str) -> Iterator[list[str]]:
    """The words of each entry of a table in `fields`. Indented lines continue an entry."""
    return map(str.split, re.split(r"\n(?! )", table.strip()))


def _parse_field(text: str) -> _Field:
    number, *parts = _FIELD_PATTERN.findall(text)[0]
    return _Field(int(number or 0), *parts)


def _collect_enums() -> _Enums:
    return {
        name: {label: int(number) for label, number in (value.split("=") for value in values)}
        for name, *values in _split_entries(ENUMS)
    }


def _apply_extension(messages: _Messages, enums: _Enums, owner: str, extension: Extension) -> None:
    """A message gains members. Another field replaces one of a fork or of an earlier extension."""
    name = extension.name
    existing = messages[owner].get(name)
    is_message = not (extension.type_name or extension.enum_labels)
    if is_message and existing and existing.type_name in messages:
        type_name = existing.type_name
    elif existing and existing.number:
        raise ValueError(f"Caffe's {owner} message already has a field {name}")
    else:
        type_name = extension.type_name or f"Extension{len(messages) + len(enums)}_{name}"
        messages[owner][name] = _Field(0, name, type_name, extension.repetition, extension.default)
        if is_message:
            messages[type_name] = {}
        elif extension.enum_labels:
            enums[type_name] = {label: index for index, label in enumerate(extension.enum_labels)}
    for member in extension.members:
        _apply_extension(messages, enums, type_name, member)


def _collect_types(raw: bool, extensions: tuple[Extension, ...]) -> tuple[_Messages, _Enums]:
    enums = _collect_enums()
    messages: _Messages = {}
    for name, *texts in _split_entries(MESSAGES.rstrip() + FORK_MESSAGES):
        messages.setdefault(name, {}).update((f.name, f) for f in map(_parse_field, texts))
    for extension in extensions:
        _apply_extension(messages, enums, "Layer", extension)
    added_fields = {name: field for name, field in messages["Layer"].items() if not field.number}
    messages["V1Layer"] = added_fields | messages["V1Layer"]
    if raw:
        for name, field in messages["BlobProto"].items():
            if field.repetition:
                messages["BlobProto"][name] = field._replace(type_name="bytes", repetition="[]")
        for name in ("Layer", "V1Layer"):
            fields = messages[name]
            messages[name] = {key: fields[key] for key in _STORED_LAYER_FIELDS if key in fields}
    return messages, enums


@functools.cache
def _build_pool(raw: bool, extensions: tuple[Extension, ...]) -> Any:
    """The protobuf `DescriptorPool` of all message types."""
    descriptors = import_protobuf("descriptor_pb2")
    file = descriptors.FileDescriptorProto(name="caffe.proto", package="caffe")
    messages, enums = _collect_types(raw, extensions)
    types = {}
    for name, values in enums.items():
        # Each enum is nested in its own message, because labels such as MAX occur in several.
        enum_type = file.message_type.add(name=name).enum_type.add(name="Value")
        for label, number in values.items():
            enum_type.value.add(name=label, number=number)
        types[name] = {"type": "TYPE_ENUM", "type_name": f".caffe.{name}.Value"}
    types |= {name: {"type": "TYPE_MESSAGE", "type_name": f".caffe.{name}"} for name in messages}
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for free_number, field in enumerate(fields.values(), _FIRST_EXTENSION_NUMBER):
            message.field.add(
                name=field.name,
                number=field.number or free_number,
                label="LABEL_REPEATED" if field.repetition else "LABEL_OPTIONAL",
                default_value=field.default or None,
                options={"packed": True} if field.repetition == "[packed]" else None,
                **types.get(field.type_name, {"type": f"TYPE_{field.type_name.upper()}"}),
            )
    pool = import_protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    return pool
