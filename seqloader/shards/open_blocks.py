"""The blocks that this process has mapped. Each is let go soon after its last read.

A mapped block cannot leave the cache, so an idle worker must not keep any.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from seqloader.base.generators import BackgroundThread

_IDLE_SECONDS = 0.25
_MAX_OPEN = 200  # each takes a file descriptor


class OpenBlocks:
    """Mapped blocks by their owner and number: those read in this period, and in the one before."""

    def __init__(self) -> None:
        self.recent: dict[tuple[int, int], Any] = {}
        self._older: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()
        self._is_watched = False

    def __contains__(self, key: tuple[int, int]) -> bool:
        return key in self.recent or key in self._older

    def get(self, key: tuple[int, int], open_block: Callable[[], Any]) -> Any:
        if (block := self._older.pop(key, None)) is None:
            block = open_block()
        with self._lock:
            if len(self.recent) >= _MAX_OPEN // 2:
                self._older, self.recent = self.recent, {}
            self.recent[key] = block
            if not self._is_watched:
                BackgroundThread(target=self._watch, name="seqloader-blocks", daemon=True).start()
                self._is_watched = True
        return block

    def close(self, is_done: Callable[[tuple[int, int]], bool] = bool) -> None:
        for blocks in (self.recent, self._older):
            for key in filter(is_done, list(blocks)):
                blocks.pop(key, None)

    def _watch(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                self._older, self.recent = self.recent, {}
                if not self._older:
                    self._is_watched = False
                    return


def _forget_parents() -> None:
    OPEN.close()
    vars(OPEN).update(vars(OpenBlocks()))


OPEN = OpenBlocks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents)
