"""Tiling: a few samples at a time go through many operations, on one thread of the CPU.

    y = convolve(x)            for each tile i, in parallel:
    z = max_pool(y)      =>        y = convolve(x[i]); z[i] = max_pool(y); partial[i] = sum(z[i])
    s = sum(z)                 s = sum(partial)

`y` then never leaves the thread's cache, and threads do not wait for each other between the
operations, or between the time steps of a recurrent layer. Tiles depend on shapes only, so the
results do not depend on the number of threads.
"""

import dataclasses
import functools
import math
from collections import Counter, defaultdict, deque

from ..graph import Buffer, Graph, Operation, RangeSet, View
from .external_buffers import separate_external_buffers
from .splits import Split, find_splits, get_period
from .tile_building import TileBuilder, count_uses

TILE_BYTES = 256 << 10  # of one operation's divided operands; they should stay in the L2 cache
MAX_CACHED_SHARED_BYTES = 768 << 10  # of weights, which every tile reads
MIN_OPERATION_BYTES = 16 << 10  # a smaller operation does not begin a region
MIN_REGION_BYTES = 1 << 20  # less memory traffic does not repay tiling
WEIGHT_COST = 4  # bytes of traffic that repay one byte of weights
MIN_TILE_TRAFFIC = 64 << 10
TARGET_TILE_COUNT = 16
MAX_DEFERRED_OPERANDS = 6  # the memory that postponing may keep alive, in largest operands
MAX_SKIPPED_COUNT = 24  # consecutive operations that do not fit, after which a region ends


def tile_operations(graph: Graph) -> Graph:
    if not any(map(_is_large, graph.operations)):
        return graph
    graph = separate_external_buffers(graph)
    batch_size = next((view.shape[0] for view in graph.inputs if view.shape), 1)
    use_counts = count_uses(graph.operations)
    use_counts.update(view.buffer for view in (*graph.inputs, *graph.outputs))
    pending = deque(graph.operations)
    operations: list[Operation] = []
    while pending:
        first = pending.popleft()
        region = _Region(batch_size)
        if not region.try_adding(first):
            operations.append(first)
            continue
        visited = region.grow(pending)
        if region.is_worthwhile():
            tiled, following = region.build_operations(use_counts)
            operations += [*region.preceding, tiled]
            pending.extendleft(reversed(following))
        else:
            operations.append(first)
            pending.extendleft(reversed(visited))
    return dataclasses.replace(graph, operations=operations)


def _is_large(operation: Operation) -> bool:
    return any(view.nbytes >= MIN_OPERATION_BYTES for view in operation.iter_views())


