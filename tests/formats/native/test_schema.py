"""Every built-in class has a serialized name and declares the fields that it saves."""

import catalogue
import pytest
from criterions.cases import CASES

import nnmod as nn
from nnmod.core.component import Component, is_user_defined
from nnmod.formats.native import schema
from nnmod.formats.native.classes import iter_subclasses
from nnmod.formats.native.schema import Schema, collect_schemas, map_fields_to_attributes


def test_every_public_or_final_class_has_a_schema():
    builtin = {cls for cls in iter_subclasses(Component) if not is_user_defined(cls)}
    base_classes = {base for cls in builtin for base in cls.__mro__[1:]}
    public = {cls for cls in builtin if getattr(nn, cls.__name__, None) is cls}
    required = (builtin - base_classes) | public
    assert len(required) > 190
    assert required - schema.SCHEMAS_BY_CLASS.keys() == set()


def test_catalogued_instances_save_only_declared_fields():
    undeclared = set()
    for entry in [*catalogue.entries(), *CASES]:
        for component in entry.build().double()._collect_descendants():
            if not is_user_defined(cls := type(component)):
                declared = map_fields_to_attributes(collect_schemas(cls)).values()
                names = component._get_settings().keys() - set(declared)
                undeclared |= {f"{cls.__name__}.{name}" for name in names}
    assert undeclared == set()


def test_duplicate_name_or_class_is_rejected():
    with pytest.raises(ValueError, match="'nnmod:Linear' is already registered"):
        schema.register_schemas(Schema("nnmod:Linear", nn.Tanh))
    with pytest.raises(ValueError, match="legacy=True"):
        schema.register_schemas(Schema("nnmod:Dense", nn.Linear))


def test_renamed_attribute_keeps_its_field(tmp_path, monkeypatch):
    nn.save(path := tmp_path / "power.h5", nn.Power(3))
    renamed = Schema("nnmod:Power", nn.Power, "pow", renamed={"pow": "exponent"})
    with monkeypatch.context() as patch:
        patch.setitem(schema.SCHEMAS_BY_CLASS, nn.Power, renamed)
        module = nn.load(path)
        assert module.exponent == 3 and "pow" not in vars(module)
        nn.save(path, module)
    assert nn.load(path).pow == 3


def test_legacy_name_loads_as_another_class(tmp_path, monkeypatch):
    nn.save(path := tmp_path / "square.h5", nn.Square())
    legacy = Schema("nnmod:Square", nn.Power, upgrade=lambda a: a.update(pow=2), legacy=True)
    monkeypatch.setitem(schema.SCHEMAS_BY_NAME, "nnmod:Square", legacy)
    module = nn.load(path)
    assert type(module) is nn.Power and module.pow == 2
