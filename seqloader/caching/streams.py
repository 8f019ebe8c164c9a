"""Reading an iterable into a cache: once, in batches, and from where a killed build had got to."""

import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, MappingView
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from seqloader.base.messages import add_note, type_name
from seqloader.caching import directory
from seqloader.caching.building import Build
from seqloader.reading.reachable import reachable

_IDENTIFYING = 8  # how many of its first inputs a stream is recognised by


class InputBatch(NamedTuple):
    """The inputs of one call of a batched function."""

    positions: range
    inputs: list[Any] | None = None  # None if whoever computes can read them by index
    checksum: int = 0  # of a stream's inputs, up to the last of these


class Stream:
    """One pass over an iterable, whose first inputs can be looked at beforehand.

    It calls `iter()` only once, as a second pass might go on where the first had stopped.
    """

    def __init__(self, iterable: Iterable[Any], batch_size: int) -> None:
        self._batches = _batches_of(iter(iterable), batch_size)
        self._read_ahead: list[InputBatch] = []
        self.head: list[Any] = []
        while len(self.head) < _IDENTIFYING and (batch := next(self._batches, None)):
            self._read_ahead.append(batch)
            self.head += batch.inputs or ()
        if not self.head:
            raise ValueError(
                f"This {type_name(iterable)} gave no inputs. If it is used up, make a new one."
            )
        self.head_checksum = _checksum(self.head[:_IDENTIFYING], 0)

    def rest_for(self, build: Build) -> Iterator[InputBatch]:
        """The batches that a build lacks. Those that it has are read again, and must match."""
        batches = chain(self._read_ahead, self._batches)
        if build.inputs:
            last = next((each for each in batches if each.positions.stop >= build.inputs), None)
            if not last or (last.positions.stop, last.checksum) != (build.inputs, build.checksum):
                directory.clear(build.path, keep=set())
                raise ValueError(
                    f"The unfinished cache in {build.path.parent} cannot be resumed, because the "
                    f"first {build.inputs:,} inputs are no longer those that it was begun with. It "
                    "has been deleted. Run this again, with a new iterable, to build it afresh."
                )
        return batches


def check_has_fingerprint(iterable: Any) -> None:
    """Refuse an iterable that hides where its items come from."""
    for path, part in reachable(inputs=iterable):
        is_named_file = isinstance(part, io.IOBase) and os.path.isfile(
            str(getattr(part, "name", ""))
        )
        is_opaque = isinstance(part, Iterator | MappingView)
        if is_opaque and not (is_named_file or isinstance(part, IterableDataset)):
            raise TypeError(
                f"{path} is a {type_name(part)}, which has no fingerprint, so a later call could "
                'not tell whether the data has changed. Pass a key, such as key="corpus-v1", and '
                "change it whenever the data or the function does."
            )


def _batches_of(inputs: Iterator[Any], size: int) -> Iterator[InputBatch]:
    start, checksum, has_ended = 0, 0, False
    while not has_ended:
        batch: list[Any] = []
        try:
            # Not `islice`, whose call to `iter()` would rewind a dataset that is its own iterator.
            for _ in range(size):
                batch.append(next(inputs))
        except StopIteration:
            has_ended = True
        except Exception as error:
            add_note(error, f"Raised while reading input {start + len(batch)}.")
            raise
        if batch:
            checksum = _checksum(batch, checksum)
            yield InputBatch(range(start, start := start + len(batch)), batch, checksum)


def _checksum(inputs: list[Any], earlier: int) -> int:
    # Unlike a pickle, JSON is the same for equal values in every process.
    try:
        text = json.dumps(inputs, skipkeys=True, default=_as_json)
    except (RecursionError, ValueError):  # an input holds itself
        text = str(len(inputs))
    return zlib.crc32(text.encode(), earlier)


def _as_json(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        value = value.detach().flatten().contiguous().view(torch.uint8).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.hasobject else zlib.crc32(value.tobytes())
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    return {name: getattr(value, name, None) for name in getattr(value, "__match_args__", ())}
