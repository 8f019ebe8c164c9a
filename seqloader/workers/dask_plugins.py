"""The Dask plugins behind a `Broadcast`. Only a program that has a client imports this module."""

import asyncio
import threading
from contextlib import suppress
from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin


class Holder(WorkerPlugin):
    """Keeps a pickle on a worker, along with whatever that worker makes of it."""

    def __init__(self, name: str, contents: bytes) -> None:
        self.name = name
        self.contents = contents
        self.loaded: Any = None
        self.runners: dict[int, Any] = {}  # by thread

    def teardown(self, worker: Any) -> None:
        while self.runners:  # on threads, as the worker's event loop must not wait
            threading.Thread(target=self.runners.popitem()[1].close, daemon=True).start()


class Cleanup(SchedulerPlugin):
    """Removes the holders of a client that has gone, since a killed program cannot."""

    name = "seqloader-cleanup"
    idempotent = True

    def __init__(self) -> None:
        self._removals: set[asyncio.Task[Any]] = set()

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in list(scheduler.worker_plugins):
            if name.startswith(f"seqloader-{client}-"):
                task = asyncio.create_task(_remove(scheduler, name))
                self._removals.add(task)  # the loop holds a task only weakly
                task.add_done_callback(self._removals.discard)


async def _remove(scheduler: Any, name: str) -> None:
    with suppress(OSError, ValueError):  # a worker has gone, or the client was first after all
        await scheduler.unregister_worker_plugin(None, name)
