"""The compiled part of the thread pool: running a table of launches with work stealing.

A launch is the 64-bit words (kernel, task count, is parallel, word count, arguments...). A kernel
is the handle of a C function `(arguments, start, stop)` that runs the tasks from `start` to `stop`.

Each thread is assigned the same range of tasks at every launch, which keeps its data in its own
cache. It then steals tasks that other threads have not started, so the calling thread never waits
for a worker that is asleep or descheduled.
"""

from numba import types

from .atomics import (
    Pointer,
    address_of,
    atomic_add,
    atomic_load,
    atomic_store,
    compare_exchange,
    invoke,
    load_word,
    offset,
    spin_loop_hint,
)
from .compiler import inline

HEADER = 4  # the number of words in a launch before its arguments
KERNEL, TASK_COUNT, IS_PARALLEL, WORD_COUNT = range(HEADER)

# A conditional jump: (SKIP, address of a flag, number of words to skip if the flag is 1, HEADER).
SKIP = 0
FLAG_ADDRESS = 1
SKIPPED_WORDS = 2

# Indices into the shared state. Fields that different threads write are a pair of cache lines
# apart, to avoid false sharing.
FIELD_SPACING = 16
THREAD_COUNT, YIELD_FUNCTION, SHUTDOWN = range(3)
BUSY = FIELD_SPACING  # 1 while some Python thread is using the workers
COMPLETED_TASKS = 2 * FIELD_SPACING
WORK_QUEUES = 3 * FIELD_SPACING

# Indices into each thread's work queue. Its range of tasks is stored as `start << 32 | stop`.
QUEUE_RANGE, QUEUE_KERNEL, QUEUE_ARGUMENTS = range(3)

SPINS_PER_YIELD = 128
SPINS_BEFORE_SLEEP = 256 * SPINS_PER_YIELD  # about a millisecond


@inline
def _spin_once(shared_state: Pointer, spin_count: int) -> None:
    spin_loop_hint()
    if spin_count % SPINS_PER_YIELD == SPINS_PER_YIELD - 1:
        invoke(shared_state[YIELD_FUNCTION], ())


@inline
def _drain_queues(shared_state: Pointer, thread: int) -> int:
    """Run own tasks from the front, then steal from the back of other queues. Return the count."""
    thread_count = shared_state[THREAD_COUNT]
    completed = 0
    for distance in range(thread_count):
        queue = offset(
            shared_state, WORK_QUEUES + FIELD_SPACING * ((thread + distance) % thread_count)
        )
        while True:
            task_range = atomic_load(queue, QUEUE_RANGE)
            start = task_range >> 32
            stop = task_range & 0xFFFFFFFF
            if start == stop:
                break
            count = (stop - start + 1) // 2
            first = start if distance == 0 else stop - count
            remaining_range = task_range + (count << 32) if distance == 0 else task_range - count
            if compare_exchange(queue, QUEUE_RANGE, task_range, remaining_range):
                invoke(queue[QUEUE_KERNEL], (queue[QUEUE_ARGUMENTS], first, first + count))
                completed += count
    return completed


def poll_for_tasks(shared_state: Pointer, thread: int) -> None:
    """The loop of a worker. It returns at shutdown, or after SPINS_BEFORE_SLEEP idle spins."""
    spin_count = 0
    while not atomic_load(shared_state, SHUTDOWN):
        task_range = atomic_load(shared_state, WORK_QUEUES + FIELD_SPACING * thread + QUEUE_RANGE)
        if task_range >> 32 != task_range & 0xFFFFFFFF:
            atomic_add(shared_state, COMPLETED_TASKS, _drain_queues(shared_state, thread))
            spin_count = 0
        elif spin_count > SPINS_BEFORE_SLEEP and not atomic_load(shared_state, BUSY):
            return
        _spin_once(shared_state, spin_count)
        spin_count += 1


def run_launches(shared_state: Pointer, launches: Pointer, length: int) -> None:
    """Run `length` words of launches in order; serially if the workers are already busy."""
    thread_count = shared_state[THREAD_COUNT]
    has_workers = thread_count > 1 and compare_exchange(shared_state, BUSY, 0, 1)
    position = 0
    while position < length:
        launch = offset(launches, position)
        kernel = launch[KERNEL]
        task_count = launch[TASK_COUNT]
        arguments = address_of(offset(launch, HEADER))
        position += launch[WORD_COUNT]
        if kernel == SKIP:
            position += launch[SKIPPED_WORDS] * load_word(launch[FLAG_ADDRESS])
        elif has_workers and launch[IS_PARALLEL]:
            initial_count = atomic_load(shared_state, COMPLETED_TASKS)
            for thread in range(thread_count - 1, -1, -1):
                queue = offset(shared_state, WORK_QUEUES + FIELD_SPACING * thread)
                queue[QUEUE_KERNEL] = kernel
                queue[QUEUE_ARGUMENTS] = arguments
                start = task_count * thread // thread_count
                stop = task_count * (thread + 1) // thread_count
                atomic_store(queue, QUEUE_RANGE, start << 32 | stop)
            worker_task_count = task_count - _drain_queues(shared_state, 0)
            spin_count = 0
            while atomic_load(shared_state, COMPLETED_TASKS) - initial_count < worker_task_count:
                _spin_once(shared_state, spin_count)
                spin_count += 1
        else:
            invoke(kernel, (arguments, types.int64(0), task_count))
    if has_workers:
        atomic_store(shared_state, BUSY, 0)
