"""What all formats share: a file's index, its blocks, and what a format does with them.

The index holds four numbers for each block: its samples, its bytes, their checksum, and its lines
or row groups. Where each sample starts is kept in the cache and not in the index, which keeps
that of a billion samples small.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from seqloader.base.messages import format_bytes
from seqloader.orders.order import Integers
from seqloader.shards.cache import Cache, Create
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage
from seqloader.shards.threads import THREADS
from seqloader.shards.urls import key_of

Columns = Sequence[str] | None
Progress = Callable[[int], object]  # takes a number of bytes of the file that have been read

# Changing this would change users' orders, and set indexes at odds with each other.
BLOCK_BYTES = 4_000_000
MAX_SAMPLE_BYTES = 1_000_000_000

_NAMES = (
    r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|rst|txt|cff))?",
    r"(md5|sha\d+|check)sums?(\.txt)?|.+\.(md5|sha\d+|crc|tar\.idx)",
    r"_success|_(common_)?metadata|_(started|committed)_\d+|.+_\$folder\$",
    r"(dataset_infos?|dataset_dict|info|meta|metadata|index|manifest|config|schema|stats|sizes)\.json",
    r"index\.html|thumbs\.db|desktop\.ini|seqloader-index\.npz(\.\d+\.part)?",
)
_NOT_DATA = re.compile("|".join(_NAMES), re.IGNORECASE)


class Boundary(NamedTuple):
    """The end of a block, as totals from the start of its file. It is one row of an index."""

    samples: int = 0
    offset: int = 0  # in bytes, once decompressed
    crc: int = 0  # of those bytes. For Parquet, of the footer.
    part: int = 0  # in lines. For Parquet, in row groups.


class FileIndex(NamedTuple):
    """What a scan of one version of a file has found."""

    size: int
    version: str
    boundaries: Integers  # a `Boundary` for each block
    columns: str = ""  # for Parquet, JSON with each one's share. For tar, why they must be named.
    summary: str = ""  # of a table's columns

    @classmethod
    def of(cls, file: File, ends: Sequence[Boundary], columns: str = "", summary: str = "") -> Self:
        rows = np.array(ends, np.int64).reshape(-1, len(Boundary._fields))
        return cls(file.size, file.version, rows, columns, summary)


class Block(NamedTuple):
    """Some consecutive samples of a file, which are fetched together."""

    file: File
    start: Boundary
    end: Boundary

    @property
    def length(self) -> int:
        return self.end.samples - self.start.samples

    def entry_name(self, variant: str | None = None) -> str:
        """What the cache calls it."""
        return f"{key_of(*self.file, *self.start, *self.end, variant)}.block"


class OpenBlock(ABC):
    """A block that is ready to read. Called with a row of the block, it gives that sample."""

    @abstractmethod
    def __call__(self, row: int) -> Any: ...

    def take(self, rows: Sequence[int]) -> list[Any]:
        return list(map(self, rows))

    def labels(self, rows: Sequence[int]) -> tuple[str, Sequence[int | str]] | None:
        """How a user finds some samples in their file, as ("line", [7, 8]). None means by row."""
        return None


class Format(ABC):
    """A kind of file: how to scan one for its index, fetch a block, and read its samples."""

    name: str
    bytes_per_sample = 0  # that the cache holds, beyond the samples themselves
    variant: str | None = None  # tells its entries from those of the same blocks with other options

    @abstractmethod
    def scan(self, file: File, storage: Storage, cache: Cache, progress: Progress) -> FileIndex: ...

    @abstractmethod
    def fetcher(
        self, block: Block, columns: Columns, storage: Storage, cache: Cache
    ) -> Callable[[Create], None]:
        """What writes a block's entry in the cache. That runs under the entry's lease."""

    @abstractmethod
    def open(self, entry: memoryview, block: Block, columns: Columns) -> OpenBlock: ...

    def accepts(self, index: FileIndex) -> bool:
        """Whether an index has all that it needs. If not, the file is scanned again."""
        return True

    def scans_at_once(self, is_remote: bool) -> int:
        """How many files to scan side by side. Most scans spend their time waiting for reads."""
        return THREADS

    def prepare(
        self, indexes: Mapping[File, FileIndex], columns: Columns, storage: Storage, cache: Cache
    ) -> None:
        """Look at all the files of a dataset together, before any is read."""

    def share_of(self, file: File, index: FileIndex, columns: Columns) -> float:
        """The share of a file's bytes that is fetched for some columns."""
        return 1.0

    def is_read_in_place(self, file: File) -> bool:
        return False


def too_large(what: str) -> ValueError:
    return ValueError(
        f"{what} is over {format_bytes(MAX_SAMPLE_BYTES)}, which is the most for one sample. If "
        "the file is not damaged, keep such data in files of its own, and their names in the shard."
    )


class IndexMismatchError(OSError):
    """Raised when a file that has not changed gives other bytes than its scan saw."""


def damaged(file: File) -> IndexMismatchError:
    return IndexMismatchError(
        f"{file.name} does not hold the bytes that its index describes. They were damaged on their "
        "way, now or when it was scanned, so the cache has dropped that index. Call open_shards() "
        "again. If this recurs, an index published beside the file is out of date, so delete it, "
        "or else the file, the server or the disk is at fault."
    )


def is_not_data(name: str) -> bool:
    """Whether a file of this name, such as a README, lies beside data and holds none."""
    return _NOT_DATA.fullmatch(name) is not None
