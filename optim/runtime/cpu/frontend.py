"""Translating Numba functions to LLVM IR, without optimizing it or generating machine code.

Numba's own pipeline optimizes each function twice and generates its machine code, and does so again
in every caller that inlines it. Here that happens once per kernel, in `target.compile_module`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler, funcdesc, ir_utils, lowering, typed_passes, untyped_passes
from numba.core.base import BaseContext
from numba.core.codegen import CodeLibrary
from numba.core.compiler_machinery import FunctionPass, LoweringPass, PassManager, register_pass
from numba.core.ir import Global
from numba.core.registry import CPUDispatcher
from numba.core.targetconfig import ConfigStack
from numba.core.typing import Context, Signature, signature
from numba.extending import intrinsic

from .instructions import Intrinsic
from .target import DATA_LAYOUT, TRIPLE

# Kernels receive raw pointers, so they need no reference counting, and they cannot raise.
_OPTIONS = {"nopython": True, "forceinline": True, "error_model": "numpy", "_nrt": False}


# The background thread holds LLVM's lock for long periods, so translation makes no call into LLVM.


def _create_module(name: str) -> ir.Module:
    module = ir.Module(cgutils.normalize_ir_text(name))
    module.triple = TRIPLE
    module.data_layout = DATA_LAYOUT
    return module


class _Lowering(lowering.Lower):
    """Omits the debug information of variables, for which Numba asks LLVM for their sizes."""

    def alloca_lltype(self, name: str, value_type: ir.Type, datamodel: object = None) -> ir.Value:
        return cgutils.alloca_once(self.builder, value_type, name=name)

    def storevar(self, value: ir.Value, name: str, argidx: int | None = None) -> None:
        super().storevar(value, name)


class IrLibrary:
    """The IR of one typed function. It stands in for Numba's `CodeLibrary`, but holds only text.

    The function is lowered when a caller is. Type inference also tries calls with provisional
    argument types, which then cost no lowering.
    """

    _reload_init: frozenset[object] = frozenset()

    def __init__(self, state: compiler.StateDict) -> None:
        self._state: compiler.StateDict | None = state
        self._sources: list[str] = []
        self._callees: list[IrLibrary | CodeLibrary] = []
        self.descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            state.func_ir,
            state.typemap,
            state.return_type,
            state.calltypes,
            mangler=state.targetctx.mangler,
            inline=True,
            noalias=False,
            abi_tags=(),
        )

    def link_modules(self) -> llvm.ModuleRef:
        """One module with the function and all its callees. It needs none of Numba's locks."""
        libraries: list[IrLibrary | CodeLibrary] = [self]
        module = llvm.parse_assembly("")
        for library in libraries:
            if isinstance(library, IrLibrary):
                libraries += dict.fromkeys(c for c in library._callees if c not in libraries)
                for source in library._sources:
                    module.link_in(llvm.parse_assembly(source))
        # Last, as the linker takes from these only what the module already refers to.
        for library in libraries:
            if not isinstance(library, IrLibrary):
                module.link_in(library._get_module_for_linking(), preserve=True)
        return module

    # The methods that Numba calls

    create_ir_module = staticmethod(_create_module)

    def add_ir_module(self, module: ir.Module) -> None:
        self._sources.append(cgutils.normalize_ir_text(str(module)))

    def add_linking_library(self, library: IrLibrary | CodeLibrary) -> None:
        library._ensure_finalized()
        self._callees.append(library)

    def _ensure_finalized(self) -> None:
        if (state := self._state) is not None:
            context = state.targetctx
            with ConfigStack().enter(state.flags), context.push_code_library(self):
                _Lowering(context, self, self.descriptor, state.func_ir, state.metadata).lower()
            self._state = None

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        """For a caller that Numba's own pipeline compiles."""
        module = self.link_modules()
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        return module


