"""An epoch that is begun on some ranks is finished on any number of others."""

import random
from collections import Counter

import pytest
import torch
from torch.utils import data

import seqloader
from seqloader import DataLoader
from seqloader.loader.position import batches_left
from tests.resuming.runs import through_a_file


def plain(lengths, size, ranks, rank):
    """What a framework makes of `shuffle=True`."""
    sampler = data.DistributedSampler(lengths, ranks, rank, seed=3)
    return {"batch_size": size} | ({"sampler": sampler} if ranks > 1 else {"shuffle": True})


SAMPLINGS = {
    "shuffle": plain,
    "shard": lambda lengths, size, ranks, rank: {
        "batch_size": size,
        "sampler": seqloader.ShardSampler(lengths, ranks, rank),
    },
    "sortish": lambda lengths, size, ranks, rank: {
        "batch_size": size,
        "sampler": seqloader.SortishSampler(lengths, size, num_replicas=ranks, rank=rank),
    },
    "tokens": lambda lengths, size, ranks, rank: {
        "batch_sampler": seqloader.TokenBatchSampler(
            lengths, 9 * size, num_replicas=ranks, rank=rank
        )
    },
    "varied tokens": lambda lengths, size, ranks, rank: {
        "batch_sampler": seqloader.TokenBatchSampler(
            lengths, 9 * size, tolerance=0.5, num_replicas=ranks, rank=rank
        )
    },
}


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_ranks_may_change_again_and_again(sampling, seed):
    rng = random.Random(0)
    for _ in range(40):
        lengths, size = [rng.randint(1, 9) for _ in range(rng.randint(20, 70))], rng.randint(1, 4)
        seen, state = Counter(), {}
        for steps in (rng.randint(0, 2), rng.randint(0, 2), None):
            ranks = rng.randint(1, 4)
            loaders = [
                DataLoader(
                    range(len(lengths)),
                    seed=seed,
                    **SAMPLINGS[sampling](lengths, size, ranks, rank),
                )
                for rank in range(ranks)
            ]
            counts = set()
            for loader in loaders:
                torch.default_generator.manual_seed(rng.getrandbits(32))
                loader.load_state_dict(state)
                loader.set_epoch(2)
                left, batches = batches_left(loader), iter(loader)
                taken = (
                    list(batches)
                    if steps is None
                    else [next(batches) for _ in range(min(steps, left))]
                )
                assert steps is not None or len(taken) == left
                counts.add(len(taken))
                seen.update(index for batch in taken for index in batch.tolist())
                if "tokens" in sampling:
                    assert all(len(b) * max(lengths[i] for i in b) <= 9 * size for b in taken)
            assert len(counts) == 1
            state = through_a_file(rng.choice(loaders).state_dict())
        assert seen.keys() == set(range(len(lengths)))
        assert seen.total() - len(lengths) < 4  # padding
        assert state["epoch"] == 3


def test_the_next_epoch_is_the_new_ranks_own():
    def make(ranks):
        return DataLoader(range(20), **SAMPLINGS["sortish"]([*range(20)], 2, ranks, 0))

    next(iter(first := make(1)))
    (resumed := make(2)).load_state_dict(first.state_dict())
    list(resumed), list(unbroken := make(2))
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(unbroken)))


def test_another_sampler_on_other_ranks_is_refused():
    next(iter(first := DataLoader(range(20), **SAMPLINGS["sortish"]([*range(20)], 2, 1, 0))))
    other = DataLoader(range(20), **SAMPLINGS["sortish"]([1] * 20, 2, 2, 0))
    with pytest.raises(ValueError, match="whose sampler was"):
        other.load_state_dict(first.state_dict())


def test_an_order_that_we_do_not_know_is_refused():
    class Own(data.DistributedSampler):
        pass

    next(iter(first := DataLoader(range(8), sampler=Own(range(8), 2, 0))))
    resumed = DataLoader(range(8), sampler=Own(range(8), 1, 0))
    with pytest.raises(ValueError, match=r"cannot be shared out among 1.*set_epoch"):
        resumed.load_state_dict(first.state_dict())
    assert len(list(resumed)) == 8
