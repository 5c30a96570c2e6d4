"""Running a table of blocks of a matrix product. A block is many rows of one panel of columns."""

from optim.runtime.cpu.atomics import Pointer, address_of, invoke, offset
from optim.runtime.cpu.compiler import inline
from optim.runtime.cpu.launch import kernel
from optim.runtime.cpu.vectors import allocate_local, keep_rolled, load, store, transpose_square
from optim.runtime.memory import CACHE_LINE

from . import microkernel

# The fields of a row of the block table. The rows before ROW_SPLIT use FIRST_MICROKERNEL, and the
# others SECOND_MICROKERNEL, whose height is smaller.
A_OFFSET, B_OFFSET, OUT_OFFSET, BIAS_OFFSET = range(4)
DEPTH_START, DEPTH_STOP, COLUMN_COUNT = range(4, 7)
ACCUMULATE = 7  # 1 to add to `out`, 0 to overwrite it
ROW_START, ROW_SPLIT, ROW_STOP, FIRST_MICROKERNEL, SECOND_MICROKERNEL = range(8, 13)
GROUP_COUNT = 13  # the rows of one microkernel pass form a group
BLOCK_FIELDS = 14

# How a panel of `b` reaches the microkernel. A copy is dense and aligned, and so stays cached.
IN_PLACE, COPY_ROWS, COPY_TRANSPOSED = range(3)

# The bits that enable the parts of the epilogue.
HAS_COLUMN_BIAS, HAS_ROW_BIAS, HAS_ADDEND, HAS_BOUNDS = 1, 2, 4, 8

MAX_PANEL_BYTES = 64 << 10
OPERAND_COUNT = microkernel.OPERAND_COUNT
LANES = PANEL_WIDTH = PANEL_SIZE = ITEMSIZE = 0  # compile-time constants that each launch sets


@inline
def _plan_prefetching(
    operands: Pointer, block: Pointer, panel: Pointer, row_bytes: int, panel_bytes: int
) -> None:
    """Spread the prefetching of `panel`, whose rows are `row_bytes` apart, over `block`."""
    if row_bytes <= panel_bytes:  # it is contiguous, so each group of rows takes a slice
        count = block[GROUP_COUNT]
        stride = min(CACHE_LINE, (row_bytes + count - 1) // count)
        step = stride * operands[microkernel.DEPTH]
    else:  # each group takes one line of every row
        count = panel_bytes // CACHE_LINE + 1
        stride = row_bytes
        step = CACHE_LINE
    operands[microkernel.PREFETCH] = address_of(panel)
    operands[microkernel.PREFETCH_COUNT] = count
    operands[microkernel.PREFETCH_DEPTH_STRIDE] = stride
    operands[microkernel.PREFETCH_GROUP_STRIDE] = step


@kernel
def multiply_blocks(
    start: int,
    stop: int,
    a: Pointer,
    b: Pointer,
    out: Pointer,
    bias: Pointer,
    addend: Pointer,
    epilogue_flags: int,
    scale: float,
    low: float,
    high: float,
    a_rows: Pointer,
    a_depths: Pointer,
    out_rows: Pointer,
    total_depth: int,
    b_stride: int,
    packing: int,
    prefetches: bool,
    blocks: Pointer,
    blocks_per_task: int,
) -> None:
    panel = allocate_local(b, PANEL_SIZE)
    numbers = allocate_local(b, 3)
    numbers[0] = scale
    numbers[1] = low
    numbers[2] = high
    operands = allocate_local(blocks, OPERAND_COUNT)
    operands[microkernel.A_ROWS] = address_of(a_rows)
    operands[microkernel.OUT_ROWS] = address_of(out_rows)
    operands[microkernel.B_STRIDE] = b_stride if packing == IN_PLACE else PANEL_WIDTH
    operands[microkernel.SCALE] = address_of(numbers) * (scale != 1)
    block_stop = stop * blocks_per_task
    for index in range(start * blocks_per_task, block_stop):
        block = offset(blocks, index * BLOCK_FIELDS)
        depth = block[DEPTH_STOP] - block[DEPTH_START]
        column_count = block[COLUMN_COUNT]
        block_b = offset(b, block[B_OFFSET])
        if packing == COPY_ROWS:
            for d in range(depth):
                keep_rolled()
                row = load(block_b, d * b_stride, PANEL_WIDTH, column_count)
                store(panel, d * PANEL_WIDTH, row, PANEL_WIDTH)
        elif packing == COPY_TRANSPOSED:
            for j in range(0, column_count, LANES):
                for d in range(0, depth, LANES):
                    keep_rolled()
                    target = offset(panel, d * PANEL_WIDTH + j)
                    source = offset(block_b, j * b_stride + d)
                    transpose_square(
                        target, PANEL_WIDTH, source, b_stride, column_count - j, depth - d
                    )
        operands[microkernel.A] = address_of(offset(a, block[A_OFFSET]))
        operands[microkernel.B] = address_of(block_b if packing == IN_PLACE else panel)
        operands[microkernel.OUT] = address_of(offset(out, block[OUT_OFFSET]))
        operands[microkernel.A_DEPTHS] = address_of(offset(a_depths, block[DEPTH_START]))
        operands[microkernel.DEPTH] = depth
        operands[microkernel.COLUMN_COUNT] = column_count

        # The first block of a sum adds the bias and the addend, and the last one clamps.
        flags = epilogue_flags if block[DEPTH_START] == 0 else 0
        bias_address = address_of(offset(bias, block[BIAS_OFFSET]))
        operands[microkernel.COLUMN_BIAS] = bias_address if flags & HAS_COLUMN_BIAS else 0
        operands[microkernel.ROW_BIAS] = bias_address if flags & HAS_ROW_BIAS else 0
        if block[ACCUMULATE]:
            operands[microkernel.ADDEND] = operands[microkernel.OUT]
        else:
            addend_address = address_of(offset(addend, block[OUT_OFFSET]))
            operands[microkernel.ADDEND] = addend_address if flags & HAS_ADDEND else 0
        is_clamped = epilogue_flags & HAS_BOUNDS and block[DEPTH_STOP] == total_depth
        operands[microkernel.BOUNDS] = address_of(offset(numbers, 1)) if is_clamped else 0

        panel_bytes = PANEL_WIDTH * ITEMSIZE
        if prefetches and packing == COPY_TRANSPOSED:
            # The next panel's columns normally follow this one's. Each block takes its share.
            share = block[DEPTH_START] * (column_count - 1)
            upcoming = offset(block_b, column_count * b_stride + share)
            _plan_prefetching(operands, block, upcoming, column_count * ITEMSIZE, panel_bytes)
        elif prefetches:
            next_block = offset(block, BLOCK_FIELDS if index + 1 < block_stop else 0)
            upcoming = offset(b, next_block[B_OFFSET])
            _plan_prefetching(operands, block, upcoming, b_stride * ITEMSIZE, panel_bytes)
            if next_block[B_OFFSET] == block[B_OFFSET]:
                operands[microkernel.PREFETCH_COUNT] = 0

        address = address_of(operands)
        invoke(block[FIRST_MICROKERNEL], (address, block[ROW_START], block[ROW_SPLIT]))
        if block[ROW_SPLIT] < block[ROW_STOP]:
            invoke(block[SECOND_MICROKERNEL], (address, block[ROW_SPLIT], block[ROW_STOP]))
