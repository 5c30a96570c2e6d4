"""The properties of the host CPU, and LLVM's code generator and loader for it.

Numba's settings apply: NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_OPT.
"""

from typing import NamedTuple

import llvmlite.binding as llvm
from numba.core import config
from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
DATA_LAYOUT = str(cpu_target.target_context.target_data)
IS_X86: bool = TRIPLE.startswith("x86")
IS_ARM64: bool = TRIPLE.startswith(("aarch64", "arm64"))
OPTIMIZATION_LEVEL = int(config.OPT)

_FEATURE_SET = set(CPU_FEATURES.split(","))
VECTOR_BYTES = 64 if "+avx512f" in _FEATURE_SET else 32 if "+avx" in _FEATURE_SET else 16
VECTOR_REGISTERS = 16 if IS_X86 and VECTOR_BYTES < 64 else 32
# NEON and SSE have no masked accesses, and AVX's masked stores are microcoded on AMD's processors.
HAS_FAST_MASKED_LOADS = VECTOR_BYTES >= 32
HAS_FAST_MASKED_STORES = VECTOR_BYTES >= 64
# How inline assembly names a vector register.
VECTOR_CONSTRAINT = "v" if IS_X86 else "w" if TRIPLE.startswith(("aarch64", "arm64")) else None

# An engine owns the memory of the code that it has loaded.
_engines: list[llvm.ExecutionEngine] = []


class ObjectCode(NamedTuple):
    """The contents of an object file, and the name of its entry function."""

    symbol: str
    data: bytes


def _create_target_machine() -> llvm.TargetMachine:
    relocation_model = "static" if IS_X86 else "pic" if TRIPLE.startswith("p") else "default"
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=CPU_NAME,
        features=CPU_FEATURES,
        opt=OPTIMIZATION_LEVEL,
        reloc=relocation_model,
        codemodel="jitdefault",
        jit=True,
    )


def compile_module(module: llvm.ModuleRef, entry_name: str) -> ObjectCode:
    """Optimize `module` in place, and generate the machine code of one function and its callees."""
    machine = _create_target_machine()
    module.triple = TRIPLE
    module.data_layout = DATA_LAYOUT
    for symbol in (*module.functions, *module.global_variables):
        # Numba stores addresses of this process in such globals, which must stay visible.
        is_address = symbol.linkage == llvm.Linkage.linkonce_any
        if not (symbol.is_declaration or is_address or symbol.name == entry_name):
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=OPTIMIZATION_LEVEL)
    options.loop_vectorization = bool(config.LOOP_VECTORIZE)
    options.slp_vectorization = bool(config.SLP_VECTORIZE)
    pass_builder = llvm.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return ObjectCode(entry_name, machine.emit_object(module))


def load_object_code(code: ObjectCode) -> int:
    """Map `code` into this process and return the address of its entry function."""
    # One engine per object file, so that equally named symbols of two files cannot collide.
    placeholder = llvm.parse_assembly("")
    engine = llvm.create_mcjit_compiler(
        placeholder, _create_target_machine(), use_lmm=config.USE_LLVMLITE_MEMORY_MANAGER
    )
    engine.remove_module(placeholder)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.data))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(code.symbol)
