"""The dataset that `open_shards` returns.

`Shards` turns indices into blocks and rows, and leaves the fetching to its `BlockReader`. It also
sees to it that the cache is large enough for a shuffle, and that no stored pickle holds
credentials.
"""

import io
import logging
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from seqloader.arrays.arrow_rows import ArrowTable, Visit, arranger, categories_of, whole_column
from seqloader.arrays.table_options import TableOptions
from seqloader.base.arguments import as_indices
from seqloader.base.messages import add_note, format_bytes, warn
from seqloader.base.progress import progress_bar
from seqloader.base.stored import stored_as
from seqloader.caching.corpus import CorpusFile, corpus_files
from seqloader.caching.fingerprint.parts import OpenedFile, Step, contents_of
from seqloader.caching.origins import Place, places_in
from seqloader.compat.released import add_old_names
from seqloader.orders.lanes import LANES, WINDOW_BYTES, Blocks, working_set
from seqloader.orders.order import Integers
from seqloader.reading.fields import as_length, check_columns, stored_column, stored_zone
from seqloader.reading.picks import Picks
from seqloader.reading.recognition import Recognition
from seqloader.reading.tables import NotATable, Table
from seqloader.reading.take import table_of
from seqloader.samplers.blocks import BlockSource
from seqloader.shards.arrow_entries import ArrowRows, pieces_in
from seqloader.shards.blocks import Columns
from seqloader.shards.cache import Cache, CacheFullError
from seqloader.shards.digests import checksums_of, digest, layout_of
from seqloader.shards.file_systems import File
from seqloader.shards.index import forget, indexes_of, publish
from seqloader.shards.listing import common_format, list_files
from seqloader.shards.parquet import Parquet
from seqloader.shards.partitions import partitions_of
from seqloader.shards.reader import BlockReader
from seqloader.shards.storage import Storage
from seqloader.shards.table_format import TableFormat
from seqloader.shards.urls import Access, is_remote, key_of, server_of
from seqloader.stages.base import Identity

_logger = logging.getLogger("seqloader")
_DEFAULT_LIMIT = 20_000_000_000
_AHEAD_BYTES = 64_000_000  # of a read in order
_OVERHEAD_BYTES = 4096  # of an entry in the cache, at most
_WASTE_TO_WARN_OF = 20  # bytes fetched for each byte used
# How this process has opened each remote dataset, by checksum and endpoint, for pickles to use.
_opened_with: dict[tuple[str, str], Access] = {}


class Arguments(NamedTuple):
    """What `open_shards` was given. A pickle holds these in place of the data."""

    access: Access
    columns: tuple[str, ...] | None
    cache_dir: str
    cache_limit: int | None
    max_errors: int = 0
    options: TableOptions = TableOptions()


