"""A counter-based generator: each number is a hash of the keys, the counter and its index."""

from optim.runtime import Array, namespace

COUNTER = 2  # the state is two keys and a counter of the draws
MASK32 = 0xFFFFFFFF
UNIT_SCALE = 2.0**-24  # maps 24 bits to [0, 1)


def hash32[Integers: (int, Array)](x: Integers) -> Integers:
    """A bijection on the low 32 bits of an int64, in which every bit affects every other."""
    x = x & MASK32
    x = (x ^ x >> 16) * 0x21F0AAAD & MASK32
    x = (x ^ x >> 15) * 0x735A2D97 & MASK32
    return x ^ x >> 15


def uniform(out: Array, state: Array) -> None:
    first_key = hash32(state[0] + state[COUNTER])
    second_key = hash32(state[1] + first_key + (state[COUNTER] >> 32))
    index = namespace(out).arange(out.size, dtype=state.dtype)
    out[...] = (hash32(hash32(index + first_key) ^ second_key) >> 8) * UNIT_SCALE
    state[COUNTER] += 1
