"""Joins the MPI job that a launcher started, if one did."""

from __future__ import annotations

import importlib
import os
from typing import Any

from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import placement

# How Open MPI, MPICH and Intel MPI, MVAPICH and Slurm's srun tell a process the size of its job.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def _launched() -> int | None:
    """The size of the job. PMIx says only that there is one, which gives None."""
    for name in _SIZES:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return None if "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ or "PMI_PORT" in os.environ else 1


def communicator() -> Any:
    """None for a process that is alone."""
    size = _launched()
    if size == 1:
        return None
    try:
        mpi, threads = importlib.import_module("mpi4py.MPI"), importlib.import_module("threadpoolctl")
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"This process is one of several that a launcher started, but they cannot reach each other without mpi4py "
            f'({error}). Install rnnx\'s mpi extra, as in `pip install ".[mpi]"`, or start a single process.'
        ) from None
    world = mpi.COMM_WORLD.Dup()
    if size not in (None, world.size):
        raise DeviceError(
            f"The launcher started {size} processes, but MPI joined {world.size}: mpi4py uses another MPI than the "
            "launcher's. Use that MPI's own mpiexec, or with srun, name its interface, as in --mpi=pmi2."
        )
    host = world.Split_type(mpi.COMM_TYPE_SHARED)
    placement.local_rank, cores = host.rank, placement.usable_cores()
    # A launcher may have bound the ranks already. Only those that still have the same cores divide them.
    sharers = [rank for rank, theirs in enumerate(host.allgather(cores)) if theirs == cores]
    threads.threadpool_limits(placement.share_cores(sharers.index(host.rank), len(sharers)))
    host.Free()
    return world if world.size > 1 else None
