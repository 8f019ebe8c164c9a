"""What `client=` stands for: workers on other machines, behind the interface of a pool.

Nothing here knows Dask. When one of its clients turns up, `integrations/dask_cluster.py` is
imported as a plugin, and registers on `backend_for`.
"""

import multiprocessing
import pickle
from functools import singledispatch
from multiprocessing.context import BaseContext
from typing import Any, NoReturn, Protocol, Self

from seqloader.base.dispatch import why_no_plugin
from seqloader.base.messages import type_name
from seqloader.workers.jobs import WorkerConfig
from seqloader.workers.pool import WorkerPool


class Backend(Protocol):
    """One loader's or prefetch stage's use of a cluster's client."""

    def count_workers(self) -> int:
        """How many jobs the cluster can compute at once."""

    def check_sampler(self, sampler: object) -> None:
        """Refuse a sampler whose seeded order the client would disturb."""

    def start(
        self, config: WorkerConfig, is_persistent: bool, start_method: str | None
    ) -> WorkerPool:
        """A pool with one queue for all the workers. With no `start_method` they are threads."""

    def close(self) -> None:
        """Let the workers drop the dataset, once no pool is using it."""


@singledispatch
def backend_for(client: object) -> Backend:
    raise TypeError(f"client must be a dask.distributed.Client, not a {type_name(client)}")


def refuse_workers_beside_client(num_workers: int | None) -> None:
    if num_workers:
        raise ValueError("Pass either client or num_workers: with a client, its workers compute.")


class Cluster:
    """A client and its backend. It can be deep-copied, and says why it cannot be pickled."""

    def __init__(self, client: Any) -> None:
        if reason := why_no_plugin(type(client)):
            raise RuntimeError(f"This client cannot be used, as {reason}")
        self.client = client
        self.backend = backend_for(client)

    def start(
        self, config: WorkerConfig, is_persistent: bool, threads: bool, context: BaseContext | None
    ) -> WorkerPool:
        method = None if threads else (context or multiprocessing.get_context()).get_start_method()
        return self.backend.start(config, is_persistent, method)

    def close(self) -> None:
        self.backend.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self.client)

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            "A loader or a prefetch stage with client= cannot be pickled, as its Dask client "
            "cannot. Build it in the process that iterates it."
        )
