"""The serialized names and fields of built-in classes.

A file stores a built-in module or criterion under the name and fields that its `Schema` declares,
so it does not depend on module paths, class names or attribute names. The tables are in
`schemas/` (core, layers, criterions, MatConvNet), `nnmod.caffe.serialization` and
`nnmod.train.serialization`. Names and fields that a release has written never change.

- To rename or move a class, update the table's reference to it. Keep the name string.
- To rename an attribute, keep its field and add `renamed={"field": "new_attribute"}`.
- To add a class or an attribute, add an entry or a field. Older files lack the new field, so give
  the attribute a class-level default.
- To restructure attributes, or to rename a parameter (`parameterNames` holds its name too), add an
  `upgrade` function. It gets the loaded attributes of old and new files alike, and edits them.
- To merge class A into class B, keep A's entry with B as its class, `legacy=True` and, if their
  attributes differ, an `upgrade`.

A class inherits the fields, renames and upgrades of its base classes' entries; so does a user's
subclass. An attribute that no entry declares, such as one a user sets, is stored under its name.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ...core.component import Component

type Attributes = dict[str, Any]


@dataclass(frozen=True)
class Schema:
    """How one class is stored. `fields` are separated by spaces."""

    name: str
    component_class: type[Component]
    fields: str = ""
    _: KW_ONLY
    renamed: Mapping[str, str] = field(default_factory=dict)  # field -> attribute
    upgrade: Callable[[Attributes], None] | None = None
    legacy: bool = False  # read but never written


SCHEMAS_BY_NAME: dict[str, Schema] = {}
SCHEMAS_BY_CLASS: dict[type, Schema] = {}


def register_schemas(*schemas: Schema) -> None:
    for schema in schemas:
        if schema.name in SCHEMAS_BY_NAME:
            raise ValueError(f"the serialized name {schema.name!r} is already registered")
        if not schema.legacy and schema.component_class in SCHEMAS_BY_CLASS:
            raise ValueError(f"{schema.name!r} names a class that has a schema; pass legacy=True")
        SCHEMAS_BY_NAME[schema.name] = schema
        if not schema.legacy:
            SCHEMAS_BY_CLASS[schema.component_class] = schema


def collect_schemas(component_class: type, serialized_name: str | None = None) -> list[Schema]:
    """The entries that apply to a class, base classes first, then a legacy name's own."""
    bases = reversed(component_class.__mro__)
    schemas = [SCHEMAS_BY_CLASS[base] for base in bases if base in SCHEMAS_BY_CLASS]
    named = SCHEMAS_BY_NAME.get(serialized_name or "")
    return [*schemas, named] if named and named.legacy else schemas


def map_fields_to_attributes(schemas: list[Schema]) -> dict[str, str]:
    """The attribute name for each field that `schemas` declare."""
    declared = {name: name for schema in schemas for name in schema.fields.split()}
    return declared | {old: new for schema in schemas for old, new in schema.renamed.items()}
