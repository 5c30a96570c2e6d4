"""Runs CUDA C on the CPU: g++ compiles it, and each thread of a block is a coroutine."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess

_MATH_FUNCTIONS_BY_ARITY = {
    1: "fabs sqrt floor ceil rint sin cos exp expm1 log log1p tanh",
    2: "pow copysign",
}
_MATH_DECLARATIONS = "".join(
    f'extern "C" {c_type} {name}{suffix}({", ".join([c_type] * arity)});\n'
    for arity, names in _MATH_FUNCTIONS_BY_ARITY.items()
    for name in names.split()
    for c_type, suffix in (("double", ""), ("float", "f"))
)

_LAUNCH_STATE = """
struct Dim { unsigned x, y; };
struct LaunchState { Dim grid, block, blockIdx, threadIdx; void (*yield)(); char* arguments; };
"""

_CUDA_BUILTINS = """
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
static LaunchState* launch_state;
#define gridDim launch_state->grid
#define blockDim launch_state->block
#define blockIdx launch_state->blockIdx
#define threadIdx launch_state->threadIdx
#define __syncthreads launch_state->yield
inline double __longlong_as_double(long long bits) { return *(double*)&bits; }
template <class N> void atomicAdd(N* total, N value) { *total += value; }
template <class N> N __shfl_xor_sync(unsigned, N value, int lane_mask) {
    static N values[1024];
    values[threadIdx.x] = value;
    __syncthreads();
    value = lane_mask < 32 ? values[threadIdx.x ^ lane_mask] : value;
    __syncthreads();
    return value;
}
template <class A> void call_kernel(void (*f)(A), char* arguments) { f(*(A*)arguments); }
template <class A> int measure_arguments(void (*)(A)) { return sizeof(A); }
"""

_ENTRY_POINTS = """
extern "C" void run_thread(LaunchState* state) {{
    launch_state = state;
    call_kernel({name}, state->arguments);
}}
extern "C" int get_argument_size() {{ return measure_arguments({name}); }}
"""

# Every other block runs its threads in reverse order, to expose a missing barrier. Each coroutine
# is created once, and switches with the builtin jumps, as swapcontext makes a system call.
_SCHEDULER = """
#include <ucontext.h>
static LaunchState state;
static void *scheduler[5], *threads[1024][5];
static char stacks[1024][1 << 15];
static void (*thread_body)(LaunchState*);
static unsigned finished_count;
static void jump_to(void** target) { __builtin_longjmp(target, 1); }
static void switch_context(void** from, void** to) { if (!__builtin_setjmp(from)) jump_to(to); }
static void yield() { switch_context(threads[state.threadIdx.x], scheduler); }
static void run_body() { thread_body(&state); finished_count++; }
static void run_coroutine() { for (;;) yield(), run_body(); }
static void create_coroutine(int t) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[t], 0, sizeof stacks[t]};
    makecontext(&context, run_coroutine, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

extern "C" int run_grid(
    void (*body)(LaunchState*), char* arguments, int width, int height, int size, int has_barrier
) {
    static int coroutine_count;
    state = {{(unsigned)width, (unsigned)height}, {(unsigned)size, 1}, {}, {}, yield, arguments};
    thread_body = body;
    while (coroutine_count < size) create_coroutine(state.threadIdx.x = coroutine_count++);
    for (int block = 0; block < width * height; block++) {
        state.blockIdx = {(unsigned)(block % width), (unsigned)(block / width)};
        for (finished_count = 0; finished_count < size;) {
            for (int i = 0; i < size; i++) {
                int t = state.threadIdx.x = block % 2 ? i : size - 1 - i;
                has_barrier ? switch_context(scheduler, threads[t]) : run_body();
            }
            if (finished_count % size) return coroutine_count = 0, 1;
        }
    }
    return 0;
}
"""

_COMPILER_FLAGS = (
    *("-shared", "-fPIC", "-nostdlib", "-pipe", "-fcf-protection=none"),
    # A misaligned vector access stops the process, as it does on a GPU.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    # Without these, kernels would share the static arrays that emulate shared memory.
    *("-Wl,-Bsymbolic", "-fno-gnu-unique"),
)

cache_directory = None  # for compiled kernels, which later test runs reuse


@functools.cache
def _compile_library(source):
    path = cache_directory / f"{hashlib.sha256(source.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        temporary = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-xc++", *_COMPILER_FLAGS, "-", "-o", temporary]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        temporary.replace(path)
    return ctypes.CDLL(path)


class EmulatedKernel:
    def __init__(self, source, name, block_size):
        bounds = rf"__launch_bounds__\({block_size}(, 1)?\)"
        assert re.search(rf'extern "C" __global__ void {bounds} {name}\(', source)
        assert 0 < block_size <= 1024
        prelude = _MATH_DECLARATIONS + _LAUNCH_STATE + _CUDA_BUILTINS
        self._library = _compile_library(prelude + source + _ENTRY_POINTS.format(name=name))
        self._block_size = block_size
        self._has_barrier = "__syncthreads" in source or "__shfl" in source
        self.argument_size = self._library.get_argument_size()

    def run_grid(self, width, height, record):
        assert 0 < width < 2**31 and 0 < height < 2**16
        has_diverged = _compile_library(_LAUNCH_STATE + _SCHEDULER).run_grid(
            self._library.run_thread, record, width, height, self._block_size, self._has_barrier
        )
        assert not has_diverged, "only some threads of a block reached a barrier"


compile_kernel = functools.cache(EmulatedKernel)
