"""The formats that hold tables. Their blocks are decoded to Arrow, and cached as converted fields.

A scan notes each file's columns in its index. When the files are opened together, those give every
column one type, and a block is converted to it as it is fetched.
"""

import base64
import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import numpy as np

from seqloader.arrays.arrow_rows import arranger
from seqloader.arrays.table_options import TableOptions
from seqloader.base.progress import progress_bar
from seqloader.shards.arrow_entries import ArrowRows, library, write_entry
from seqloader.shards.blocks import (
    Block,
    Boundary,
    Columns,
    FileIndex,
    Format,
    IndexMismatchError,
    OpenBlock,
)
from seqloader.shards.cache import Cache, Create
from seqloader.shards.file_systems import File
from seqloader.shards.partitions import partitions_of
from seqloader.shards.storage import Storage
from seqloader.shards.threads import map_in_threads
from seqloader.shards.urls import is_remote, key_of

if TYPE_CHECKING:
    import pyarrow as pa

    from seqloader.arrays.arrow_fields import Field

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # as pandas writes it
_RANGE = b"range"  # in the metadata of a column that is no more than its start and its step
Result = TypeVar("Result")
Decode = Callable[[], Iterator["pa.RecordBatch"]]


class Unreadable(ValueError):
    """Bytes that make no sense, though they may have when they were sent. They get a second try."""


class Summary(NamedTuple):
    """What a scan finds of one file's columns."""

    schema: "pa.Schema"
    incomplete: Sequence[str] = ()  # the fields that are known to have nulls
    settings: str = ""  # the options that the scan depended on
    extra: str = ""  # the format's own

    def with_index(self, rows: int) -> Self:
        """With a column for a named index that pandas saved as just a start, a stop and a step."""
        schema = self.schema
        for index in (schema.pandas_metadata or {}).get("index_columns", ()):
            name = index.get("name") if isinstance(index, dict) else None
            if (
                name is not None
                and str(name) not in schema.names
                and len(range(index["start"], index["stop"], index["step"])) == rows
            ):
                said = {_RANGE: f"{index['start']} {index['step']}"}
                schema = schema.append(library().field(str(name), "int64", metadata=said))
        return self._replace(schema=schema)

    def encode(self) -> str:
        # pandas and Spark describe each file anew there, which would keep equal schemas apart.
        schema = base64.b64encode(self.schema.remove_metadata().serialize()).decode()
        return json.dumps([schema, sorted(self.incomplete), self.settings, self.extra])

    @classmethod
    @lru_cache(maxsize=256)
    def decode(cls, text: str) -> Self:
        schema, *rest = json.loads(text)
        return cls(library().ipc.read_schema(library().py_buffer(base64.b64decode(schema))), *rest)


