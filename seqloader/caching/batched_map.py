"""`map_to_cache`: caching what a function makes of each batch of some inputs."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from seqloader.base.arguments import check_callable, check_sequence, integer, local_folder
from seqloader.base.messages import add_note, type_name
from seqloader.base.seqtools_views import original_error
from seqloader.caching.building import Build
from seqloader.caching.cache import BuildOptions, open_or_build
from seqloader.caching.cached import CachedDataset
from seqloader.caching.chunks import Chunk, Work
from seqloader.caching.encoding import Encoder
from seqloader.caching.identity import Identity, check_key
from seqloader.caching.outputs import Dtypes, dtypes_from, samples_in
from seqloader.caching.probing import shallow_copies
from seqloader.caching.streams import InputBatch, Stream, check_has_fingerprint
from seqloader.reading.composites import unwrapped
from seqloader.reading.take import stream_samples
from seqloader.stages.base import Stage
from seqloader.stages.iterators import stray_stop

_PROBED_INPUTS = 4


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
) -> CachedDataset:
    """Call a function on each batch of some inputs, once, and return its samples from mapped files.

    It is `cache` for work such as tokenising, which is quicker by the batch, and in which an input
    may give several samples or none. It finds, rebuilds and resumes a cache as `cache` does.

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
        num_workers: how many processes call the function. With 0, the caller does.
        client: a `dask.distributed.Client`, whose workers call it instead.
        progress: whether to show a progress bar while building.
    """
    check_callable("function", function)
    check_key(key)
    path = local_folder("directory", directory)
    options = BuildOptions(num_workers, client, progress).checked()
    inputs, size = unwrapped(inputs), integer("batch_size", batch_size, 1)
    is_stream, dtypes = _is_stream(inputs), dtypes_from(dtype)
    if is_stream and key is None:
        check_has_fingerprint(inputs)
    mapping = _BatchedMap(inputs, function, dtypes)
    trials = _Trials(mapping, size)
    dtype_names = ", ".join(sorted(f"{name or 'others'}: {each}" for name, each in dtypes.items()))
    settings = {"batch_size": size, "dtype": dtype_names}
    identity = Identity(trials, key, None if is_stream else len(inputs), settings)
    if is_stream:
        stream = Stream(inputs, size)
        identity.head = stream.head_checksum
        identity.probe_with(trials, trials.with_sources([stream.head]))
        mapping = mapping._replace(inputs=None)  # workers are sent their batches instead
    else:
        identity.probe_with(shallow_copies(trials) if options.has_workers else trials)

    def work_for(build: Build) -> Work:
        if is_stream:
            return Work(mapping, stream.rest_for(build), None, is_read_here=True)
        everything = range(len(inputs))
        batches = (InputBatch(everything[n : n + size]) for n in everything[build.inputs :: size])
        return Work(mapping, batches, len(inputs))

    return open_or_build(path, identity, work_for, options)


def _is_stream(inputs: Any) -> bool:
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


class _BatchedMap(NamedTuple):
    """A function and its inputs, as a `ChunkMaker` that makes a chunk of each batch."""

    inputs: Any
    function: Callable[[list[Any]], Any]
    dtypes: Dtypes

    @property
    def dataset(self) -> Any:
        return {"function": self.function, "inputs": self.inputs}

    def compute(self, batch: InputBatch) -> Chunk:
        samples = self.samples_of(batch)
        try:
            return Chunk(Encoder().encode(samples), [], batch.positions.stop, batch.checksum)
        except TypeError as error:
            add_note(error, f"It came of {self.locate(batch)}.")
            raise

    def locate(self, batch: InputBatch) -> str:
        first, last = batch.positions[0], batch.positions[-1]
        return f"input {first}" if first == last else f"inputs {first} to {last}"

    def samples_of(self, batch: InputBatch, copy_deeply: bool = False) -> list[Any]:
        try:
            inputs = batch.inputs or list(stream_samples(self.inputs, batch.positions, True))
            # A function may well edit the dicts that it gets, which must not change the data.
            inputs = [each.copy() if type(each) is dict else each for each in inputs]
            if copy_deeply:
                with suppress(Exception):
                    inputs = copy.deepcopy(inputs)
            return samples_in(self.function(inputs), self.dtypes)
        except StopIteration as error:
            raise stray_stop(f"Mapping {self.locate(batch)}") from error
        except Exception as caught:
            cause = original_error(caught)
            add_note(cause, f"Raised while mapping {self.locate(batch)}.")
            if isinstance(cause, TypeError) and "list indices must be" in str(cause):
                add_note(cause, 'A batch is a list: write [each["text"] for each in batch].')
            raise cause from cause.__cause__


class _Trials(Stage):
    """What is fingerprinted and probed. Item i is the samples that a few inputs from i on give."""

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
        mapping, offset = self._mapping._replace(inputs=self.sequence), position % self._batch_size
        whole = range(len(self))[position - offset :][: self._batch_size]
        # A few inputs may fail where their batch does not, as when a filter leaves a tokenizer
        # none. Or they may be too few to give any sample, and then there would be none to compare.
        with suppress(Exception):
            samples = mapping.samples_of(InputBatch(whole[offset:][:_PROBED_INPUTS]), True)
            if samples or position:
                return samples
        return mapping.samples_of(InputBatch(whole), True)
