"""`map_to_cache`: caching what a function makes of each batch of some inputs.

It builds an ordinary cache, with a `ChunkMaker` of its own. A batch may give any number of samples,
which is why a build's journal counts inputs and not samples. Workers read a sequence by index. Any
other iterable is read once, in the building process, which sends its batches to the workers.

Lists of integers in the function's result are stored as arrays, which are several times smaller and
quicker to read.
"""

import copy
import io
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Sized
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from seqloader.base.arguments import check_callable, check_sequence, integer, local_folder
from seqloader.base.messages import add_note, name_of, type_name
from seqloader.base.seqtools_views import original_error
from seqloader.batches.memory import NUMPY_DTYPES
from seqloader.caching import directory
from seqloader.caching.building import Build
from seqloader.caching.cache import BuildOptions, open_or_build
from seqloader.caching.cached import CachedDataset
from seqloader.caching.chunks import Chunk, Replaced, Work, error_line
from seqloader.caching.corpus import corpus_files
from seqloader.caching.directory import DamagedCacheError, read_manifest
from seqloader.caching.growth import Plan
from seqloader.caching.identity import Identity, check_key, shallow_copies
from seqloader.caching.origins import has_shards, note_on
from seqloader.caching.skipping import Skipper, result_of
from seqloader.caching.storage.conversions import snapshot
from seqloader.caching.storage.encoding import Encoder
from seqloader.compat.caches import spans_files
from seqloader.reading.composites import source_name, unwrapped
from seqloader.reading.reachable import reachable
from seqloader.stages.base import Stage
from seqloader.stages.iterators import stray_stop
from seqloader.stages.replacement import note_of
from seqloader.workers.failures import Failure

_PROBED_INPUTS = 4

_IDENTIFYING = 8  # how many of its first inputs a stream is recognised by

Dtypes = dict[Any, np.dtype[Any]]  # by field, and under None for all the others

# A mask needs only a byte, and torch's losses refuse any narrower labels.
_USUAL = {None: "int32", "attention_mask": "int8", "special_tokens_mask": "int8", "labels": "int64"}
_ADVICE = "Return a list of samples, or a dict with a list for each field."


def map_to_cache(
    function: Callable[[list[Any]], Any],
    inputs: Any,
    directory: str | os.PathLike[str],
    *,
    batch_size: int = 1000,
    dtype: Any = None,
    key: str | int | None = None,
    num_workers: int = 0,
    client: Any = None,
    progress: bool = True,
    max_errors: int = 0,
) -> CachedDataset:
    """Call a function on each batch of some inputs, once, and return its samples from mapped files.

    It is `cache` for work such as tokenising, which is quicker by the batch, and in which an input
    may give several samples or none. It finds, rebuilds and resumes a cache as `cache` does.
    Over shards, each call gets the inputs of one file, and a later build maps only the files that
    are new or have changed.

    Args:
        function: takes a list of inputs. It returns or yields any number of samples, or returns a
            mapping with a column for each field, as a Hugging Face tokenizer does. It must keep
            nothing from one call to the next.
        inputs: a sequence, or any other iterable.
        directory: where the cache is kept. Each needs its own.
        batch_size: how many inputs each call gets.
        dtype: what lists of integers are stored and read back as, as numpy arrays: one integer
            dtype, or a dict of them by field. The default is int32. Unless a dict names them,
            `attention_mask` and `special_tokens_mask` are int8, and `labels` are int64.
        key: what tells this cache from others, in place of a fingerprint of the inputs and the
            function. An iterator needs one, as does whatever reads from a server.
        num_workers: how many processes call the function. With 0, this one does.
        client: a `dask.distributed.Client`, whose workers call it instead.
        progress: whether to show a progress bar while building.
        max_errors: how many inputs may fail to read, or make the function raise. Each is left out,
            logged and listed in the result's `errors`. One more raises.
    """
    check_callable("function", function)
    check_key(key)
    path = local_folder("directory", directory)
    title = f"Mapping {source_name(inputs)} with {name_of(function)}"
    options = BuildOptions(title, "input", num_workers, client, progress, max_errors).checked()
    inputs, size = unwrapped(inputs), integer("batch_size", batch_size, 1)
    is_stream, dtypes = _is_stream(inputs), dtypes_from(dtype)
    if is_stream and key is None:
        check_has_fingerprint(inputs)
    is_of_shards = not is_stream and has_shards(inputs)
    mapping = _BatchedMap(inputs, function, dtypes, is_of_shards, options.max_errors)
    trials = _Trials(mapping, size)
    dtype_names = ", ".join(sorted(f"{name or 'others'}: {each}" for name, each in dtypes.items()))
    settings = {"batch_size": size, "dtype": dtype_names}
    files = corpus_files(inputs, key is None) if is_of_shards else []
    with suppress(DamagedCacheError):  # which is reported as it is rebuilt
        files = [] if files and spans_files(read_manifest(path), len(inputs)) else files
    identity = Identity(trials, key, None if is_stream else len(inputs), settings, files)
    if is_stream:
        stream = Stream(inputs, size)
        identity.head = stream.head_checksum
        identity.probe_with(trials, trials.with_sources([stream.head]))
        identity.probe.is_good = lambda position: False  # it cannot be read again
        mapping = mapping._replace(inputs=None)  # workers are sent their batches instead
    else:
        probed = shallow_copies(trials) if options.has_workers else trials
        identity.probe_with(probed, trial=probed.at)
        identity.probe.is_good = probed.is_good

    def work_for(build: Build, plan: Plan) -> Work:
        if is_stream:
            return Work(mapping, stream.rest_for(build), None, is_read_here=True)
        return Work(mapping, map(InputBatch, plan.to_compute(len(inputs), size)), len(inputs))

    return open_or_build(path, identity, work_for, options)


