"""Compiling Numba functions and LLVM IR to C functions, through a content-addressed cache.

LLVM works in a background thread, while Python translates the next kernel. So the result of
compiling is a handle: the address of a function pointer, which `wait_for_compilation` makes valid.
"""

import ctypes
import functools
import gc
import hashlib
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

from ..fork_safety import hold_during_fork
from . import disk_cache
from .fingerprint import VERSIONED_RUNTIME_MODULES, Fingerprint, hash_strings
from .frontend import InlineFunction, translate_function
from .target import (
    CPU_FEATURES,
    CPU_NAME,
    OPTIMIZATION_LEVEL,
    TRIPLE,
    compile_module,
    load_object_code,
)

inline: Any = InlineFunction

SWITCH_INTERVAL_SECONDS = 2e-4
COMPILE_NOTICE_SECONDS = 2.0  # total compile time after which a notice is printed


def hash_sources(module_names: Iterable[str]) -> str:
    """Hash the source files of the named modules of this package."""
    return hash_files(Path(__file__).with_name(f"{name}.py") for name in module_names)


def hash_files(paths: Iterable[str | Path]) -> str:
    return hash_strings(hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths)


_TOOLCHAIN_DIGEST = hash_strings(
    [
        repr((TRIPLE, CPU_NAME, CPU_FEATURES, llvmlite.__version__, numba.__version__)),
        repr((OPTIMIZATION_LEVEL, config.LOOP_VECTORIZE, config.SLP_VECTORIZE)),
        hash_sources(["target"]),
    ]
)
_NUMBA_FRONTEND_DIGEST = hash_strings(
    [
        repr((sys.implementation.cache_tag, np.__version__, config.BOUNDSCHECK)),
        hash_sources(["frontend", *VERSIONED_RUNTIME_MODULES]),
    ]
)

pending_jobs: list[_BackendJob] = []
_handles: dict[str, int] = {}  # by cache key
_function_pointers: list[ctypes.c_size_t] = []  # the memory that the handles point to
_dispatcher_digests: weakref.WeakKeyDictionary[Dispatcher, str] = weakref.WeakKeyDictionary()
_total_compile_seconds = 0.0