class TableFormat(Format):
    """The base of Parquet, CSV and the like. Each dataset has its own, for its options."""

    settings = ""
    fields: "list[Field]"

    def __init__(self, options: TableOptions) -> None:
        self.options = options

    @abstractmethod
    def decoder(
        self, block: Block, summary: Summary, schema: "pa.Schema", storage: Storage, cache: Cache
    ) -> Decode:
        """What gives a block's rows in bounded pieces, with the columns of `schema`.

        That has the dataset's types, with the user's dtypes. Values of other types are cast later.
        """

    def estimate(self, block: Block, summary: Summary, schema: "pa.Schema") -> int:
        """About how many bytes those columns of a block have."""
        return (block.end.offset - block.start.offset) * len(schema) // len(summary.schema)

    def accepts(self, index: FileIndex) -> bool:
        return bool(index.summary)  # which an earlier release's index lacks

    def prepare(
        self, indexes: Mapping[File, FileIndex], columns: Columns, storage: Storage, cache: Cache
    ) -> None:
        pyarrow = library()
        from seqloader.arrays.arrow_fields import fields_of

        as_text = [name for name, it in self.options.all_dtypes().items() if it.kind not in "iuf"]
        self._indexes, self.partitions = indexes, partitions_of(list(indexes), as_text)
        found: dict[str, dict[pa.Field, File]] = {}
        examples: dict[str, File] = {}
        for file, index in indexes.items():
            examples.setdefault(index.summary, file)
        for text, file in examples.items():
            for field in Summary.decode(text).schema:
                found.setdefault(field.name, {}).setdefault(field, file)
        # As in pyarrow, a file's own column comes before its folder's.
        self._partitioned: dict[str, pa.DataType] = {}
        for partition in self.partitions.values():
            for name, value in partition.items():
                if name not in found and (value is not None or name not in self._partitioned):
                    self._partitioned[name] = (
                        pyarrow.int64() if type(value) is int else pyarrow.string()
                    )
        names = [*found, *self._partitioned]
        if unknown := [name for name in columns or () if name not in names]:
            raise ValueError(
                f"{next(iter(indexes)).name} has no column {unknown[0]!r}. It has {names}."
            )
        self.schema = pyarrow.schema(
            self.common_field(name, found[name])
            if name in found
            else (name, self._partitioned[name])
            for name in columns or [name for name in names if not _UNNAMED_INDEX.fullmatch(name)]
        )
        fields = fields_of(self.schema, self.options)
        self.fields = [self._with_categories(field, storage, cache) for field in fields]
        self._arrange = arranger(self.fields)
        self.variant = hashlib.sha256(f"{self.fields}{self.settings}".encode()).hexdigest()

    def incomplete(self) -> Iterator["Field"]:
        """The fields of which some file's index says that they have nulls, or that it lacks."""
        summaries = list(map(Summary.decode, {index.summary for index in self._indexes.values()}))
        for field in self.fields:
            if (name := field.path[0]) in self._partitioned:
                values = (self.partitions.get(file, {}).get(name) for file in self._indexes)
                if None in values:
                    yield field
            elif any(
                field.name in it.incomplete or name not in it.schema.names for it in summaries
            ):
                yield field

    def fetcher(
        self, block: Block, columns: Columns, storage: Storage, cache: Cache
    ) -> Callable[[Create], None]:
        decode, estimate = self._decoder(block, self.schema.names, storage, cache)

        def write(create: Create) -> None:
            with closing(decode()) as batches:
                write_entry(batches, self.fields, block, create, estimate, cache.limit)

        return lambda create: twice(partial(write, create))

    def open(self, entry: memoryview, block: Block, columns: Columns) -> OpenBlock:
        return ArrowRows(entry, self.fields, self._arrange)

    def common_field(self, name: str, fields: Mapping["pa.Field", File]) -> "pa.Field":
        """A column of the dataset, from each of its types in the files, with an example."""
        from seqloader.arrays.arrow_fields import plain_type

        first, *others = fields
        if not (kinds := {plain_type(field.type) for field in others} - {plain_type(first.type)}):
            return first
        pyarrow = library()
        schemas = [pyarrow.schema([(name, kind)]) for kind in (plain_type(first.type), *kinds)]
        try:
            common = pyarrow.unify_schemas(schemas, promote_options="permissive")
            return first.with_type(common.field(0).type)
        except pyarrow.ArrowException:
            if name in self.options.dtypes:
                return first
        other = next(field for field in others if plain_type(field.type) in kinds)
        raise ValueError(
            f"The column {name!r} is of {first.type} in {fields[first].name}, and of {other.type} "
            f"in {fields[other].name}. Give it one type, as in dtypes={{{name!r}: str}}, or leave "
            "it out of columns=."
        )

    def _decoder(
        self, block: Block, names: Sequence[str], storage: Storage, cache: Cache
    ) -> tuple[Callable[[], "Generator[pa.RecordBatch, None, None]"], int]:
        """What gives those columns of a block, its folders' among them, and about their bytes."""
        from seqloader.arrays.arrow_fields import arrow_type

        pyarrow, summary = library(), Summary.decode(self._indexes[block.file].summary)
        ranges = {f.name: it for f in summary.schema if (it := (f.metadata or {}).get(_RANGE))}
        stored = set(summary.schema.names) - set(ranges)
        own = [self.schema.field(name) for name in names if name in stored]
        for place, field in enumerate(own):
            if field.name in self.options.dtypes and not field.type.num_fields:
                own[place] = field.with_type(arrow_type(self.options.dtypes[field.name].base))
        schema, partition = pyarrow.schema(own), self.partitions.get(block.file, {})
        constants = {n: partition.get(n) for n in names if n in self._partitioned}
        decode = self.decoder(block, summary, schema, storage, cache) if own else None

        def batches() -> "Generator[pa.RecordBatch, None, None]":
            nothing = [pyarrow.record_batch([pyarrow.nulls(block.length)], [""])]
            first = block.start.samples
            for batch in decode() if decode else nothing:
                rows, first = np.arange(first, first + len(batch)), first + len(batch)
                for name in set(ranges).intersection(names):
                    start, step = map(int, ranges[name].split())
                    batch = batch.append_column(name, pyarrow.array(start + step * rows))
                for name, value in constants.items():
                    zeros = pyarrow.repeat(pyarrow.scalar(0, pyarrow.int8()), len(batch))
                    values = pyarrow.array([value], self._partitioned[name])
                    coded = pyarrow.DictionaryArray.from_arrays(zeros, values)
                    batch = batch.append_column(
                        name, pyarrow.nulls(len(batch)) if value is None else coded
                    )
                yield batch

        return batches, self.estimate(block, summary, schema)

    def _with_categories(self, field: "Field", storage: Storage, cache: Cache) -> "Field":
        """A field with its categories. Finding them reads its column, so the cache keeps them."""
        from seqloader.arrays.arrow_fields import with_categories

        given = self.options.categories.get(field.name)
        if field.categories is None or (given is not None and field.fill is not None):
            return field
        found = set[object]()

        def add(block: Block) -> None:
            for batch in self._decoder(block, field.path[:1], storage, cache)[0]():
                found.update(field.distinct(batch))

        def make(create: Create) -> None:
            blocks = [
                Block(file, Boundary(*start), Boundary(*end))
                for file, index in self._indexes.items()
                for start, end in pairwise([(), *index.boundaries.tolist()])
            ]
            title = f"Finding the categories of {field.name!r}"
            with progress_bar(title, "block", len(blocks), only_if_slow=True) as bar:
                map_in_threads(
                    lambda block: (twice(partial(add, block)), bar.update()), blocks, is_far
                )
            create(len(data := json.dumps(list(found)).encode())).write(data)

        is_far = is_remote(file.url for file in self._indexes)
        versions = [key_of(*file) for file in self._indexes]
        name = key_of(
            "",
            versions,
            self.settings,
            field.path,
            str(self.schema.field(field.path[0]).type),
            str(field.wanted),
            field.fill is None,  # which decides whether a CSV file's empty text is a value
        )
        return with_categories(field, given, json.loads(bytes(cache.get(f"{name}.index", make))))


def twice(attempt: Callable[[], Result]) -> Result:
    """Try again before a file is blamed for bytes that may have been spoilt on their way."""
    try:
        return attempt()
    except (Unreadable, IndexMismatchError):
        pass
    try:
        return attempt()
    except Unreadable as error:
        raise ValueError(*error.args) from None
