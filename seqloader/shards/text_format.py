"""What CSV and JSON arrays share: they declare no types, so a scan looks at every value."""

import json
from collections.abc import Mapping

from seqloader.arrays.table_options import TableOptions
from seqloader.shards.arrow_entries import library
from seqloader.shards.blocks import Columns, FileIndex
from seqloader.shards.cache import Cache
from seqloader.shards.file_systems import File
from seqloader.shards.storage import Storage
from seqloader.shards.table_format import Summary, TableFormat

# In the metadata of a field, why the column is refused if it is wanted and has no given type.
DOUBT = b"doubt"


class TextFormat(TableFormat):
    """A scan checks the values against `dtypes`, and its index serves whoever gives no others."""

    def __init__(self, options: TableOptions) -> None:
        super().__init__(options)
        library()
        from seqloader.arrays.arrow_fields import arrow_type

        self.dtypes = {name: arrow_type(dtype.base) for name, dtype in options.dtypes.items()}
        self._checks = {name: str(kind) for name, kind in self.dtypes.items()}
        self.settings = json.dumps([options.text, self._checks], sort_keys=True)

    def accepts(self, index: FileIndex) -> bool:
        if not index.summary:
            return False
        text, checks = json.loads(Summary.decode(index.summary).settings)
        return bool(text == self.options.text and self._checks.items() <= checks.items())

    def prepare(
        self, indexes: Mapping[File, FileIndex], columns: Columns, storage: Storage, cache: Cache
    ) -> None:
        for text in dict.fromkeys(index.summary for index in indexes.values()):
            for field in Summary.decode(text).schema:
                is_open = field.name in (columns or [field.name]) and field.name not in self.dtypes
                if is_open and (doubt := (field.metadata or {}).get(DOUBT)):
                    raise ValueError(doubt.decode())
        with_rows = {file: index for file, index in indexes.items() if len(index.boundaries)}
        super().prepare(with_rows or indexes, columns, storage, cache)
