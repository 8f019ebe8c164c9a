"""A Dask client, and sending an object once to each of its workers."""

import asyncio
import concurrent.futures
import hashlib
import importlib
import io
import os
import pickle
import secrets
import sys
import weakref
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Self

import cloudpickle
import numpy as np

from seqloader.base.messages import add_note, type_name
from seqloader.integrations.library_internals import give_dask_its_own_generator
from seqloader.reading.mapped_files import reduce_to_file
from seqloader.samplers.blocks import BlockSource
from seqloader.workers import pickling

_SEND_ATTEMPTS = 3
_REMOVAL_SECONDS = 1.0
_removals: set[concurrent.futures.Future[None]] = set()  # those that are under way


class Pickled(NamedTuple):
    """A pickle for another machine, and the classes and functions that it holds copies of."""

    contents: bytes
    copied: list[Any]


def dumps(value: Any) -> Pickled:
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(value)
    # The pickler remembers what it has written, so this names the very same definitions.
    pickler.dump(pickling.remember_originals(pickler.copied))
    return Pickled(stream.getvalue(), pickler.copied)


def loads(contents: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(contents))
    value = unpickler.load()
    pickling.learn_originals(unpickler.load())
    return value


class _Pickler(cloudpickle.Pickler):
    """Pickles a dataset, with its mapped arrays as references to their files."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.copied: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return reduce_to_file(value)
        if isinstance(value, BlockSource):
            return value.reduce_for_worker(is_near=False)
        pickling.refuse_open_file(value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and pickling.is_definition(value):
            self.copied.append(value)
        return reduced


class Broadcast:
    """A pickle that each worker has under `name`, one that joins later too, while this lives.

    It is a plugin rather than scattered data, which is lost with its workers, and rather than a
    task's result, to whose worker Dask would send most of the jobs.
    """

    def __init__(self, client: Any, pickled: Pickled) -> None:
        plugins = importlib.import_module("seqloader.workers.dask_plugins")  # Dask is optional
        self.name = name = f"seqloader-{client.id}-{secrets.token_hex(8)}"
        self._copied = pickled.copied  # which replies may refer to
        weakref.finalize(self, _remove, client, name, os.getpid()).atexit = False
        try:
            client.register_plugin(plugins.Cleanup())
            _register(client, plugins.Holder(name, pickled.contents))
        except Exception as error:
            add_note(
                error,
                "Raised while sending the dataset to the Dask cluster, whose scheduler and workers "
                "must be running, with the same seqloader as here.",
            )
            raise


def _register(client: Any, plugin: Any) -> None:
    for _ in range(_SEND_ATTEMPTS - 1):
        with suppress(OSError):  # a worker died as it was sent
            client.register_plugin(plugin)
            return
    client.register_plugin(plugin)


def _remove(client: Any, name: str, owner: int) -> None:
    """It does not wait, since the garbage collector may call it on the client's own thread."""

    async def unregister() -> None:
        with suppress(Exception):  # the cluster may be what failed
            await client.scheduler.unregister_worker_plugin(name=name)

    if os.getpid() == owner and client.status == "running":
        removal = asyncio.run_coroutine_threadsafe(unregister(), client.loop.asyncio_loop)
        _removals.add(removal)
        removal.add_done_callback(_removals.discard)


def check_client(client: Any) -> None:
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(client, distributed.Client):
        raise TypeError(f"client must be a dask.distributed.Client, not a {type_name(client)}")
    if client.asynchronous:
        raise ValueError("client must be one that blocks. Make it without asynchronous=True.")


def refuse_workers_beside_client(num_workers: int | None) -> None:
    if num_workers:
        raise ValueError("Pass either client or num_workers: with a client, its workers compute.")


def count_workers(client: Any) -> int:
    """How many jobs a cluster can compute at once, which is one for each thread of each worker."""
    return sum(client.nthreads().values()) if client.status == "running" else 0


class Cluster:
    """The client of one loader or prefetch stage, and the dataset that it has last sent."""

    def __init__(self, client: Any) -> None:
        check_client(client)
        give_dask_its_own_generator()
        self.client = client
        self._latest: tuple[bytes, Broadcast] | None = None

    def broadcast_unless_same(self, pickled: Pickled) -> Broadcast:
        """The last broadcast if it has these very bytes, or else a new one."""
        digest, latest = hashlib.sha256(pickled.contents).digest(), self._latest
        if latest is None or latest[0] != digest:
            self._latest = latest = None  # so that the workers do not hold both
            self._latest = latest = digest, Broadcast(self.client, pickled)
        return latest[1]

    def close(self) -> None:
        """Let the workers drop the dataset, once no pool is using it."""
        self._latest = None
        # Dask logs errors if the cluster is shut down in the middle of one.
        concurrent.futures.wait(_removals.copy(), _REMOVAL_SECONDS)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self.client)

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            "A loader or a prefetch stage with client= cannot be pickled, as its Dask client "
            "cannot. Build it in the process that iterates it."
        )