def _create_extremum(compare: Callable[..., object]) -> object:
    @intrinsic
    def select_extremum(typing: Context, *operands: types.Type) -> Intrinsic | None:
        result = typing.unify_types(*map(types.unliteral, operands))
        if not isinstance(result, types.Number | types.Boolean):
            return None

        def emit(
            context: BaseContext, builder: ir.IRBuilder, _: Signature, packed: Sequence[ir.Value]
        ) -> ir.Value:
            emit_comparison = context.get_function(compare, types.boolean(result, result))
            pairs = zip(cgutils.unpack_tuple(builder, packed[0]), operands, strict=True)
            extremum, *others = (context.cast(builder, *pair, result) for pair in pairs)
            for value in others:
                is_beyond = emit_comparison(builder, (value, extremum))
                extremum = builder.select(is_beyond, value, extremum)
            return extremum

        return result(types.StarArgTuple.from_types(operands)), emit

    return select_extremum


_EXTREMA = {min: _create_extremum(operator.lt), max: _create_extremum(operator.gt)}


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceExtrema(FunctionPass):
    """Makes `min` and `max` of several numbers intrinsics. Numba would compile each with LLVM."""

    _name = "nnmod_replace_extrema"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: compiler.StateDict) -> bool:
        for block in state.func_ir.blocks.values():
            for call in block.find_exprs("call"):
                callee = ir_utils.guard(ir_utils.get_definition, state.func_ir, call.func)
                is_extremum = isinstance(callee, Global) and callee.value in (min, max)
                if is_extremum and len(call.args) > 1 and not call.kws:
                    callee.value = _EXTREMA[callee.value]
        return True


@register_pass(mutates_CFG=False, analysis_only=False)
class _DeferLowering(LoweringPass):
    _name = "nnmod_defer_lowering"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: compiler.StateDict) -> bool:
        library = IrLibrary(state)
        state.targetctx.insert_user_function(library, library.descriptor, [library])
        state.cr = compiler.compile_result(
            typing_context=state.typingctx,
            target_context=state.targetctx,
            entry_point=library,  # Numba uses it only as the key of the implementation
            library=library,
            signature=signature(state.return_type, *state.args),
            fndesc=library.descriptor,
            objectmode=False,
            metadata=state.metadata,
        )
        return True


class _CachingContext:
    """A typing context that resolves each built-in call once, not in every round of inference."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def __getattr__(self, name: str) -> object:
        return getattr(self._context, name)

    def resolve_function_type(
        self, callee: object, operands: Sequence[types.Type], keywords: dict[str, types.Type]
    ) -> Signature | None:
        if keywords or not isinstance(callee, types.Function | BuiltinFunctionType):
            return self._context.resolve_function_type(callee, operands, keywords)
        return _resolve_call(self._context, callee, tuple(operands))


@functools.lru_cache(4096)
def _resolve_call(
    context: Context, callee: object, operands: tuple[types.Type, ...]
) -> Signature | None:
    return context.resolve_function_type(callee, operands, {})


class _TypingPipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        self.state.typingctx = _CachingContext(self.state.typingctx)
        passes = compiler.DefaultPassBuilder.define_untyped_pipeline(self.state)
        if not any(isinstance(item, CodeType) for item in self.state.func_id.code.co_consts):
            # This pass is slow even if there is no closure to inline.
            passes.passes = [p for p in passes.passes if p[0] != untyped_passes.InlineClosureLikes]
        passes.add_pass(_ReplaceExtrema)
        passes.add_pass(typed_passes.NopythonTypeInference)
        passes.add_pass(typed_passes.PreLowerStripPhis)
        passes.add_pass(_DeferLowering)
        passes.finalize()
        return [passes]


class InlineFunction(CPUDispatcher):
    """A Numba function that only other Numba functions can call. It is inlined into them."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function, targetoptions=dict(_OPTIONS), pipeline_class=_TypingPipeline)

    def add_overload(self, result: compiler.CompileResult) -> None:
        self.overloads[tuple(result.signature.args)] = result


def translate_function(
    function: Callable[..., None], c_signature: Signature
) -> tuple[IrLibrary, str]:
    """A library that defines `function` as a C function, and that function's name."""
    result = InlineFunction(function).get_compile_result(c_signature)
    result.library._ensure_finalized()
    context = result.target_context.subtarget(create_module=_create_module)
    context.create_cfunc_wrapper(result.library, result.fndesc, None, None)
    return result.library, result.fndesc.llvm_cfunc_wrapper_name