def bind_globals(function: Callable[..., None], **values: object) -> FunctionType:
    """Return a copy of `function` in which `values` are global constants."""
    assert isinstance(function, FunctionType)
    copy = FunctionType(
        function.__code__,
        function.__globals__ | values,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def compile_generated_ir(description: str, generate: Callable[[], ir.Function]) -> int:
    """Return the handle of the function from `generate`, which `description` must identify."""
    key = hash_strings([_TOOLCHAIN_DIGEST, description])
    with global_compiler_lock:
        if not _load_cached(key):
            with _track_compile_time(), _tune_interpreter():
                function = generate()
                create_module = functools.partial(llvm.parse_assembly, str(function.module))
            _handles[key] = _BackendJob(create_module, function.name, key).handle
        return _handles[key]


def compile_function(function: Callable[..., None], signature: Signature) -> int:
    """Compile `function` with Numba as a C function, and return its handle."""
    with global_compiler_lock:
        fingerprint = Fingerprint((function, signature.return_type, signature.args))
        key = hash_strings([_TOOLCHAIN_DIGEST, _NUMBA_FRONTEND_DIGEST, fingerprint.digest])
        if fingerprint.is_complete and _load_cached(key):
            return _handles[key]
        with _track_compile_time(), _tune_interpreter():
            _recompile_stale_callees(fingerprint)
            library, entry_name = translate_function(function, signature)
        cache_key = key if fingerprint.is_complete else None
        return _BackendJob(library.link_modules, entry_name, cache_key).handle


def wait_for_compilation() -> None:
    """Return once all handles are valid. If LLVM rejected a kernel, every call raises."""
    with global_compiler_lock:
        while pending_jobs:
            with _track_compile_time():
                pending_jobs[0].thread.join()
            if (error := pending_jobs[0].error) is not None:
                raise error
            del pending_jobs[0]


def get_function_address(handle: int) -> int:
    wait_for_compilation()
    return ctypes.c_size_t.from_address(handle).value


def create_handle(address: int) -> int:
    _function_pointers.append(pointer := ctypes.c_size_t(address))
    return ctypes.addressof(pointer)


class _BackendJob:
    """Optimizes a module, generates and loads its code, and caches that under `key` if it can."""

    def __init__(
        self, create_module: Callable[[], llvm.ModuleRef], entry_name: str, key: str | None
    ) -> None:
        self.handle = create_handle(0)
        self.error: Exception | None = None
        self._previous_threads = [job.thread for job in pending_jobs[-1:]]
        arguments = create_module, entry_name, key
        self.thread: threading.Thread = threading.Thread(
            target=self._run, name="nnmod-llvm", args=arguments
        )
        self.thread.start()
        pending_jobs.append(self)

    def _run(
        self, create_module: Callable[[], llvm.ModuleRef], entry_name: str, key: str | None
    ) -> None:
        for thread in self._previous_threads:  # llvmlite allows only one call at a time
            thread.join()
        try:
            module = create_module()
            code = compile_module(module, entry_name)
            ctypes.c_size_t.from_address(self.handle).value = load_object_code(code)
            if key is not None and _is_relocatable(module):
                disk_cache.write_entry(key, code)
                _handles[key] = self.handle
        except Exception as error:
            self.error = error


def _load_cached(key: str) -> bool:
    """Load the code for `key` into `_handles`, and return whether there was any."""
    if key not in _handles and (code := disk_cache.read_entry(key)):
        _handles[key] = create_handle(load_object_code(code))
    return key in _handles


def _recompile_stale_callees(fingerprint: Fingerprint) -> None:
    """Numba freezes a callee's globals at its first compilation; they may have changed since."""
    for dispatcher, digest in fingerprint.dispatchers.items():
        if dispatcher.overloads and _dispatcher_digests.get(dispatcher) != digest:
            dispatcher.recompile()
        _dispatcher_digests[dispatcher] = digest


def _is_relocatable(module: llvm.ModuleRef) -> bool:
    """Whether the code is valid in another process: it refers to nothing but the math library."""
    symbols = [*module.functions, *module.global_variables]
    imports = [symbol.name for symbol in symbols if symbol.is_declaration]
    return not any(symbol.name.startswith("numba.dynamic.") for symbol in symbols) and all(
        name.startswith("llvm.") or hasattr(math, name) or hasattr(math, name.removesuffix("f"))
        for name in imports
    )


@contextmanager
def _track_compile_time() -> Iterator[None]:
    """Print a notice when the total compile time first exceeds COMPILE_NOTICE_SECONDS."""
    global _total_compile_seconds
    start_time = time.perf_counter()
    yield
    previous_seconds = _total_compile_seconds
    _total_compile_seconds += time.perf_counter() - start_time
    if previous_seconds <= COMPILE_NOTICE_SECONDS < _total_compile_seconds:
        print("nnmod: compiling kernels for this CPU; later runs reuse them", file=sys.stderr)


@contextmanager
def _tune_interpreter() -> Iterator[None]:
    """Hand the GIL to LLVM's thread promptly, as it needs it after each call, and pause the GC."""
    switch_interval = sys.getswitchinterval()
    collects_garbage = gc.isenabled()
    try:
        sys.setswitchinterval(min(switch_interval, SWITCH_INTERVAL_SECONDS))
        gc.disable()
        yield
    finally:
        sys.setswitchinterval(switch_interval)
        if collects_garbage:
            gc.enable()


@contextmanager
def _hold_compiler_locks() -> Iterator[None]:
    with global_compiler_lock:
        for job in pending_jobs:
            job.thread.join()
        with llvm.ffi.lib._lock:  # the garbage collector frees LLVM objects under it alone
            yield


hold_during_fork(_hold_compiler_locks)