@stored_as("Shards")
class Shards(BlockSource, Dataset[Any], Sequence[Any]):
    """The samples of tar, Parquet, CSV or other files, as one sequence. `open_shards` makes it.

    A pickle names the files and holds no credentials. It opens them when it is first used, so a
    checkpoint that holds one loads wherever the data is.

    Attributes:
        errors: the files that `max_errors` has left out, each with its error.
    """

    _is_open = False
    _lacks_secrets = False

    def __init__(
        self, arguments: Arguments, checksum: str | None = None, files: list[File] | None = None
    ) -> None:
        self._arguments = (urls, options), columns, folder, limit, _, table = arguments
        self._storage, self._cache = Storage(options), Cache(Path(folder), limit or _DEFAULT_LIMIT)
        self._files = files or list_files(urls, self._storage, Path(folder), checksum is None)
        self._format = common_format(self._files, table, self._storage)
        self.errors: dict[str, ValueError] = {}
        self._indexes = indexes_of(
            self._files, self._format, self._storage, self._cache, self._pass_over
        )
        self._files = [file for file in self._files if file in self._indexes]
        if not self._files:
            raise next(iter(self.errors.values()))
        self._prepare(columns)
        self._reader = BlockReader(
            self._files, self._indexes, self._format, columns, self._storage, self._cache
        )
        counts, sizes = self._reader.counts, self._reader.sizes
        self.blocks, self.ends = Blocks(counts, sizes), counts.cumsum()
        self._starts, self._sample_bytes = self.ends - counts, sizes / np.maximum(counts, 1)
        self.is_fetched = self._reader.is_fetched
        self.layout = layout_of(self._files, self._indexes, self.blocks, self.is_fetched)
        checksums = checksums_of(self._files, self._indexes, columns)
        self._checksum = checksums[0]
        if checksum not in (None, *checksums):
            raise ValueError(
                f"The files at {arguments.access.name} have changed since this dataset was opened. "
                "Call open_shards() again."
            )
        if limit is None:
            self._cache.limit = max(_DEFAULT_LIMIT, 2 * self._room_to_shuffle(LANES))
        self.cache_limit = self._cache.limit
        # A cache that holds everything wastes nothing, and the start of a shuffle proves nothing.
        self._used_bytes, self._waste_bytes = 0.0, math.inf
        if self.is_fetched and sizes.sum() > self.cache_limit:
            self._waste_bytes = 2 * min(self.cache_limit, max(10**9, self._room_to_shuffle(LANES)))
        largest = (sizes if self.is_fetched else 8 * counts).max(initial=0)
        self._check_limit(2 * int(largest) + self._room_for_index(), "Reading")
        for each in checksums if is_remote(urls) else ():
            _opened_with[each, arguments.access.endpoint()] = arguments.access
        self._is_open = True

    if not TYPE_CHECKING:  # which would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            if self._is_open or name not in _SET_BY_OPENING:
                raise AttributeError(f"'Shards' object has no attribute {name!r}")
            self._find_secrets()
            if self._lacks_secrets:
                raise PermissionError(
                    f"The shards at {self._arguments.access.name} come from a pickle, "
                    "which holds no credentials. First call open_shards() in this process, with "
                    "the same files, columns and endpoint, and with your storage_options or signed "
                    "URLs. This dataset will then read with those."
                )
            vars(self).update(vars(Shards(self._arguments, self._checksum)))
            return vars(self)[name]

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice | list | range) or getattr(key, "ndim", 0) > 0:
            return Identity(self)[key]
        return self.__getitems__([operator.index(key)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        picks = self._picks(wanted := as_indices(indices, len(self)))
        if blocks := self._reader.together(picks.chunks):
            return picks.each(blocks)
        samples: list[Any] = [None] * len(wanted)
        listed = wanted.tolist()
        for number, places in picks.by_chunk().items():
            start = self._starts.item(number)
            rows = [listed[place] - start for place in places]
            for place, sample in zip(places, self._reader.open(number).take(rows), strict=True):
                samples[place] = sample
        return samples

    def __iter__(self) -> Iterator[Any]:
        for number, count in self._blocks_in_order():
            for row in range(count):
                yield self._reader.open(number)(row)

    def __repr__(self) -> str:
        if not self._is_open:
            return f"<shards at {self._arguments.access.name}, not yet opened>"
        size = format_bytes(sum(file.size for file in self._files))
        files = f"{len(self._files):,} {self._format.name} file{'s' * (len(self._files) != 1)}"
        return f"<{len(self):,} samples in {files}, {size}, at {self._arguments.access.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        access = self._arguments.access
        lacks_secrets = self._lacks_secrets or (is_remote(access.urls) and access.has_secrets())
        return self._reduce(access.public(), lacks_secrets, None)

    def reduce_for_worker(self, is_near: bool = True) -> tuple[Any, ...]:
        self._find_secrets()
        # Another machine has inodes of its own, so it must look at files on disk for itself.
        is_listed = self._is_open and (is_near or all(server_of(file.url) for file in self._files))
        files = list(map(tuple, self._files)) if is_listed else None
        return self._reduce(self._arguments.access, self._lacks_secrets, files)

    def __copy__(self) -> Self:
        vars(copy := object.__new__(type(self))).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.__copy__()  # nothing that it gives out can change it

    @property
    def files(self) -> list[str]:
        """The paths or URLs of the files in their order, without any credentials."""
        return [file.name for file in self._files]

    def file_of(self, index: int) -> str:
        """The path or URL of the file that a sample is in."""
        return self._reader.block(self._locate(index)[0]).file.name

    def place_of(self, index: int) -> str:
        number, row = self._locate(index)
        block, found = self._reader.block(number), None
        with suppress(OSError, ValueError):
            if self._reader.is_at_hand(number):
                found = self._reader.open(number).labels([row])
        unit, [label] = found or ("row", [block.start.samples + row])
        return f"{block.file.name}, {unit} {label!r}"

    def _locate(self, index: int) -> tuple[int, int]:
        """A sample's block, and its row in that."""
        [wanted] = as_indices([index], len(self))
        number = int(self.ends.searchsorted(wanted, "right"))
        return number, int(wanted - self._starts[number])

    def publish_index(self) -> list[str]:
        """Write the index into each of the shards' folders, and return where it now lies.

        Whoever opens those folders, or copies of them, then need not scan the files.
        """
        return publish(self._indexes, self._storage)

    def _pass_over(self, file: File, error: ValueError) -> None:
        """Leave out a file that cannot be indexed, or raise its error if that is one too many."""
        self.errors[file.name] = error
        if len(self.errors) > (most := self._arguments.max_errors):
            cure = "To leave out the files that cannot be read, pass max_errors= to open_shards()."
            add_note(
                error, f"This is one bad file more than max_errors={most} allows." if most else cure
            )
            raise error
        _logger.warning("%s is left out. %s", file.name, error.with_traceback(None))

    def _prepare(self, columns: Columns) -> None:
        indexes = {file: self._indexes[file] for file in self._files}
        try:
            self._format.prepare(indexes, columns, self._storage, self._cache)
        except ValueError:
            if isinstance(self._format, Parquet):  # a column's name may have come damaged
                forget(self._files[0], indexes[self._files[0]], self._cache)
            raise

    def _options(self) -> list[object]:
        """What decides the samples, beside the files."""
        return [self._arguments.columns, *filter(None, [self._format.variant])]

    def _picks(self, indices: Integers) -> Picks:
        """Where some samples lie, which are about to be read."""
        picks = Picks(indices, self._starts)
        if self._waste_bytes < math.inf:
            self._used_bytes += self._sample_bytes[picks.owners].sum()
            most = max(self._waste_bytes, _WASTE_TO_WARN_OF * self._used_bytes)
            if self._reader.fetched_bytes > most:
                self._warn_of_waste()
        return picks

    def _visit(self, indices: Integers) -> Iterator[Visit]:
        """A table's rows: at once if their blocks can be open together, or else block by block."""
        picks = self._picks(indices)
        try:
            if blocks := self._reader.together(picks.chunks):
                yield pieces_in(blocks, self._starts, picks), picks, None
                return
            for number, places in picks.by_chunk().items():
                own = Picks(indices[places], self._starts)
                yield pieces_in({number: self._reader.open(number)}, self._starts, own), own, places
        except Exception as error:  # each file system has errors of its own
            raise NotATable.after("opening a block", error) from error

    @property
    def categories(self) -> dict[str, list[Any]]:
        """For each column that comes as codes, the values that those stand for."""
        return categories_of(self._format.fields if isinstance(self._format, TableFormat) else ())

    def lengths(self, name: str) -> NDArray[Any]:
        """A field's lengths, or its values if they are numbers. The cache keeps them."""
        versions = [(file.name, file.size, file.version) for file in self._files]
        entry = f"{key_of(digest(versions, *self._options()), name, 'lengths')}.index"
        if (data := self._cache.read(entry)) is not None:
            return np.load(io.BytesIO(data))  # type: ignore[no-any-return]
        lengths = self._column(name, as_lengths=True)
        if lengths.dtype.kind in "iuf" and lengths.nbytes < self.cache_limit // 10:
            np.save(buffer := io.BytesIO(), lengths)
            with suppress(CacheFullError):
                self._cache.update(entry, lambda _: buffer.getvalue())
        return lengths

    def fetch_ahead(self, numbers: Sequence[int]) -> None:
        self._reader.fetch_ahead(numbers)

    def check_room(self, lanes: int, others: Sequence[BlockSource]) -> None:
        sharing = [each for each in others if isinstance(each, Shards)]
        sharing = [self, *(each for each in sharing if each._cache.folder == self._cache.folder)]
        needed = sum(each._room_to_shuffle(lanes * n) for each, n in Counter(sharing).items())
        self._check_limit(needed, "Mixing" if len(sharing) > 1 else "Shuffling")

    def findings(self) -> list[tuple[str, bool, str]]:
        held = f"{format_bytes(self._cache.trim())} of {format_bytes(self.cache_limit)}"
        if not self.is_fetched:
            return [
                ("shards read in place", True, "these are on disk, so they get a full shuffle"),
                ("block cache", True, f"{held} in {self._cache.folder}, for offsets only"),
            ]
        mean = float(self.blocks.sizes.mean()) if len(self) else 1
        window = (
            f"a shuffle has at least {LANES} lanes, each with a window of about "
            f"{format_bytes(max(WINDOW_BYTES, mean))}, over {len(self.ends):,} "
            f"block{'s' * (len(self.ends) != 1)} of about "
            f"{format_bytes(mean)}"
        )
        needs = f"a shuffle needs {format_bytes(self._room_to_shuffle(LANES))}"
        return [
            ("shards fetched by block", True, window),
            ("block cache", True, f"{held} in {self._cache.folder}; {needs}"),
        ]

    def _reduce(
        self, access: Access, lacks_secrets: bool, files: list[tuple[Any, ...]] | None
    ) -> tuple[Any, ...]:
        more = self._arguments.max_errors, *self._arguments.options
        arguments = access.urls, *self._arguments[1:4], access.options, *more
        return _reopen_shards, (arguments, self._checksum, lacks_secrets, files)

    def _find_secrets(self) -> None:
        """Take the credentials with which this process has opened the same data and server."""
        if self._lacks_secrets:
            key = self._checksum, self._arguments.access.endpoint()
            if access := _opened_with.get(key):
                self._arguments = self._arguments._replace(access=access)
                self._lacks_secrets = False

    def _blocks_in_order(self) -> Iterator[tuple[int, int]]:
        """Each block's number and length, with the next few being fetched."""
        sizes = self.blocks.sizes.cumsum()
        lasts = sizes.searchsorted(sizes + min(self.cache_limit // 4, _AHEAD_BYTES), "right")
        for number, count in enumerate(self.blocks.counts.tolist()):
            if self.is_fetched:
                self.fetch_ahead(range(number, lasts[number]))
            yield number, count

    def _column(self, name: str, as_lengths: bool) -> NDArray[Any]:
        """One field of every sample, or its lengths. No other column of a table is fetched."""
        options = self._arguments.options.only([name])
        narrow = Shards(
            self._arguments._replace(columns=(name,), options=options), files=self._files
        )
        title = f"Reading the {'lengths' if as_lengths else 'values'} of {name!r}"
        in_order = narrow._blocks_in_order()
        blocks = progress_bar(title, "block", len(self.ends), in_order, only_if_slow=True)
        opened = ((narrow._reader.open(number), count) for number, count in blocks)
        if isinstance(form := narrow._format, TableFormat) and form.fields[0].path == (name,):
            pieces = (piece for block, _ in opened for piece in cast(ArrowRows, block).pieces)
            return whole_column(form.fields, pieces, as_lengths)
        lengths = ([as_length(block(row)[name]) for row in range(count)] for block, count in opened)
        return np.concatenate(list(lengths))

    def _room_for_index(self) -> int:
        return _OVERHEAD_BYTES * 4 + 200 * len(self._files) + 16 * len(self.ends)

    def _room_to_shuffle(self, lanes: int) -> int:
        return working_set(self.blocks.sizes + _OVERHEAD_BYTES, lanes) + self._room_for_index()

    def _check_limit(self, needed: int, purpose: str) -> None:
        if needed > self.cache_limit:
            shuffling = self._room_to_shuffle(LANES) if self.is_fetched else 0
            more = f", or {_rounded_up(shuffling)} to shuffle them" if shuffling > needed else ""
            raise ValueError(
                f"{purpose} the shards at {self._arguments.access.name} needs a cache_limit of "
                f"at least {_rounded_up(needed)}{more}, and it is {format_bytes(self.cache_limit)}."
            )

    def _warn_of_waste(self) -> None:
        self._waste_bytes = math.inf
        warn(
            f"Reading {format_bytes(self._used_bytes)} of {self!r} has fetched "
            f"{format_bytes(self._reader.fetched_bytes)}, since this order jumps from block to "
            "block. Use shuffle=True or sampler=ShardSampler(shards), transform with "
            "Pipeline(shards).map(), or give the cache room for all of the data."
        )


_SET_BY_OPENING = {
    *BlockSource.__annotations__,
    *("_storage", "_cache", "_files", "_format", "_indexes", "_reader"),
    *("_used_bytes", "_waste_bytes", "_starts", "_sample_bytes", "errors"),
}
# multiprocessing's pickles go to child processes, and are never stored.
ForkingPickler.register(Shards, Shards.reduce_for_worker)


@table_of.register(Shards)
def _table_of_shards(shards: Shards, found: Recognition) -> Table:
    if found.is_tracing:
        raise NotATable("it reads shards, of which a trace would fetch blocks in vain")
    if not (isinstance(form := shards._format, TableFormat) and len(shards)):
        raise NotATable(f"{form.name} shards are read by sample")
    fields = form.fields
    return ArrowTable(fields, len(shards), shards._visit, arranger(fields), is_cheap=False)


@contents_of.register(Shards)
def _contents_of_shards(shards: Shards) -> Iterator[Step]:
    """What a sample cache's fingerprint hashes. That watches the files on disk for itself."""
    versions = []
    for file in shards._files:
        if is_local := not server_of(file.url):
            yield "", OpenedFile(file.url, file.on_disk())
        versions.append((file.name, file.size, file.stamp if is_local else file.version))
    yield "", digest(versions, *shards._options()).encode()


@corpus_files.register(Shards)
def _files_of_shards(shards: Shards, is_watched: bool) -> list[CorpusFile]:
    files, partitions = [], partitions_of(shards._files)  # whose types the other files decide
    for file in shards._files:
        version = file.stamp if is_watched and not server_of(file.url) else file.version
        its = digest(file.name, file.size, version, partitions.get(file), shards._options())
        files.append(CorpusFile(file.url, its, int(shards._indexes[file].boundaries[-1:, 0].sum())))
    return files


@places_in.register(Shards)
def _places_in_shards(shards: Shards, positions: Sequence[int]) -> list[Place]:
    wanted = as_indices(positions, len(shards))
    places: dict[int, Place] = {}
    for number, slots in Picks(wanted, shards._starts).by_chunk().items():
        block, rows = shards._reader.block(number), wanted[slots] - shards._starts[number]
        found = shards._reader.open(number).labels(rows.tolist())
        unit, labels = found or ("row", (rows + block.start.samples).tolist())
        places.update(zip(slots, zip(repeat(block.file.name), repeat(unit), labels), strict=True))
    return [places[slot] for slot in range(len(wanted))]


@stored_column.register(Shards)
def _stored_column(shards: Shards, name: str | None, as_lengths: bool) -> Any:
    if isinstance(form := shards._format, TableFormat):
        if name is None or (name,) not in [field.path for field in form.fields]:
            return None
        return shards.lengths(name) if as_lengths else shards._column(name, as_lengths)
    has_field = as_lengths and isinstance(first := shards[0], dict) and name in first
    return shards.lengths(name) if name and has_field else None


@check_columns.register(Shards)
def _check_columns(*datasets: Shards) -> None:
    for form in (shards._format for shards in datasets):
        for field in form.incomplete() if isinstance(form, TableFormat) else ():
            if field.needs_fill:
                raise field.missing()


@stored_zone.register(Shards)
def _stored_zone(shards: Shards, name: str) -> str | None:
    fields = shards._format.fields if isinstance(shards._format, TableFormat) else ()
    return next((field.zone for field in fields if field.name == name), None)


@stored_as("reopen_shards")
def _reopen_shards(
    stored: tuple[Any, ...],
    checksum: str,
    lacks_secrets: bool = False,
    files: list[tuple[Any, ...]] | None = None,
) -> Shards:
    urls, columns, folder, limit, options, *more = stored
    arguments = Arguments(Access(urls, options), columns, folder, limit, *more[:1])
    arguments = arguments._replace(options=TableOptions(*more[1:]))
    if files is not None:
        return Shards(arguments, checksum, [File(*each) for each in files])
    shards = object.__new__(Shards)
    shards._arguments, shards._checksum, shards._lacks_secrets = arguments, checksum, lacks_secrets
    return shards


def _rounded_up(size: int) -> str:
    unit = 10 ** max(0, len(str(size)) - 3)
    return format_bytes(-(-size // unit) * unit if size < 1e9 else -(-size // 10**8) * 10**8)


add_old_names(__name__)
