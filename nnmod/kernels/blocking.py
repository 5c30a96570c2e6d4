"""How many attention scores to process in one matrix product."""

from optim.runtime import Array, on_gpu

MIN_QUERY_BLOCK_LENGTH = 32
MAX_QUERY_BLOCK_LENGTH = 128
GPU_QUERY_BLOCK_LENGTH = 256


def choose_query_block_length(queries: Array, is_triangular: bool) -> int:
    """The number of queries in one tile of scores, for (heads, T, d) `queries`."""
    if on_gpu(queries):
        return GPU_QUERY_BLOCK_LENGTH
    # Shorter blocks skip more of the masked half.
    block_length = MAX_QUERY_BLOCK_LENGTH
    while is_triangular and block_length > max(MIN_QUERY_BLOCK_LENGTH, queries.shape[1] // 4):
        block_length //= 2
    return block_length
