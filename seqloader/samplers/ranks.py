"""Which rank this process is, and so which share of an epoch it takes.

A sampler that takes itself for the only rank gives every process all of the data, with no error.
So `RankedSampler` refuses to run where a launcher has started several and nobody has said which.

Under model parallelism several processes share each batch. The rank that counts, for the samples
and for the seeds, is then the one in the data-parallel group, which the user has to give.
"""

import os

import torch.distributed as dist

from seqloader.base.arguments import integer
from seqloader.base.stdlib import attributes_of
from seqloader.base.stored import fields
from seqloader.samplers.epochs import EpochSampler

# How many processes torchrun, Open MPI, MPICH and srun have started. They nest in that order, so
# the first that is set counts. SLURM_NTASKS will not do: sbatch sets it for a single process too.
_LAUNCHED = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size_and_rank() -> tuple[int, int]:
    return (dist.get_world_size(), dist.get_rank()) if is_distributed() else (1, 0)


def stated_rank(dataset: object) -> int | None:
    """The `data_parallel_rank` of a dataset that takes its own share, if it has been given one."""
    rank = attributes_of(dataset).get("data_parallel_rank")
    return None if rank is None else integer("data_parallel_rank", rank, 0)


class RankedSampler(EpochSampler):
    """The base of the samplers that share out an epoch among the ranks.

    It asks `torch.distributed` only when it is used, so it may be made before the process group.
    """

    _stored = fields(given="_given")

    def __init__(self, seed: int, num_replicas: int | None, rank: int | None) -> None:
        super().__init__(seed)
        if num_replicas is not None:
            integer("num_replicas", num_replicas, 1)
        if rank is not None:
            integer("rank", rank, 0)
        self._given = num_replicas, 0 if num_replicas == 1 and rank is None else rank
        if None not in self._given:
            self._size_and_rank()

    @property
    def num_replicas(self) -> int:
        return self._size_and_rank()[0]

    @property
    def rank(self) -> int:
        return self._size_and_rank()[1]

    def move_on(self) -> None:
        name = next(filter(os.environ.get, _LAUNCHED), None)
        is_one_of_several = name is not None and os.environ[name] not in ("0", "1")
        if is_one_of_several and self._given[0] is None and not is_distributed():
            raise ValueError(
                f"{name} says that there are several processes, but there is no process group, so "
                f"this {type(self).__name__} would give each all of the data. Call "
                "torch.distributed.init_process_group() first, or pass num_replicas= and rank=. "
                "If each is meant to have all of it, pass num_replicas=1."
            )
        super().move_on()

    def _size_and_rank(self) -> tuple[int, int]:
        (size, rank), (world_size, world_rank) = self._given, world_size_and_rank()
        if rank is None and size is not None and size != world_size:
            raise ValueError(
                f"num_replicas={size} needs a rank too, since this process is one of {world_size}."
            )
        size, rank = size or world_size, world_rank if rank is None else rank
        if rank >= size:
            raise ValueError(f"rank must be less than num_replicas={size}, not {rank}")
        return int(size), int(rank)
