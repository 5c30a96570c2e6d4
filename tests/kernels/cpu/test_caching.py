import importlib
import pkgutil

from nnmod.kernels import cpu
from optim.runtime.cpu.fingerprint import Fingerprint
from optim.runtime.cpu.launch import Kernel


def test_every_builtin_kernel_has_a_cache_key():
    names = (info.name for info in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}."))
    functions = [
        value.function
        for module in map(importlib.import_module, names)
        for value in vars(module).values()
        if isinstance(value, Kernel)
    ]
    assert functions
    assert [function for function in functions if not Fingerprint(function).is_complete] == []
