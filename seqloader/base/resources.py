"""The cores and the memory that this process may use, as far as its system tells.

`num_workers="auto"` stays within these. A container's limits are in its cgroups, which
`os.cpu_count()` knows nothing of, and the ranks on one machine have to share what there is.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# As torchrun, Open MPI, MPICH and Slurm give it.
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)
# The limit, the usage and the cache that can be reclaimed, in cgroups version 2 and version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Cores(NamedTuple):
    """This rank's share of the cores, and what limits it."""

    share: float
    source: str


def usable_cores() -> Cores:
    """The cores that this rank's affinity, its cgroups' quotas and the other ranks leave to it."""
    own, ranks = _affinity(0), ranks_on_this_machine()
    # A launcher may have bound each rank to cores of its own, out of those that it has.
    shared = float(len(own | _affinity(os.getppid())) if ranks > 1 else len(own))
    quota = min(_cpu_quotas(), default=math.inf)
    source = f"a quota of {quota:g} core(s)" if quota < shared else f"{shared:g} core(s)"
    share = min(quota, shared) / ranks
    if len(own) < share:
        return Cores(len(own), f"{len(own)} core(s)")
    return Cores(share, source if ranks == 1 else f"{source} for {ranks} ranks")


def ranks_on_this_machine() -> int:
    """As the launcher says, or else one for each GPU if there is a process group."""
    for name in _LOCAL_SIZES:
        if (value := os.environ.get(name, "")).isdecimal():
            return max(1, int(value))
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    return min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())


def free_memory() -> float:
    """The bytes that this rank may still take, or infinity if the system does not say."""
    free = [_fields(PROC / "meminfo").get("MemAvailable:", math.inf) * 1024]
    for group in _cgroups("memory"):
        for limit, usage, cache in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no limit reads "max"
                reclaimable = _fields(group / "memory.stat").get(cache, 0)
                used = int((group / usage).read_text()) - reclaimable
                free.append(int((group / limit).read_text()) - used)
    return max(0.0, min(free)) / ranks_on_this_machine()


def memory_of(process_id: int) -> float:
    """The bytes that a forked process adds to its parent's, or 0 if the system does not say."""
    fields = _fields(PROC / str(process_id) / "smaps_rollup")
    return (fields.get("Private_Dirty:", 0) + fields.get("Pss_Shmem:", 0)) * 1024


def seconds_waiting_for_a_core() -> float:
    """How long this thread has been ready to run without running. Only Linux says."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


def _affinity(process_id: int) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        with suppress(OSError):
            return os.sched_getaffinity(process_id)
    return set() if process_id else set(range(os.cpu_count() or 1))


def _cpu_quotas() -> Iterator[float]:
    for group in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no limit reads "max", or -1
                text = " ".join((group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period


def _cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's cgroup and those above it, whose limits all apply."""
    with suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                inner = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / each for each in (inner, *inner.parents))


def _fields(path: Path) -> dict[str, float]:
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
