"""Repeating a formula call on the same arrays with other numbers, without planning it again."""

import operator
import struct
import weakref
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

from .arrays import Array
from .context import LAUNCH_RECORDER, run_with
from .formula import Operands


class FormulaReplay:
    """The launches of `call`, which applies one formula without a reduction to `values`.

    `values` are the operands and the outputs, and `call` may process them slice by slice. The
    replay refers to these arrays weakly. Each device has a subclass.
    """

    def __init__(self, call: Callable[[], object], values: Operands) -> None:
        entries = list(enumerate(values))
        self._arrays = [(i, weakref.ref(v)) for i, v in entries if type(v) is type(values[0])]
        self._constants = [(i, v) for i, v in entries if v is None or type(v) is bool]
        number_indices = [i for i, v in entries if type(v) is float]
        self._select_numbers = operator.itemgetter(*number_indices)
        self._number_format = struct.Struct(f"{len(number_indices)}d")
        run_with(LAUNCH_RECORDER, self, call)

    @staticmethod
    def supports_values(values: Operands) -> bool:
        types = list(map(type, values))
        return {*types} <= {types[0], float, bool, NoneType} and float in types

    def add_launch(self, launch: Any, arrays: Iterable[Array]) -> None:
        raise NotImplementedError

    def run_launches(self, numbers: bytes) -> None:
        """`numbers` are the formula's number operands, as doubles."""
        raise NotImplementedError

    def try_running(self, values: Operands) -> bool:
        """Run the launches and return True, unless `values` differ in more than their numbers."""
        for index, reference in self._arrays:
            if values[index] is not reference() or values[index] is None:
                return False
        for index, constant in self._constants:
            if values[index] is not constant:
                return False
        numbers = self._select_numbers(values)
        try:
            words = self._number_format.pack(*(numbers if type(numbers) is tuple else [numbers]))
        except struct.error:  # None has taken the place of a number
            return False
        self.run_launches(words)
        return True
