"""Computing chunks on a Dask cluster. The bulk of the data passes through a shared directory."""

import hashlib
import io
import pickle
import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from seqloader.batches.dispatch import Registrations
from seqloader.caching.chunks import Chunk, ChunkMaker, Work
from seqloader.caching.directory import scratch_file
from seqloader.sources.mapped_files import reduce_to_file
from seqloader.workers.pickle_errors import name_unpicklable

# In a Dask worker: each thread's own copy of the dataset, which need not be thread-safe.
_loaded: dict[tuple[Path, int], ChunkMaker] = {}


class _SpooledChunk(NamedTuple):
    """A chunk whose arrays wait in a file."""

    path: Path
    structure: bytes
    sizes: list[int]


def compute_on_cluster(work: Work, client: Any, build: Path) -> Generator[Chunk, None, None]:
    # A task that is run again after its worker died can read a file, but not scattered data.
    pickle_file, contents = scratch_file(build), _pickle_maker(work.maker)
    pickle_file.write_bytes(contents)
    digest = hashlib.sha256(contents).digest()
    del contents
    futures: deque[Any] = deque()
    try:
        for request in work.requests:
            # Pickled, or Dask would search a stream's inputs for keys and tasks of its own.
            arguments = pickle_file, digest, _dumps(request)
            futures.append(client.submit(_compute, *arguments, pure=False))
            while len(futures) > 2 * max(1, sum(client.nthreads().values())):
                yield _collect(futures.popleft().result())
        while futures:
            yield _collect(futures.popleft().result())
    finally:
        with suppress(Exception):  # the cluster may be what failed
            client.cancel(list(futures))
            client.run(_unload, pickle_file)
        pickle_file.unlink(missing_ok=True)


def _compute(pickle_file: Path, digest: bytes, request: bytes) -> _SpooledChunk:
    if (key := (pickle_file, threading.get_ident())) not in _loaded:
        contents = pickle_file.read_bytes() if pickle_file.exists() else b""
        if hashlib.sha256(contents).digest() != digest:
            raise FileNotFoundError(
                f"A Dask worker cannot read what was written to {pickle_file.parent}. Put the "
                "cache in a directory that all the machines share, under the same path."
            )
        _loaded[key], registrations = pickle.loads(contents)
        registrations.restore()
    buffers: list[pickle.PickleBuffer] = []
    chunk = _loaded[key].compute(pickle.loads(request))
    structure = pickle.dumps(chunk, 5, buffer_callback=buffers.append)
    with open(path := scratch_file(pickle_file.parent), "xb") as file:
        return _SpooledChunk(path, structure, [file.write(buffer.raw()) for buffer in buffers])


def _collect(spooled: _SpooledChunk) -> Chunk:
    with open(spooled.path, "rb") as file:
        buffers = [file.read(size) for size in spooled.sizes]
    spooled.path.unlink()
    if list(map(len, buffers)) != spooled.sizes:
        raise OSError(f"{spooled.path} is shorter than its Dask worker reported.")
    chunk: Chunk = pickle.loads(spooled.structure, buffers=buffers)
    return chunk


def _unload(pickle_file: Path) -> None:
    for key in [key for key in _loaded if key[0] == pickle_file]:
        del _loaded[key]


class _Pickler(cloudpickle.Pickler):
    """Pickles a dataset, with its mapped arrays as references to their files."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return reduce_to_file(value)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _pickle_maker(maker: ChunkMaker) -> bytes:
    try:
        return _dumps((maker, Registrations.capture()))
    except Exception as error:
        cause = name_unpicklable(maker.dataset, "dataset", _dumps)
        raise pickle.PicklingError(
            f"Could not pickle the dataset for the cluster{cause}: {error}. Create that object "
            "on first use, or pass num_workers= instead of client=."
        ) from error
