"""Reading the blocks of some indexed files through the cache, and fetching others ahead.

A block is fetched by whichever process first needs it, or by a background thread that has been told
what comes next. It is then mapped. A mapped block cannot leave the cache, so each is let go soon
after its last read, and an idle worker keeps none.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

import numpy as np

from seqloader.base.generators import BackgroundThread
from seqloader.orders.order import Integers
from seqloader.reading.bad_shards import blame, earlier_failure
from seqloader.shards.blocks import (
    Block,
    Boundary,
    Columns,
    Format,
    IndexMismatchError,
    OpenBlock,
)
from seqloader.shards.cache import Cache, CacheFullError, Create
from seqloader.shards.file_systems import File
from seqloader.shards.index import Indexes, forget
from seqloader.shards.storage import Storage
from seqloader.shards.threads import JobQueue

_OFFSETS_KEPT_BYTES = 64_000_000  # in each process, for files that are read in place
_AHEAD_RETRY_SECONDS = 3  # after which it is left to whoever needs the block
_owners = itertools.count()

_IDLE_SECONDS = 0.25
_MAX_OPEN = 200  # each takes a file descriptor


class BlockReader:
    """The blocks of some files, numbered from the first file's first."""

    def __init__(
        self,
        files: Sequence[File],
        indexes: Indexes,
        form: Format,
        columns: Columns,
        storage: Storage,
        cache: Cache,
    ) -> None:
        self._files, self._format, self._columns = files, form, columns
        self._indexes, self._storage, self._cache = indexes, storage, cache
        self._boundaries = [indexes[file].boundaries for file in files]
        per_file = np.array(list(map(len, self._boundaries)))
        self._firsts = per_file.cumsum() - per_file
        self.counts = self._differences(0)
        shares = [form.share_of(file, indexes[file], columns) for file in files]
        self.sizes = (self._differences(1) * np.repeat(shares, per_file)).astype(np.int64)
        self.sizes += form.bytes_per_sample * self.counts
        self.is_fetched = not all(map(form.is_read_in_place, files))
        self.fetched_bytes = 0  # by this process
        self._owner = next(_owners)
        self._queues: dict[int, JobQueue] = {}  # by process
        self.name_of = lru_cache(4096)(self._name_of)
        most = _OFFSETS_KEPT_BYTES // (1000 + 8 * int(self.counts.max(initial=0)))
        self._in_place = lru_cache(max(1, most))(self._open)

    def block(self, number: int) -> Block:
        owner = int(self._firsts.searchsorted(number, "right")) - 1
        rows, own = self._boundaries[owner], number - int(self._firsts[owner])
        start = Boundary(*rows[own - 1].tolist()) if own else Boundary()
        return Block(self._files[owner], start, Boundary(*rows[own].tolist()))

    def open(self, number: int) -> OpenBlock:
        """What gives each sample of a block. Hold only one at a time, or room may never come."""
        if not self.is_fetched:
            return self._in_place(number)
        key = self._owner, number
        return OPEN.recent.get(key) or OPEN.get(key, partial(self._open, number))

    def is_at_hand(self, number: int) -> bool:
        """Whether a block can be opened without a fetch."""
        return not self.is_fetched or self._cache.touch(self.name_of(number))

    def together(self, numbers: Sequence[int]) -> dict[int, OpenBlock]:
        """Those blocks if they stay open together, as a shuffle's do, or else none.

        Nothing is held while one is opened, as that could keep the cache from making room.
        """
        if not self.is_fetched:
            return {}
        if blocks := OPEN.together(self._owner, numbers):
            return blocks
        closed = [n for n in numbers if (self._owner, n) not in OPEN]
        self._fetch_first([n for n in closed if not earlier_failure(self.name_of(n))], False)
        if len(numbers) >= _MAX_OPEN // 2 or self.sizes[numbers].sum() >= self._cache.limit:
            return {}
        for number in numbers:
            self.open(number)
        return OPEN.together(self._owner, numbers)

    def fetch_ahead(self, numbers: Sequence[int]) -> None:
        wanted = set(numbers)
        OPEN.close(lambda key: key[0] == self._owner and key[1] not in wanted)
        self._fetch_first(numbers, drop_others=True)

    def _fetch_first(self, numbers: Sequence[int], drop_others: bool) -> None:
        now = time.time()
        missing = [number for number in numbers if not self._cache.touch(self.name_of(number))]
        if len(missing) > 1 or drop_others:
            jobs = {number: partial(self._fetch_ahead, number, now) for number in missing}
            self._queues.setdefault(os.getpid(), JobQueue()).put_first(jobs, drop_others)

    def _fetch_ahead(self, number: int, wanted_at: float) -> None:
        if not self._cache.touch(name := self.name_of(number)):
            storage = self._storage.retrying_for(_AHEAD_RETRY_SECONDS)
            self._cache.add_ahead(name, self._fetcher(number, storage), wanted_at)

    def _open(self, number: int) -> OpenBlock:
        block, name = self.block(number), self.name_of(number)
        if failure := earlier_failure(name):
            raise failure
        try:
            if (entry := self._cache.view(name)) is None:
                entry = self._cache.get(name, self._fetcher(number, self._storage), OPEN.close)
            return self._format.open(entry, block, self._columns)
        except (OSError, ValueError) as error:
            if isinstance(error, IndexMismatchError):  # so that the next opening scans the file
                forget(block.file, self._indexes[block.file], self._cache)
            # Only the cache's own errors, such as a full disk, have a number.
            if not isinstance(error, CacheFullError) and getattr(error, "errno", None) is None:
                blame(error, block.file.name, name)
            raise

    def _fetcher(self, number: int, storage: Storage) -> Callable[[Create], None]:
        fetch = self._format.fetcher(self.block(number), self._columns, storage, self._cache)

        def counted(create: Create) -> None:
            fetch(create)
            self.fetched_bytes += int(self.sizes[number])

        return counted

    def _name_of(self, number: int) -> str:
        return self.block(number).entry_name(self._format.variant)

    def _differences(self, field: int) -> Integers:
        totals = np.concatenate([rows[:, field] for rows in self._boundaries])
        firsts, differences = self._firsts[self._firsts < len(totals)], np.diff(totals, prepend=0)
        differences[firsts] = totals[firsts]
        return differences


class OpenBlocks:
    """Mapped blocks by their owner and number: those read in this period, and in the one before."""

    def __init__(self) -> None:
        self.recent: dict[tuple[int, int], OpenBlock] = {}
        self._older: dict[tuple[int, int], OpenBlock] = {}
        self._lock = threading.Lock()
        self._is_watched = False

    def __contains__(self, key: tuple[int, int]) -> bool:
        return key in self.recent or key in self._older

    def get(self, key: tuple[int, int], open_block: Callable[[], OpenBlock]) -> OpenBlock:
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

    def together(self, owner: int, numbers: Iterable[int]) -> dict[int, OpenBlock]:
        """Those blocks if all have been read in this period, or else none."""
        recent = self.recent
        try:
            return {number: recent[owner, number] for number in numbers}
        except KeyError:
            return {}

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
