"""The processes that train together: a single process, or the ranks of an MPI communicator."""

import atexit
import os
import signal
import sys
import time
from types import TracebackType
from typing import Any

import numpy as np

from optim.extras import require
from optim.runtime import Array, namespace, on_gpu, to_host

from ..core.devices import copy_into, get_device
from ..core.views import get_address
from .options import Communicator

_JOB_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# Operation codes. That of an all-reduce is its number of bytes.
_ALL_GATHER = -1
_BROADCAST = -2
_EXIT = -3


class ProcessGroup:
    """A single process. In a larger group, all ranks must make the same calls in the same order."""

    rank = 0
    size = 1
    local_rank = 0  # among the ranks on this host

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Every rank's `value`."""
        return [value]

    def broadcast[Value](self, value: Value) -> Value:
        """The `value` of rank 0."""
        return value

    def all_reduce(self, array: Array) -> None:
        """Replace a contiguous array by its sum over the ranks."""


class MpiProcessGroup(ProcessGroup):
    """The ranks compare an operation code before each collective, to detect one that diverged."""

    def __init__(self, comm: Communicator) -> None:
        self.mpi = require("mpi4py.MPI", extra="mpi")
        self.comm = comm.Dup()
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self.host = self.mpi.Get_processor_name()
        self.local_rank = self.all_gather(self.host)[: self.rank].count(self.host)
        self._nccl_communicators: dict[int | None, Any] = {}  # by device
        self._original_excepthook = sys.excepthook
        sys.excepthook = self._report_and_abort
        atexit.register(self._announce_exit)

    def all_gather[Value](self, value: Value) -> list[Value]:
        self._synchronize_operation(_ALL_GATHER)
        return self.comm.allgather(value)

    def broadcast[Value](self, value: Value) -> Value:
        self._synchronize_operation(_BROADCAST)
        return self.comm.bcast(value)

    def all_reduce(self, array: Array) -> None:
        self._synchronize_operation(array.nbytes)
        if not on_gpu(array):
            self.comm.Allreduce(self.mpi.IN_PLACE, array)
            return
        cuda = namespace(array).cuda
        device_id = get_device(array)
        with cuda.Device(device_id) as device:
            if device_id not in self._nccl_communicators:
                self._nccl_communicators[device_id] = self._create_nccl_communicator(
                    device.pci_bus_id
                )
            if (nccl_communicator := self._nccl_communicators[device_id]) is None:
                total = to_host(array)
                self.comm.Allreduce(self.mpi.IN_PLACE, total)
                copy_into(array, total)
            else:
                dtype = cuda.nccl.NCCL_FLOAT64 if array.itemsize == 8 else cuda.nccl.NCCL_FLOAT32
                address = get_address(array)
                stream = cuda.get_current_stream()
                nccl_communicator.allReduce(
                    address, address, array.size, dtype, cuda.nccl.NCCL_SUM, stream.ptr
                )

    def _create_nccl_communicator(self, pci_bus_id: str) -> object:
        """An NCCL communicator, or None if NCCL is missing or two ranks share a GPU."""
        try:
            from cupy.cuda import nccl

            is_available = nccl.available
        except ImportError:
            is_available = False
        locations = self.all_gather((self.host, pci_bus_id) if is_available else None)
        if None in locations or len(set(locations)) < self.size:
            return None
        unique_id = self.broadcast(nccl.get_unique_id() if self.rank == 0 else None)
        return nccl.NcclCommunicator(self.size, unique_id, self.rank)

    def _synchronize_operation(self, operation: int) -> None:
        operations = np.empty(self.size, np.int64)
        self.comm.Allgather(np.array([operation], np.int64), operations)
        if (operations != operation).any():
            exited_ranks = np.flatnonzero(operations == _EXIT)
            cause = (
                f"rank {exited_ranks[0]} ended early"
                if exited_ranks.size
                else "the ranks called different collective operations"
            )
            print(f"nnmod: {cause}, so the job ends", file=sys.stderr)
            self._abort_job()

    def _announce_exit(self) -> None:
        if not self.mpi.Is_finalized():
            self._synchronize_operation(_EXIT)

    def _report_and_abort(
        self, error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._original_excepthook(error_type, error, traceback)
        self._abort_job()

    def _abort_job(self) -> None:
        _flush_output()
        if not self.mpi.Is_finalized():
            self.mpi.COMM_WORLD.Abort(1)


_groups: list[tuple[Communicator, MpiProcessGroup]] = []


def _is_started_by_mpiexec() -> bool:
    return "PMIX_RANK" in os.environ or any(
        os.environ.get(n, "1") != "1" for n in _JOB_SIZE_VARIABLES
    )


@atexit.register
def _end_job_after_early_error() -> None:
    """MPICH does not notice a rank that fails before MPI starts, unless a signal ends it."""
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if has_failed and _is_started_by_mpiexec() and "mpi4py.MPI" not in sys.modules:
        _flush_output()
        os.kill(os.getpid(), signal.SIGTERM)


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.5)  # mpiexec discards output that it has not forwarded when the job ends


def get_process_group(comm: Communicator | None = None) -> ProcessGroup:
    """The group of a communicator; by default all of the job's ranks, if there is an MPI job."""
    if comm is None and (_is_started_by_mpiexec() or "mpi4py.MPI" in sys.modules):
        comm = require("mpi4py.MPI", extra="mpi").COMM_WORLD
    if comm is not None and not hasattr(comm, "Get_size"):
        raise TypeError(f"comm must be an mpi4py communicator, got {comm!r}")
    if comm is None or comm.Get_size() == 1:
        return ProcessGroup()
    if not any(registered is comm for registered, _ in _groups):
        _groups.append((comm, MpiProcessGroup(comm)))
    return next(group for registered, group in _groups if registered is comm)