@functools.lru_cache(256)
def _find_tile_counts(extent: int) -> list[int]:
    """The divisors of `extent`, except small odd ones, which leave threads idle."""
    small = [count for count in range(1, math.isqrt(extent) + 1) if extent % count == 0]
    divisors = {*small, *(extent // count for count in small)}
    return sorted(count for count in divisors if count % 2 == 0 or count > TARGET_TILE_COUNT)


def _choose_tile_count(counts: set[int]) -> int:
    return min((count for count in counts if count >= TARGET_TILE_COUNT), default=max(counts))


class _Accesses:
    """The memory that some operations read and write."""

    def __init__(self) -> None:
        self._reads: defaultdict[Buffer, RangeSet] = defaultdict(RangeSet)
        self._writes: defaultdict[Buffer, RangeSet] = defaultdict(RangeSet)

    def add_operation(self, operation: Operation) -> None:
        for views, ranges in (
            (operation.iter_reads(), self._reads),
            (operation.outputs, self._writes),
        ):
            for view in views:
                ranges[view.buffer].add_range(*view.get_byte_range())

    def must_precede(self, operation: Operation) -> bool:
        """Whether `operation` cannot move before these operations."""
        pairs = (operation.iter_views(), self._writes), (operation.outputs, self._reads)
        return any(
            view.buffer in ranges and ranges[view.buffer].intersects(*view.get_byte_range())
            for views, ranges in pairs
            for view in views
        )


class _Region:
    """Operations that run tile by tile. Others from among them move before or after them."""

    def __init__(self, batch_size: int) -> None:
        self.preceding: list[Operation] = []
        self._members: list[tuple[Operation, Split]] = []
        self._following: list[Operation] = []
        self._batch_size = batch_size
        self._tile_counts: set[int] | None = None  # those that suit all members
        self._periods: dict[Buffer, int] = {}
        self._traffic = 0  # the bytes of all divided operands
        self._shared_traffic = 0  # the bytes of all shared inputs, for one tile
        self._shared_views: set[View] = set()
        self._shared_nbytes = 0  # of the distinct ones
        self._largest_nbytes = 0  # of a divided operand
        self._deferred_nbytes = 0  # of partial sums, and the following operations' divided inputs
        self._member_accesses = _Accesses()
        self._following_accesses = _Accesses()

    def grow(self, pending: deque[Operation]) -> list[Operation]:
        """Take operations from the front of `pending`, and return them."""
        visited = []
        skipped_count = 0
        while pending and skipped_count < MAX_SKIPPED_COUNT and not pending[0].primitive.is_barrier:
            if self._deferred_nbytes > MAX_DEFERRED_OPERANDS * self._largest_nbytes:
                break
            visited.append(operation := pending.popleft())
            is_blocked = self._following_accesses.must_precede(operation)
            if not is_blocked and self.try_adding(operation):
                skipped_count = 0
                continue
            skipped_count += 1
            is_blocked = is_blocked or self._member_accesses.must_precede(operation)
            if is_blocked or (_is_large(operation) and find_splits(operation)):
                self._following.append(operation)
                self._following_accesses.add_operation(operation)
                divided = (v for v in operation.iter_reads() if self._periods.get(v.buffer))
                self._deferred_nbytes += sum(view.nbytes for view in divided)
            else:
                self.preceding.append(operation)
        return visited

    def try_adding(self, operation: Operation) -> bool:
        is_connected = any(self._periods.get(view.buffer) for view in operation.iter_views())
        is_reduction = getattr(operation.primitive, "reduction", None) is not None
        if not is_connected and (is_reduction or not _is_large(operation)):
            return False
        splits = find_splits(operation)
        if not is_connected:  # guess the batch axis
            splits = [split for split in splits if not split.is_sum]
            splits.sort(key=lambda split: self._rank_split(operation, split))
        return any(self._try_split(operation, split) for split in splits)

    def _rank_split(self, operation: Operation, split: Split) -> tuple[bool, int]:
        view, axis = next(split.iter_views(operation))
        is_batch_axis = split.extent % self._batch_size == 0 and split.extent > 3
        return not is_batch_axis, -view.strides[axis or 0]

    def _try_split(self, operation: Operation, split: Split) -> bool:
        views = list(split.iter_views(operation))
        summed_count = len(operation.outputs) if split.is_sum else 0
        periods: dict[Buffer, int] = {}
        for position, (view, axis) in list(enumerate(views))[summed_count:]:
            period = get_period(view, axis)
            expected = periods.get(view.buffer, self._periods.get(view.buffer, period))
            is_shared_output = period == 0 and position < len(operation.outputs)
            if period is None or period != expected or is_shared_output:
                return False
            periods[view.buffer] = period
        traffic = sum(view.nbytes for view, _ in views[summed_count:] if periods[view.buffer])
        shared = [view for view, axis in views[summed_count:] if axis is None]
        tile_counts = self._filter_tile_counts(split, traffic, shared)
        sum_nbytes = sum(view.nbytes for view in operation.outputs)
        if split.is_sum:  # the partial sums must be small beside the operands
            tile_counts = {count for count in tile_counts if 2 * count * sum_nbytes <= traffic}
        if not (traffic and tile_counts) or self._loses_parallelism(tile_counts):
            return False

        self._members.append((operation, split))
        self._tile_counts = tile_counts
        self._periods |= periods
        self._traffic += traffic
        self._shared_traffic += sum(view.nbytes for view in shared)
        self._shared_nbytes += sum(view.nbytes for view in set(shared) - self._shared_views)
        self._shared_views.update(shared)
        sizes = (view.nbytes for view, _ in views if periods.get(view.buffer))
        self._largest_nbytes = max(self._largest_nbytes, *sizes)
        if split.is_sum:  # its outputs are written after the tiles
            self._deferred_nbytes += _choose_tile_count(tile_counts) * sum_nbytes
            self._following.append(operation)
            self._following_accesses.add_operation(dataclasses.replace(operation, inputs=()))
            operation = dataclasses.replace(operation, outputs=(), accumulates=False)
        self._member_accesses.add_operation(operation)
        return True

    def _filter_tile_counts(self, split: Split, traffic: int, shared: list[View]) -> set[int]:
        max_count = split.extent // split.min_length
        new_nbytes = sum(view.nbytes for view in shared if view not in self._shared_views)
        if self._shared_nbytes + new_nbytes > MAX_CACHED_SHARED_BYTES:
            # Each tile loads the weights again, which must cost less than tiling saves.
            shared_traffic = self._shared_traffic + sum(view.nbytes for view in shared)
            max_count = min(max_count, (self._traffic + traffic) // shared_traffic)
        counts = [count for count in _find_tile_counts(split.extent) if count <= max_count]
        if not counts:
            return set()
        min_count = min(math.ceil(traffic / TILE_BYTES), counts[-1])
        if self._batch_size >= 4 and split.extent % self._batch_size == 0:
            min_count = min(min_count, self._batch_size)  # other operations cannot divide a sample
        suitable = {count for count in counts if count >= min_count}
        return suitable if self._tile_counts is None else suitable & self._tile_counts

    def _loses_parallelism(self, tile_counts: set[int]) -> bool:
        if self._tile_counts is None:
            return False
        current = min(max(self._tile_counts), TARGET_TILE_COUNT, max(self._batch_size, 4))
        return max(tile_counts) < current

    def _get_tile_count(self) -> int:
        max_count = self._traffic // MIN_TILE_TRAFFIC
        counts = {count for count in self._tile_counts or () if count <= max_count}
        return _choose_tile_count(counts) if counts else 1

    def is_worthwhile(self) -> bool:
        # Every thread has to read all the weights, which are first packed.
        has_traffic = self._traffic >= MIN_REGION_BYTES + WEIGHT_COST * self._shared_nbytes
        return len(self._members) > 1 and has_traffic and self._get_tile_count() > 1

    def build_operations(self, use_counts: Counter[Buffer]) -> tuple[Operation, list[Operation]]:
        """The tiled operation and those after it. New ones are added to `use_counts`."""
        builder = TileBuilder(self._members, self._periods, self._get_tile_count(), use_counts)
        additions = [new for sums in builder.sums.values() for new in sums]
        use_counts.update(count_uses(2 * additions))  # twice, as the tiles write the partial sums
        following = [new for old in self._following for new in builder.sums.get(old, [old])]
        return builder.create_operation(), following
