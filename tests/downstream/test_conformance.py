"""A run that is resumed under any framework trains on what an unbroken run does.

By default this runs enough cases to cover every pair of choices. `nox -s conformance` runs all.
"""

import itertools
import os
import random
from collections import Counter
from functools import cache, partial

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils import data

import seqloader
from seqloader import BatchLimit, DataLoader, DevicePrefetch
from tests.downstream.loops import CUT_EPOCH, CUT_STEP, CUTS, EPOCHS, LOOPS
from tests.downstream.ranks import on_ranks, rank_and_count
from tests.downstream.versions import shuffled

SIZE, BATCH, LIMIT, REPEATED = 48, 4, 5, 2
LENGTHS = [1 + index * 5 % 7 for index in range(SIZE)]
STREAMS = ("stream", "hf_stream", "shuffled_hf_stream")
SOURCES = ("shuffle", "shard", "sortish", "tokens", "weighted", "mix", *STREAMS)
WRAPPERS = {
    "bare": lambda loader: loader,
    "first": lambda loader: BatchLimit(loader, LIMIT),
    "repeat": lambda loader: BatchLimit(loader, REPEATED, "repeat"),
    "continue": lambda loader: BatchLimit(loader, LIMIT, "continue"),
    "prefetch": lambda loader: DevicePrefetch(loader, "cpu"),
}
DISPATCHING = ("accelerate", "trainer")  # these read a stream on rank 0, for all ranks


class Stream(data.IterableDataset):
    def __init__(self, rank, ranks):
        self.rank, self.ranks, self.epoch = rank, ranks, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(SIZE), SIZE)[self.rank :: self.ranks]
        info = data.get_worker_info()
        return iter(order[info.id :: info.num_workers] if info else order)


def collate(samples, noise):
    indices = [each["index"] if isinstance(each, dict) else each for each in samples]
    return {"index": torch.tensor(indices), "noise": noise * torch.rand(len(samples))}


