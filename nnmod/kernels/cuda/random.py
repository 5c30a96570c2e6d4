"""The counter-based random generator. It draws the same numbers as the reference backend."""

from optim.runtime import Array
from optim.runtime.cuda.programs import Program, choose_grid, define_types, launch_program

_HASH_DEFINITION = """
__device__ inline unsigned hash32(unsigned x) {
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15) * 0x735A2D97u;
    return x ^ x >> 15;
}
"""
_UNIFORM_FIELDS = "const long long* state; T* out; long long count;"
_UNIFORM_BODY = """
const unsigned first_key = hash32((unsigned)(state[0] + state[2]));
const unsigned second_key = hash32((unsigned)(state[1] + first_key + (state[2] >> 32)));
FOR_EACH(i, count) {
    out[i] = (T)(hash32(hash32((unsigned)i + first_key) ^ second_key) >> 8) / 16777216;
}
"""

# A separate launch, because every thread of the draw must read the state before it changes.
_ADVANCE_COUNTER = Program("advance_counter", "", "long long* state;", "state[2]++;", block_size=1)


def uniform(out: Array, state: Array) -> None:
    definitions = define_types(out.dtype, out.size) + _HASH_DEFINITION
    program = Program("draw_uniform", definitions, _UNIFORM_FIELDS, _UNIFORM_BODY)
    launch_program(program, choose_grid(out.size), [state, out], [out.size])
    launch_program(_ADVANCE_COUNTER, (1,), [state])
