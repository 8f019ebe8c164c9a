"""Shards over a slow server: bytes fetched, the cache's peak, mixing, resuming, and the peers."""

import argparse
import io
import multiprocessing
import os
import queue
import statistics
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import seqloader
from benchmarks.file_server import FileServer
from benchmarks.report import describe_machine, judge
from benchmarks.timing import in_turns

LIMIT, LATENCY, BATCH = 256_000_000, 0.02, 50
FILES, PER_FILE, SAMPLE_BYTES = 64, 2000, 8000  # four times the limit
ROW_GROUP = 500
SPAWN = multiprocessing.get_context("spawn")
# LitData reads no plain HTTP, so it asks the same server as it would ask S3.
AS_S3 = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
AS_S3 |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}


def samples_of(file):
    random = np.random.default_rng(file)
    return [(file * PER_FILE + row, random.bytes(SAMPLE_BYTES)) for row in range(PER_FILE)]


def write(folder):
    """The same samples as tars, as Parquet and in LitData's format."""
    from litdata.streaming import Cache

    for name in ("tar", "parquet", "litdata"):
        (folder / name).mkdir()
    theirs = Cache(str(folder / "litdata"), chunk_bytes=PER_FILE * SAMPLE_BYTES)
    for file in range(FILES):
        samples = samples_of(file)
        with tarfile.open(folder / "tar" / f"{file:03}.tar", "w") as tar:
            for number, data in samples:
                theirs[number] = {"id": number, "bin": data}
                for suffix, content in (("id", b"%d" % number), ("bin", data)):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        table = pa.table(dict(zip(("id", "bin"), zip(*samples, strict=True), strict=True)))
        pq.write_table(table, folder / "parquet" / f"{file:03}.parquet", ROW_GROUP)
    theirs.done()
    theirs.merge()
    for name in ("tar", "parquet"):
        seqloader.open_shards(folder / name, cache_dir=folder / "scan").publish_index()


def urls(url, form):
    return [f"{url}/data/{form}/{file:03}.{form}" for file in range(FILES)]


def ours(form, url, cache, ranks, rank, workers):
    shards = seqloader.open_shards(urls(url, form), cache_dir=cache, cache_limit=LIMIT)
    sampler = seqloader.ShardSampler(shards, ranks, rank)
    return seqloader.DataLoader(shards, BATCH, sampler=sampler, num_workers=workers)


def webdataset(url, cache, ranks, rank, workers):
    import webdataset as wds

    stream = wds.WebDataset(urls(url, "tar")[rank::ranks], shardshuffle=FILES).shuffle(1000)
    return torch.utils.data.DataLoader(stream, BATCH, num_workers=workers)


def hugging_face(url, cache, ranks, rank, workers):
    import datasets
    from datasets.distributed import split_dataset_by_node

    stream = datasets.IterableDataset.from_parquet(urls(url, "parquet"), cache_dir=cache)
    stream = split_dataset_by_node(stream.shuffle(seed=0), rank, ranks)
    return torch.utils.data.DataLoader(stream, BATCH, num_workers=workers)


def litdata(url, cache, ranks, rank, workers):
    os.environ.update(AWS_ENDPOINT_URL=url)
    os.environ.update(WORLD_SIZE=str(ranks), GLOBAL_RANK=str(rank), NNODES=str(ranks))
    import litdata

    # It has no setting for a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    options = {
        "cache_dir": cache,
        "max_cache_size": LIMIT,
        "storage_options": {"endpoint_url": url},
    }
    stream = litdata.StreamingDataset("s3://data/litdata", shuffle=True, **options)
    return litdata.StreamingDataLoader(stream, batch_size=BATCH, num_workers=workers)


CONTESTANTS = {
    "seqloader, tar": partial(ours, "tar"),
    "webdataset": webdataset,
    "seqloader, Parquet": partial(ours, "parquet"),
    "Hugging Face": hugging_face,
    "LitData": litdata,
}
TARGETS = {
    ("tar", "webdataset"): 1.5,
    ("Parquet", "Hugging Face"): 1.5,
    ("tar", "LitData"): 1,
    ("Parquet", "LitData"): 1,
}


def read_epoch(make, arguments, state, stop_after, barrier, results):
    """One rank. It reports its time, the ids in each batch, and its state."""
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    loader, batches = make(*arguments), []
    if state is not None:
        loader.load_state_dict(state)
    barrier.wait()
    start = time.monotonic()
    for batch in loader:
        ids = batch["id"]
        batches.append(list(map(int, ids)) if isinstance(ids, list) else ids.tolist())
        if len(batches) == stop_after:
            break
    results.put((time.monotonic() - start, batches, stop_after and loader.state_dict()))


def report_of_a_rank(results, processes):
    while True:
        with suppress(queue.Empty):
            return results.get(timeout=1)
        if any(process.exitcode for process in processes):
            sys.exit("A rank failed.")


def size_of(folder):
    """The bytes under a folder. A file counts only if it outlasts the count."""

    def sizes():
        found = {}
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    status = os.stat(os.path.join(parent, name))
                    found[name.split(".")[0], status.st_ino] = status.st_size
        return found

    first, second = sizes(), sizes()
    return sum(min(first[file], second[file]) for file in first.keys() & second.keys())


