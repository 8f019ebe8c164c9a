"""Computing chunks on a Dask cluster. The bulk of the data passes through a shared directory."""

import pickle
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from seqloader.caching.chunks import Chunk, ChunkMaker, ChunkProducer, Work, compute_with
from seqloader.caching.directory import scratch_file
from seqloader.stages.functions import cluster_executor
from seqloader.workers.jobs import WorkerContext


class _SpooledChunk(NamedTuple):
    """A chunk whose arrays wait in a file."""

    path: Path
    structure: bytes
    sizes: list[int]


def compute_on_cluster(work: Work, client: Any, build: Path) -> Generator[Chunk, None, None]:
    executor = cluster_executor(client, "thread", None, None)
    (marker := scratch_file(build)).touch()
    try:
        producer = _SpoolingProducer(work.maker, marker)
        with closing(compute_with(executor, producer, work.requests)) as spooled:
            yield from map(_collect, spooled)
    finally:
        marker.unlink(missing_ok=True)


class _SpoolingProducer(ChunkProducer):
    """Writes each chunk's arrays beside `marker`, a file that shows the directory to be shared."""

    def __init__(self, maker: ChunkMaker, marker: Path) -> None:
        super().__init__(maker)
        self._marker = marker

    def begin(self, context: WorkerContext) -> None:
        if not self._marker.exists():
            raise FileNotFoundError(
                f"A Dask worker cannot read what was written to {self._marker.parent}. Put the "
                "cache in a directory that all the machines share, under the same path."
            )

    def compute(self, request: Any, context: WorkerContext) -> _SpooledChunk:
        buffers: list[pickle.PickleBuffer] = []
        chunk = super().compute(request, context)
        structure = pickle.dumps(chunk, 5, buffer_callback=buffers.append)
        with open(path := scratch_file(self._marker.parent), "xb") as file:
            return _SpooledChunk(path, structure, [file.write(buffer.raw()) for buffer in buffers])


def _collect(spooled: _SpooledChunk) -> Chunk:
    with open(spooled.path, "rb") as file:
        buffers = [file.read(size) for size in spooled.sizes]
    spooled.path.unlink()
    if list(map(len, buffers)) != spooled.sizes:
        raise OSError(f"{spooled.path} is shorter than its Dask worker reported.")
    chunk: Chunk = pickle.loads(spooled.structure, buffers=buffers)
    return chunk