def _is_stream(inputs: object) -> bool:
    is_indexed = isinstance(inputs, Sized) and hasattr(inputs, "__getitem__")
    if isinstance(inputs, str | bytes | Mapping) or not (
        is_indexed or isinstance(inputs, Iterable)
    ):
        raise TypeError(
            f"inputs must be a sequence or an iterable of inputs, not a {type_name(inputs)}. Pass "
            "a list, a dataset, an open file, or one split of a DatasetDict."
        )
    if isinstance(inputs, IterableDataset) or not is_indexed:
        return True
    check_sequence(inputs, "map_to_cache()")
    return False


class InputBatch(NamedTuple):
    """The inputs of one call of a batched function."""

    positions: range
    inputs: list[Any] | None = None  # None if whoever computes can read them by index
    checksum: int = 0  # of a stream's inputs, up to the last of these


class _BatchedMap(NamedTuple):
    """A function and its inputs, as a `ChunkMaker` that makes a chunk of each batch."""

    inputs: Any
    function: Callable[[list[Any]], Any]
    dtypes: Dtypes
    has_shards: bool
    max_errors: int

    @property
    def dataset(self) -> dict[str, object]:
        return {"function": self.function, "inputs": self.inputs}

    def compute(self, batch: InputBatch) -> Chunk:
        samples, errors = self.samples_of(batch)
        good = [position for position in batch.positions if position not in errors]
        note = note_on(good, self.inputs if self.has_shards else None)
        bad = [self._left_out(position, errors[position]) for position in sorted(errors)]
        try:
            return Chunk(Encoder().encode(samples), bad, batch.positions.stop, batch.checksum, note)
        except TypeError as error:
            add_note(error, f"It came of {self.locate(batch)}.")
            raise

    def locate(self, batch: InputBatch) -> str:
        first, last = batch.positions[0], batch.positions[-1]
        return f"input {first}" if first == last else f"inputs {first} to {last}"

    def _left_out(self, position: int, error: Exception) -> tuple[Replaced, Failure]:
        note = note_of(self.inputs, position, error, None)
        return Replaced(position, None, error_line(note.cause, note.file)), note.failure

    def samples_of(
        self, batch: InputBatch, copy_deeply: bool = False
    ) -> tuple[list[Any], dict[int, Exception]]:
        """A batch's samples, and by position the errors of the inputs that it leaves out."""

        def call(inputs: list[Any]) -> list[Any]:
            # A function may well edit the dicts that it gets, which must not change the data.
            inputs = [each.copy() if type(each) is dict else each for each in inputs]
            if copy_deeply:
                with suppress(Exception):
                    inputs = copy.deepcopy(inputs)
            return samples_in(result_of(self.function, inputs), self.dtypes)

        skipper = Skipper(self.max_errors, self.inputs)
        try:
            if batch.inputs:
                inputs = dict(zip(batch.positions, batch.inputs, strict=True))
            else:
                inputs = skipper.read(batch.positions)
            return skipper.map(call, inputs), skipper.bad
        except StopIteration as error:
            raise stray_stop(f"Mapping {self.locate(batch)}") from error
        except Exception as caught:
            cause = original_error(caught)
            add_note(cause, f"Raised while mapping {self.locate(batch)}.")
            if isinstance(cause, TypeError) and "list indices must be" in str(cause):
                add_note(cause, 'A batch is a list: write [each["text"] for each in batch].')
            raise cause from cause.__cause__