def run(
    make, server, ranks, workers, is_shared=True, state=None, stop_after=None, watch_every=0.05
):
    """An epoch on all ranks, from an empty cache: one for all of them, or one for each."""
    barrier, results, peaks, done = SPAWN.Barrier(ranks + 1), SPAWN.Queue(), [0], threading.Event()

    def watch():
        while not done.wait(watch_every):
            peaks.append(max(map(size_of, set(caches))))

    with tempfile.TemporaryDirectory() as folder:
        caches = [f"{folder}/{0 if is_shared else rank}" for rank in range(ranks)]
        common = state, stop_after, barrier, results
        processes = [
            SPAWN.Process(
                target=read_epoch, args=(make, (server.url, cache, ranks, rank, workers), *common)
            )
            for rank, cache in enumerate(caches)
        ]
        for process in processes:
            process.start()
        server.sent.clear()
        barrier.wait(300)
        (watcher := threading.Thread(target=watch)).start()
        try:
            reports = [report_of_a_rank(results, processes) for _ in caches]
        finally:
            done.set()
            watcher.join()
            for process in processes:
                process.join(10)
                process.kill()
    seconds, batches, states = zip(*reports, strict=True)
    batches = [batch for each in batches for batch in each]
    return {
        "ids": [number for batch in batches for number in batch],
        "rate": sum(map(len, batches)) / max(seconds),
        "files": [len({number // PER_FILE for number in batch}) for batch in batches],
        "fetched": server.bytes_sent(),
        "peak": max(peaks),
        "state": states[0],
    }


def check_locality(server, folder, form):
    stored = sum(file.stat().st_size for file in (folder / form).glob(f"*.{form}"))
    make, met = partial(ours, form), []
    for ranks, is_shared in [(1, True), (2, True), (2, False), (4, True), (4, False)]:
        found = run(make, server, ranks, 2 // ranks, is_shared)
        assert sorted(found["ids"]) == list(range(FILES * PER_FILE))
        print(f"{form}, {ranks} rank(s), {'one cache' if is_shared else 'a cache each'}")
        met += [
            judge("bytes fetched per byte used", found["fetched"] / stored, at_most=1.2),
            judge("the cache's peak", found["peak"] / 1e6, at_most=LIMIT // 10**6, unit=" MB"),
            judge("files in a batch, on average", np.mean(found["files"]), at_least=6, unit=""),
        ]
        print(f"  batches from at least 6 files: {np.mean(np.array(found['files']) >= 6):.0%}")
    first = run(make, server, 2, 0, stop_after=FILES * PER_FILE // BATCH // 4)
    rest = run(make, server, 4, 0, state=first["state"])
    assert sorted(first["ids"] + rest["ids"]) == list(range(FILES * PER_FILE))
    print(f"{form}, resumed halfway on 4 ranks after 2")
    print(f"  bytes fetched per byte used: {rest['fetched'] / (stored / 2):.2f}×")
    met.append(
        judge("blocks fetched and not used", unused(server, folder, form, rest), at_most=0, unit="")
    )
    return all(met)


def unused(server, folder, form, found):
    """How many of the replies for samples held none that was then read."""
    read, count = np.zeros(FILES * PER_FILE, bool), 0
    read[found["ids"]] = True
    for path, start, size in server.sent:
        if size > 100_000:  # which leaves out footers and the index
            rows = read.reshape(FILES, -1)[int(Path(path).stem)]
            per_byte = PER_FILE / (folder / form / Path(path).name).stat().st_size
            count += not rows[int(start * per_byte) : int((start + size) * per_byte) + 2].any()
    return count


def check_rates(server, ranks, rounds, peers):
    names = [name for name in CONTESTANTS if name.startswith("seqloader") or name in peers]
    rates, peaks = {name: {} for name in names}, dict.fromkeys(names, 0)
    files = {}
    for name in in_turns(names, rounds):
        for workers in sorted({0, max(1, 2 // ranks)}):
            # Each rank is a machine with a cache. Counting that takes CPU from the contestant.
            found = run(CONTESTANTS[name], server, ranks, workers, False, watch_every=1)
            rates[name].setdefault(workers, []).append(found["rate"])
            peaks[name], files[name] = max(peaks[name], found["peak"]), np.mean(found["files"])
    print(f"Samples a second on {ranks} rank(s), by workers on each")
    best = {}
    for name, by_workers in rates.items():
        medians = {workers: statistics.median(each) for workers, each in by_workers.items()}
        best[name] = max(medians.values())
        shown = ", ".join(f"{workers}: {rate:,.0f}" for workers, rate in medians.items())
        print(
            f"  {name}: {shown}; peak {peaks[name] / 1e6:.0f} MB; {files[name]:.1f} files a batch"
        )
    met = [
        judge(f"{form} ÷ {peer}", best[f"seqloader, {form}"] / best[peer], at_least=target)
        for (form, peer), target in TARGETS.items()
        if peer in peers
    ]
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["locality", "rates"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    peers = list(dict.fromkeys(peer for _, peer in TARGETS))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--data", type=Path, help="a folder in which to keep the files for reuse")
    options = parser.parse_args()
    os.environ.update(AS_S3 | OFFLINE)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.data or scratch, "data")
        if not folder.exists():
            folder.mkdir(parents=True)
            write(folder)
        with FileServer(folder.parent, LATENCY) as server:
            met = []
            if "locality" in options.parts:
                met += [check_locality(server, folder, form) for form in ("tar", "parquet")]
            if "rates" in options.parts:
                met += [
                    check_rates(server, ranks, options.rounds, options.peers)
                    for ranks in options.ranks
                ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
