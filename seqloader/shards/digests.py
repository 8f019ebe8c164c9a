"""How a pickle and a loader's state recognise the same shards later. Both store these values."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Sequence

from seqloader.orders.lanes import Blocks
from seqloader.shards.blocks import Columns
from seqloader.shards.file_systems import File, bare_tag
from seqloader.shards.index import Indexes


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def checksums_of(files: Sequence[File], indexes: Indexes, columns: Columns) -> list[str]:
    """What a pickle checks, on any machine: today's checksum, and then earlier releases'."""
    totals = [indexes[file].boundaries[-1:, :3].tolist() for file in files]
    stamps = [(file.name, file.size, file.stamp) for file in files]
    bare = [(name, size, bare_tag(stamp)) for name, size, stamp in stamps]
    return [digest(bare, columns, totals), digest(stamps, columns, totals), digest(stamps, columns)]


def layout_of(files: Sequence[File], indexes: Indexes, blocks: Blocks, is_fetched: bool) -> str:
    """What a loader's state checks, to know that its indices still mean the same samples.

    It holds for a copy elsewhere, and for a file on disk in which a line is corrected.
    """
    names = [file.name for file in files]
    shared = os.path.commonprefix(names)  # noqa: RUF071  # these may be URLs
    folder = len(re.sub(r"[^/\\]*$", "", shared))
    lengths = [indexes[file].boundaries[-1:, 0].tolist() for file in files]
    names = [name[folder:].replace("\\", "/") for name in names]
    checksum = zlib.crc32(json.dumps([names, lengths]).encode())
    for numbers in blocks[:2] if is_fetched else ():
        checksum = zlib.crc32(numbers.astype("<i8").data, checksum)
    how = "fetched by block" if is_fetched else "read in place"
    return f"{len(names):,} from {names[0]} to {names[-1]}, {how}, checksum {checksum:08x}"