def make_loader(framework, source, wrapper, workers):
    rank, ranks = (0, 1) if framework in DISPATCHING else rank_and_count()
    dataset, options = range(SIZE), {"batch_size": BATCH}
    shards_by_hand = framework == "own" and ranks > 1
    if source == "mix":
        dataset = seqloader.mix([range(100), range(100, 110)], [2, 1], length=SIZE)
    if source in ("shuffle", "mix"):
        options["sampler"] = data.DistributedSampler(dataset) if shards_by_hand else None
        options["shuffle"] = source == "shuffle" and not shards_by_hand
    elif source == "shard":
        options["sampler"] = seqloader.ShardSampler(dataset)
    elif source == "sortish":
        options["sampler"] = seqloader.SortishSampler(LENGTHS, BATCH)
    elif source == "tokens":
        options = {"batch_sampler": seqloader.TokenBatchSampler(LENGTHS, 18)}
    elif source == "weighted" and framework == "own":
        generator = torch.Generator().manual_seed(rank)
        options["sampler"] = data.WeightedRandomSampler(LENGTHS, SIZE // ranks, True, generator)
    elif source == "weighted":
        options["sampler"] = data.WeightedRandomSampler(LENGTHS, SIZE)
    elif source == "stream":
        dataset = Stream(rank, ranks)
    else:
        dataset = datasets.Dataset.from_dict({"index": range(SIZE)}).to_iterable_dataset(4)
        if source == "shuffled_hf_stream":
            dataset = shuffled(dataset, buffer_size=8)
        dataset = split_dataset_by_node(dataset, rank, ranks) if ranks > 1 else dataset
    # Only a worker, or the thread of the loop, can have its draws seeded.
    options["collate_fn"] = partial(collate, noise=wrapper != "prefetch" or workers > 0)
    loader = DataLoader(dataset, **options, num_workers=workers, seed=7)
    return WRAPPERS[wrapper](loader)


def train(framework, source, wrapper, workers, ranks, folder, cut=None):
    """For each epoch and each step, every rank's (index, noise) pairs; and the warnings."""
    make = partial(make_loader, framework, source, wrapper, workers)
    by_rank, warned = on_ranks(ranks, LOOPS[framework], make, folder, cut)
    epochs = [
        [list(itertools.chain(*step)) for step in zip(*epoch, strict=True)]
        for epoch in zip(*by_rank, strict=True)
    ]
    return epochs, [each for each in warned if workers or "only the order" not in each]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @cache
    def run(*case):
        folder = tmp_path_factory.mktemp("checkpoints")
        epochs, warned = train(*case, folder)
        assert (len(epochs), warned) == (EPOCHS, [])
        return epochs, folder

    return run


def indices(steps):
    return [index for step in steps for index, _ in step]


def all_cases():
    ranks = [(1, 1), (2, 2), (1, 2), (2, 1)]
    cases = itertools.product(LOOPS, SOURCES, WRAPPERS, (0, 2), ranks, CUTS)
    return [case for case in cases if case[1] not in STREAMS or case[2] != "repeat"]  # needs a len


def pairwise(cases):
    """Few cases, which between them have every pair of choices that any has."""
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
    missing = set().union(*pairs.values())
    while missing:
        yield (best := max(cases, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs[best]


CASES = all_cases() if os.getenv("SEQLOADER_CONFORMANCE") == "all" else list(pairwise(all_cases()))


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: "{0}-{1}-{2}-{3}workers-{4[0]}to{4[1]}-{5}".format(*case)
)
def test_it_resumes(case, unbroken):
    *setup, (ranks, new_ranks), cut = case
    framework, source, wrapper, workers = setup
    whole, folder = unbroken(*setup, ranks)
    if source not in ("weighted", "mix"):  # it is sharded exactly once
        first_pass = indices(whole[0][: REPEATED if wrapper == "repeat" else None])
        assert len(set(first_pass)) == len(first_pass)
        assert len(first_pass) == SIZE or wrapper not in ("bare", "prefetch")

    # Ranks that each have an order of their own cannot hand it over, and that must be said.
    has_own_orders = framework not in DISPATCHING and source in STREAMS
    has_own_generators = (framework, source) == ("own", "weighted")
    try:
        resumed, warned = train(*setup, new_ranks, folder, cut)
    except AssertionError as error:
        may_refuse = ranks != new_ranks and (has_own_orders or has_own_generators)
        if may_refuse and framework != "lightning" and "ValueError: This state is" in str(error):
            return
        raise
    done = whole[CUT_EPOCH][: CUT_STEP if cut == "middle" else None]
    later, rest = resumed[-2:], [step for epoch in resumed[:-2] for step in epoch]
    if ranks == new_ranks:
        assert (done + rest, later, warned) == (whole[CUT_EPOCH], whole[-2:], [])
        return

    assert not warned or (has_own_orders and framework == "lightning")
    # Workers take long to fork, and the runs to compare with need them only to shape the batches.
    needed = workers if source in (*STREAMS, "weighted") else 0
    for_noise = workers if wrapper == "prefetch" else needed
    on_new_ranks, _ = unbroken(framework, source, wrapper, for_noise, new_ranks)
    assert list(map(len, later)) == list(map(len, on_new_ranks[-2:]))
    if has_own_generators:
        assert cut != "middle"
        return
    if wrapper in ("bare", "prefetch", "first"):
        assert later == on_new_ranks[-2:]
    if warned:
        return

    passes = [Counter(indices(each)) for each in unbroken(*setup[:2], "bare", needed, ranks)[0]]
    if wrapper == "repeat":
        kept = later[0][:REPEATED]
        assert later == [(kept * SIZE)[: len(later[0])]] * 2
        assert all(step in kept for step in rest)
        assert Counter(indices(kept)) <= passes[0]
    elif wrapper == "continue":
        assert len(done + rest) == LIMIT
        seen = indices([*whole[0], *done, *rest, *later[0], *later[1]])
        through_the_cut = -(-len(indices(whole[0] + done)) // SIZE) * SIZE
        for start in range(0, through_the_cut, SIZE):
            assert Counter(seen[start : start + SIZE]) == passes[start // SIZE]
    elif wrapper == "first":
        assert len(done + rest) == LIMIT
        assert Counter(indices(done + rest)) <= passes[CUT_EPOCH]
    else:
        assert Counter(indices(done + rest)) == passes[CUT_EPOCH]
