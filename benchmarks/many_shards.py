"""A simulated store of 100,000 tars and a billion samples: opening it, and starting an epoch."""

import io
import os
import resource
import sys
import tarfile
import tempfile
import time

import fsspec
import psutil

import seqloader
from benchmarks.isolation import in_isolation, prepare_to_fork
from benchmarks.report import describe_machine, judge
from seqloader.shards.index import PUBLISHED_NAME, decode_index, encode_index

FILES, PER_FILE, SAMPLE_BYTES = 100_000, 10_000, 3500
LATENCY, PAGE = 0.02, 1000  # of a request, and the names in a page of a listing, as on S3
NAMES = [f"{number:05}.tar" for number in range(FILES)]


class Store(fsspec.AbstractFileSystem):
    """One folder of shards that all have the same bytes, and their published index."""

    protocol = "simulated"
    shard = index = b""
    requests = 0

    def ls(self, path, detail=True, **options):
        self._request(FILES // PAGE)
        return [self._entry(f"data/{name}") for name in [*NAMES, PUBLISHED_NAME]]

    def info(self, path, **options):
        self._request()
        path = self._strip_protocol(path)
        if "{" in path:
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory"} if path == "data" else self._entry(path)

    def cat_file(self, path, start=None, end=None, **options):
        self._request()
        return self._content(path)[start:end]

    def _content(self, path):
        return self.shard if path.endswith(".tar") else self.index

    def _entry(self, path):
        return {"name": path, "type": "file", "size": len(self._content(path)), "ETag": "1"}

    def _request(self, count=1):
        Store.requests += count
        time.sleep(LATENCY * count)


def fill_store(folder):
    """Index one real tar, and publish that as the index of each."""
    with tarfile.open(path := os.path.join(folder, NAMES[0]), "w") as tar:
        for row in range(PER_FILE):
            member = tarfile.TarInfo(f"{row}.bin")
            member.size = SAMPLE_BYTES
            tar.addfile(member, io.BytesIO(bytes(SAMPLE_BYTES)))
    (published,) = seqloader.open_shards(path, cache_dir=f"{folder}/scan").publish_index()
    with open(path, "rb") as shard, open(published, "rb") as index:
        Store.shard, (place, indexes) = shard.read(), decode_index(index.read())
    Store.index = encode_index(place, dict.fromkeys(NAMES, indexes[NAMES[0]]))
    fsspec.register_implementation(Store.protocol, Store)


def measure(paths, cache):
    """Rank 5 of 64 opens the shards, starts an epoch, and resumes in the middle of one."""
    before, seconds = psutil.Process().memory_info().rss, {}

    def timed(name, work):
        start = time.perf_counter()
        result = work()
        seconds[name] = time.perf_counter() - start
        return result

    def make_loader():
        return seqloader.DataLoader(shards, 50, sampler=seqloader.ShardSampler(shards, 64, 5))

    shards = timed("opening", lambda: seqloader.open_shards(paths, cache_dir=cache))
    requests = Store.requests
    assert len(shards) == FILES * PER_FILE
    loader, resumed = make_loader(), make_loader()
    timed("the first batch", lambda: next(iter(loader)))
    state = loader.state_dict()
    for field in ("batches", "samples", "taken"):  # as if half of the epoch had been read
        state["position"][field] *= len(loader) // 2
    resumed.load_state_dict(state)
    timed("the first batch after resuming", lambda: next(iter(resumed)))
    return seconds, requests, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def main():
    print(describe_machine())
    prepare_to_fork()
    met = []
    with tempfile.TemporaryDirectory() as folder:
        fill_store(folder)
        for paths in ["simulated://data", f"simulated://data/{{00000..{FILES - 1}}}.tar"]:
            cache = tempfile.mkdtemp(dir=folder)
            seconds, requests, memory = in_isolation(lambda: measure(paths, cache))  # noqa: B023
            print(paths)
            met += [judge(name, each, at_most=10, unit=" s") for name, each in seconds.items()]
            met.append(judge("requests to open it", requests, at_most=FILES // 100, unit=""))
            met.append(judge("peak memory gained", memory / 1e6, at_most=500, unit=" MB"))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
