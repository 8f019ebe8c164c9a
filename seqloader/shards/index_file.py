"""The stored index of one folder, as it lies in the cache or is published beside the shards."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np

from seqloader.shards.blocks import FileIndex

PUBLISHED_NAME = "seqloader-index.npz"
_FORMAT, _VERSION = "seqloader-shards", 1


def encode(folder_key: str, indexes: Mapping[str, FileIndex]) -> bytes:
    files = [
        (name, size, version, len(boundaries), columns)
        for name, (size, version, boundaries, columns) in indexes.items()
    ]
    header = {"format": _FORMAT, "version": _VERSION, "folder": folder_key, "files": files}
    blocks = np.concatenate([np.empty((0, 4), "<i8"), *(i.boundaries for i in indexes.values())])
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez_compressed(buffer := io.BytesIO(), header=text, blocks=blocks)
    return buffer.getvalue()


def decode(data: bytes) -> tuple[str, dict[str, FileIndex]]:
    """The key of the folder in which an index was made, and each file's. It raises `ValueError`."""
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if (header["format"], header["version"]) != (_FORMAT, _VERSION):
                raise ValueError(f"its version is {header['version']}, so upgrade seqloader")
            blocks, files = arrays["blocks"].astype(np.int64, copy=False), header["files"]
        ends = list(accumulate((file[3] for file in files), initial=0))
        if blocks.shape != (ends[-1], 4):
            raise ValueError("it has the wrong number of blocks")
        return header["folder"], {
            name: FileIndex(size, version, blocks[start:stop], columns)
            for (name, size, version, _, columns), (start, stop) in zip(
                files, pairwise(ends), strict=True
            )
        }
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, OSError) as error:
        raise ValueError(f"it is damaged: {error}") from None