class _Trials(Stage):
    """The inputs and the function as a dataset, which is what an `Identity` examines.

    Item i is the samples that a few inputs from i on give, so that a hit need not map whole
    batches.
    """

    label = "map_to_cache"

    def __init__(self, mapping: _BatchedMap, batch_size: int) -> None:
        self.sequence = mapping.inputs
        self._mapping = mapping
        self._batch_size = batch_size

    def __len__(self) -> int:
        return len(self.sequence)

    def parameters(self) -> Sequence[Any]:
        return (self._mapping.function,)

    def item(self, position: int) -> list[Any]:
        return self.at(range(len(self)), position)

    def at(self, span: range, row: int) -> list[Any]:
        """The samples of a few inputs from a row on, where batches begin with the span."""
        offset = row % self._batch_size
        whole = span[row - offset :][: self._batch_size]
        # A few inputs may fail where their batch does not, as when a filter leaves a tokenizer
        # none. Or they may be too few to give any sample, and then there would be none to compare.
        with suppress(Exception):
            samples = self._samples(whole[offset:][:_PROBED_INPUTS], 0)
            if samples or row:
                return samples
        return self._samples(whole, self._mapping.max_errors)

    def is_good(self, position: int) -> bool:
        with suppress(Exception):
            self._samples(range(position, position + 1), 0)
            return True
        return False

    def _samples(self, positions: range, max_errors: int) -> list[Any]:
        mapping = self._mapping._replace(inputs=self.sequence, max_errors=max_errors)
        return mapping.samples_of(InputBatch(positions), True)[0]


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


def check_has_fingerprint(iterable: object) -> None:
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


def dtypes_from(given: Any) -> Dtypes:
    """The dtype for each field's lists of integers, from one dtype or a dict of them."""
    chosen = given if isinstance(given, Mapping) else {} if given is None else {None: given}
    return {name: _integer_dtype(each) for name, each in {**_USUAL, **chosen}.items()}


def samples_in(result: Any, dtypes: Dtypes) -> list[Any]:
    """Copies of the samples in a list, an iterator, an array or a mapping of columns."""
    if isinstance(result, Mapping):
        result = _rows(result)
    elif not (isinstance(result, list | Iterator) or _is_array(result)):
        # A tuple might be of samples or of columns, and a data frame iterates its names.
        raise TypeError(f"The function returned a {type_name(result)}. {_ADVICE}")
    return _compact([snapshot(_plain(sample)) for sample in result], None, dtypes)


def _integer_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(NUMPY_DTYPES.get(given, given))
        if dtype.kind in "iu":
            return dtype
    except TypeError:
        pass
    raise TypeError(f"dtype must be an integer dtype, or a dict of them by field, not {given!r}")


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0


def _plain(sample: Any) -> Any:
    """A tokenizer's result for one text as a dict, and any other sample as it is."""
    return dict(sample) if type(sample).__name__ in ("BatchEncoding", "BatchFeature") else sample


def _rows(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    names = list(columns)
    values = [columns[name] for name in names]
    for name, column in zip(names, values, strict=True):
        if not (isinstance(column, list | tuple | range) or _is_array(column)):
            raise TypeError(
                f"The function returned a {type_name(column)} as the column {name!r}. {_ADVICE}"
            )
    if len(set(map(len, values))) > 1:
        found = ", ".join(f"{name!r} has {len(columns[name])}" for name in names)
        raise ValueError(
            f"The function returned columns of different lengths: {found}. Give each column one "
            "value for each sample that comes out, or leave it out."
        )
    return (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))


def _compact(values: Sequence[Any], name: Any, dtypes: Dtypes) -> list[Any]:
    """One field's values, with arrays for its lists if those hold nothing but integers."""
    values, types = list(values), set(map(type, values))
    if types == {tuple} and len(set(map(len, values))) == 1 and values[0]:
        fields = [_compact(field, name, dtypes) for field in zip(*values, strict=True)]
        return list(zip(*fields, strict=True))
    records = [value for value in values if type(value) is dict]
    for key in dict.fromkeys(chain.from_iterable(records)):
        holders = [record for record in records if key in record]
        field = _compact([record[key] for record in holders], key, dtypes)
        for record, value in zip(holders, field, strict=True):
            record[key] = value
    lists = [value for value in values if type(value) is list]
    if not lists or not set(map(type, chain.from_iterable(lists))) <= {int}:
        return values
    arrays = _as_arrays(lists, name, dtypes.get(name, dtypes[None]))
    return [next(arrays) if type(value) is list else value for value in values]


def _as_arrays(lists: list[list[int]], name: Any, dtype: np.dtype[Any]) -> Iterator[Any]:
    offsets, limits = list(accumulate(map(len, lists), initial=0)), np.iinfo(dtype)
    try:
        flat = np.fromiter(chain.from_iterable(lists), np.int64, offsets[-1])
    except OverflowError:
        flat = np.fromiter(chain.from_iterable(lists), object, offsets[-1])
    for extreme in (flat.min(initial=0), flat.max(initial=0)):
        if not limits.min <= int(extreme) <= limits.max:
            where, cure = (
                ("A sample", "np.int64")
                if name is None
                else (f"The field {name!r}", f"{{{name!r}: np.int64}}")
            )
            raise OverflowError(
                f"{where} holds {extreme}, which does not fit {dtype}. Pass a dtype that it fits, "
                f"as in dtype={cure}."
            )
    flat = flat.astype(dtype)
    return (flat[start:stop] for start, stop in pairwise(offsets))
