"""The converters that users register for further Torch7 classes."""

from collections.abc import Callable

from ...core.component import Component
from ...core.module import Module
from .fields import Fields

type ClassConverter = Callable[[Fields], Component]

USER_CONVERTERS: dict[str, ClassConverter] = {}


def register[Function: ClassConverter](*classNames: str) -> Callable[[Function], Function]:
    """Decorate `convert(fields)`, which returns the module or criterion for a stored object.

    `nn.load` then calls it for the Torch7 classes `classNames`, such as "nn.Swish", in place of
    any built-in conversion. `fields[name]` and `fields.get(name, default)` give the object's
    fields, with tensors as arrays and inner modules converted.
    """
    if not classNames or not all(isinstance(name, str) for name in classNames):
        raise TypeError(f'register takes names, as in @register("nn.Swish"); got {classNames!r}')

    def add_converter(converter: Function) -> Function:
        USER_CONVERTERS.update(dict.fromkeys(classNames, converter))
        return converter

    return add_converter


def run_user_converter(fields: Fields) -> Component:
    """The registered converter's result, in the stored object's mode."""
    component = USER_CONVERTERS[fields.class_name](fields)
    if not isinstance(component, Component):
        raise ValueError(
            f"its registered converter must return a module or a criterion, got {component!r:.80}"
        )
    if isinstance(component, Module) and fields.raw.get("train") is False:
        component.evaluate()
    return component
