"""How many times an epoch fetches remote data that is four times the cache, and what it pads."""

import io
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from torch.utils.data import BatchSampler

import seqloader
from benchmarks.file_server import FileServer
from benchmarks.lengths import padding_percent
from benchmarks.report import describe_machine, judge
from seqloader import DataLoader, Pipeline, ShardSampler, SortishSampler, TokenBatchSampler

FILES, BYTES_A_SECOND = 16, 32_000
SECONDS = np.random.default_rng(0).uniform(1, 20, FILES * 330)  # 1.8 GB of clips
BATCH_SIZE, BATCH_SECONDS = 12, 120


def write_clips(folder):
    for file, numbers in enumerate(np.split(np.arange(len(SECONDS)), FILES)):
        with tarfile.open(folder / f"{file:02}.tar", "w") as tar:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.wav")
                member.size = int(SECONDS[number] * BYTES_A_SECOND)
                tar.addfile(member, io.BytesIO(bytes(member.size)))


def by_tokens(clips, ranks, rank):
    sampler = TokenBatchSampler(SECONDS, BATCH_SECONDS, num_replicas=ranks, rank=rank)
    return DataLoader(clips, batch_sampler=sampler, collate_fn=len)


def sortish(clips, ranks, rank):
    sampler = SortishSampler(SECONDS, BATCH_SIZE, num_replicas=ranks, rank=rank)
    return DataLoader(clips, batch_sampler=BatchSampler(sampler, BATCH_SIZE, False), collate_fn=len)


def mix_of_batches(clips, ranks, rank, shuffle=False):
    halves = Pipeline(clips[: len(clips) // 2]), Pipeline(clips[len(clips) // 2 :])
    halves = [half.shuffle() if shuffle else half for half in halves]
    blend = seqloader.mix([half.batch(BATCH_SIZE, collate_fn=len) for half in halves], [1, 1])
    return DataLoader(blend, None, sampler=ShardSampler(blend, ranks, rank))


ORDERS = {
    "TokenBatchSampler": by_tokens,
    "SortishSampler": sortish,
    "a mix of whole batches": mix_of_batches,
    "a mix of whole batches of shuffles": partial(mix_of_batches, shuffle=True),
}


def times_fetched(make, server, stored, ranks):
    """Each rank has a cache of its own, as on as many machines."""
    sent = read = 0
    for rank in range(ranks):
        with tempfile.TemporaryDirectory() as cache:
            url = f"{server.url}/{{00..{FILES - 1}}}.tar"
            clips = seqloader.open_shards(url, cache_dir=cache, cache_limit=stored // 4)
            before = server.bytes_sent()
            read += sum(make(clips, ranks, rank))
            sent += server.bytes_sent() - before
    assert read == len(SECONDS)
    return sent / stored


def report_padding(name, clips):
    def percent(data, ranks):
        loaders = [ORDERS[name](data, ranks, rank) for rank in range(ranks)]
        return padding_percent(SECONDS, [batch for its in loaders for batch in its.batch_sampler])

    remote = ", ".join(f"{percent(clips, ranks):.1f}% on {ranks}" for ranks in (1, 2, 4, 8))
    print(f"  padding under {name}: {percent(SECONDS, 1):.1f}% in memory, and {remote} rank(s)")


def main():
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch, FileServer(scratch) as server:
        write_clips(folder := Path(scratch))
        stored = sum(path.stat().st_size for path in folder.iterdir())
        seqloader.open_shards(folder, cache_dir=folder / ".cache").publish_index()
        for name in ("TokenBatchSampler", "SortishSampler"):
            report_padding(name, seqloader.open_shards(server.url, cache_dir=folder / ".cache"))
        verdicts = [
            judge(
                f"data fetched under {name}, {ranks} rank(s)",
                times_fetched(make, server, stored, ranks),
                at_most=1.3,
            )
            for name, make in ORDERS.items()
            for ranks in (1, 2)
        ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
