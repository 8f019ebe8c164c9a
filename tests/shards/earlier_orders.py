"""Loaders whose order over fetched shards has changed, and their states as 3346460 saved them.

Run under that release, this wrote `earlier_orders.json.gz`. Never record it again.
"""

import gzip
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import seqloader
from seqloader import DataLoader, Pipeline, ShardSampler, SortishSampler, TokenBatchSampler

FIXTURE = Path(__file__).with_suffix(".json.gz")
COUNT, PER_FILE, STEPS_DONE = 720, 6, 9
LENGTHS = np.arange(COUNT) * 7919 % 97 + 3


def write_shards(folder):
    for first in range(0, COUNT, PER_FILE):
        rows = ({"id": n, "text": "x" * 600} for n in range(first, first + PER_FILE))
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"{first:03}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return seqloader.open_shards(folder, cache_dir=folder / ".cache")


def ids_of(samples):
    return torch.tensor([sample["id"] for sample in samples])


def tokens(shards, ranks, rank):
    sampler = TokenBatchSampler(LENGTHS, 500, num_replicas=ranks, rank=rank)
    return DataLoader(shards, batch_sampler=sampler, collate_fn=ids_of)


def unbatched_tokens(shards, ranks, rank):
    sampler = TokenBatchSampler(LENGTHS, 500, num_replicas=ranks, rank=rank)
    return DataLoader(shards, None, sampler=sampler, collate_fn=ids_of, seed=1)


def sortish(shards, ranks, rank):
    sampler = SortishSampler(LENGTHS, 10, num_replicas=ranks, rank=rank)
    return DataLoader(shards, 10, sampler=sampler, collate_fn=ids_of)


def halves(shards, is_shuffled=False):
    parts = Pipeline(shards[: COUNT // 2]), Pipeline(shards[COUNT // 2 :])
    return [
        (part.shuffle() if is_shuffled else part).batch(10, collate_fn=ids_of) for part in parts
    ]


def mix(shards, ranks, rank):
    blend = seqloader.mix(halves(shards), [1, 1])
    return DataLoader(blend, None, sampler=ShardSampler(blend, ranks, rank))


def mix_of_shuffles(shards, ranks, rank):
    return DataLoader(seqloader.mix(halves(shards, True), [1, 1]), None, shuffle=True)


def continuous(shards, ranks, rank):
    return DataLoader(seqloader.mix(halves(shards), [1, 1], length=24, continuous=True), None)


def shuffled_batches(shards, ranks, rank):
    batches = Pipeline(shards).batch(10, collate_fn=ids_of).shuffle()
    return DataLoader(batches, None, shuffle=True, seed=0, num_workers=1)


def prepared(loader, ranks, rank, **options):
    from accelerate.data_loader import prepare_data_loader

    return seqloader.adopt(prepare_data_loader(loader, None, ranks, rank, **options))


def seedable(shards, ranks, rank):
    loader = torch.utils.data.DataLoader(shards, 10, shuffle=True, collate_fn=ids_of)
    return prepared(loader, ranks, rank, use_seedable_sampler=True, data_seed=3)


def torchs(shards, ranks, rank):
    loader = torch.utils.data.DataLoader(shards, 10, shuffle=True, collate_fn=ids_of)
    return prepared(loader, ranks, rank)


def dealt(shards, ranks, rank):
    return prepared(DataLoader(shards, 10, shuffle=True, collate_fn=ids_of), ranks, rank)


# With the number of ranks that saved each.
OURS = {tokens: 2, unbatched_tokens: 1, sortish: 2, mix: 2}
OURS |= {mix_of_shuffles: 1, continuous: 1, shuffled_batches: 1}
UNDER_ACCELERATE = {seedable: 2, torchs: 1, dealt: 2}


def recorded(make):
    """For each rank: what it had read, its state, the rest of that epoch, and the next."""
    return json.loads(gzip.decompress(FIXTURE.read_bytes()))[make.__name__]


def lists(batches):
    return [batch.tolist() for batch in batches]


def resumed(make, shards, ranks, states):
    """A loader for each rank, with its own state or else the first."""
    loaders = [make(shards, ranks, rank) for rank in range(ranks)]
    for rank, loader in enumerate(loaders):
        loader.load_state_dict(states[rank if len(states) == ranks else 0])
    return loaders


def _record(make, shards, ranks, rank):
    torch.manual_seed(0)
    batches = iter(loader := make(shards, ranks, rank))
    run = {"read": lists(islice(batches, STEPS_DONE)), "state": loader.state_dict()}
    run["rest"] = lists(batches)
    if make is continuous:
        run |= {"state between": loader.state_dict(), "next": lists(loader)}
    return run


if __name__ == "__main__":
    sys.modules["seqloader.samplers.lanes"].WINDOW_BYTES = 20_000
    with tempfile.TemporaryDirectory() as scratch:
        data = write_shards(Path(scratch))
        runs = {
            make.__name__: [_record(make, data, ranks, rank) for rank in range(ranks)]
            for make, ranks in (OURS | UNDER_ACCELERATE).items()
        }
    FIXTURE.write_bytes(gzip.compress(json.dumps(runs).encode()))
