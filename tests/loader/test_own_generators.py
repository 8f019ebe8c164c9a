"""With a seed, the generators that a dataset or a collate holds are seeded too."""

import random
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from seqloader import DataLoader, Pipeline
from tests.resuming.runs import assert_resumes_everywhere
from tests.support import flatten

MODULE_LEVEL = np.random.default_rng()


class Transform:
    shared = np.random.RandomState()

    def __init__(self):
        self.generators = {"python": random.Random(), "torch": torch.Generator()}

    def __call__(self):
        drawn = torch.rand((), generator=self.generators["torch"]).item()
        return [drawn, self.generators["python"].random(), self.shared.rand()]


class Augmented:
    lazy = None
    of_the_class = Transform()

    def __init__(self):
        self.transforms = [Transform()]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.default_rng()
        return np.array(
            [
                *self.transforms[0](),
                self.of_the_class()[1],
                self.lazy.random(),
                MODULE_LEVEL.random(),
            ]
        )


def test_they_resume_and_do_not_depend_on_the_workers():
    def on_workers():
        return DataLoader(Augmented(), 2, seed=0, num_workers=2, persistent_workers=True)

    assert_resumes_everywhere(lambda: DataLoader(Augmented(), 2, seed=0), on_workers, 1, step=2)
    loader = on_workers()
    assert len(torch.cat([*loader, *loader]).unique()) == 2 * 6 * 6


def test_a_collates_and_a_pipelines_count_too():
    def make():
        first, second = random.Random(), random.Random()
        pipeline = Pipeline(range(4)).map(lambda _: first.random())
        return DataLoader(pipeline, 2, collate_fn=lambda batch: [*batch, second.random()], seed=0)

    assert list(make()) == list(make())


def test_those_that_are_in_step_stay_so_and_are_left_as_they_were():
    image, mask = random.Random(5), random.Random(5)
    pairs = Pipeline(range(4)).map(lambda _: np.array([image.random(), mask.random()]))
    drawn = torch.cat(list(DataLoader(pairs, 2, seed=0)))
    assert torch.equal(drawn[:, 0], drawn[:, 1])
    assert len(drawn.unique()) == 4
    assert image.random() == random.Random(5).random()


@dataclass(slots=True)
class Slotted:
    value: object


def through_a_module(generator):
    module = ModuleType("settings")
    module.__file__, module.generator = __file__, generator
    return lambda: module.generator


def in_a_ring(generator):
    ring = [None] * 200
    ring[0], ring[-1] = ring, generator
    return ring


HOLDERS = {
    "long list": lambda g: [*range(100), g],
    "records": lambda g: [*({"path": "a", "box": (1, 2)} for _ in range(200)), {"box": (1, g)}],
    "many objects": lambda g: (
        [[[SimpleNamespace() for _ in range(50)] for _ in range(50)] for _ in range(10)] + [[[[g]]]]
    ),
    "long record": lambda g: [(*range(1000), g)] * 200,
    "ring": in_a_ring,
    "key": lambda g: {g: 0.5},
    "set": lambda g: {g},
    "deque": lambda g: deque([g]),
    "array": lambda g: np.array([None, g]),
    "slots": Slotted,
    "method": lambda g: g.random,
    "default": lambda g: lambda generator=g: None,
    "class": lambda g: type("Settings", (), {"generator": g}),
    "module": through_a_module,
}


@pytest.mark.parametrize("kind", [random.Random, np.random.default_rng])
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_one_is_reached_wherever_it_is_held(hold, kind):
    def drawn(hold):
        generator = kind()
        # The collate's way to it is a Python iterator, which no search looks into.
        draws = iter(generator.random, None)
        dataset = Holding(hold(generator))
        return list(DataLoader(dataset, collate_fn=lambda _: next(draws), seed=0))

    assert drawn(hold) == drawn(lambda generator: generator)


class Holding:
    def __init__(self, held):
        self.held = held

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index


def test_one_in_a_long_list_leaves_the_numbers_of_the_others_alone():
    def drawn(far):
        near = [[[random.Random(1)]], random.Random(2)]
        dataset = Holding([[*range(100), far], near])
        draws = map(random.Random.random, [near[0][0][0], near[1]] * 3)
        return list(DataLoader(dataset, collate_fn=lambda _: [next(draws), next(draws)], seed=0))

    assert drawn(random.Random(3)) == drawn(None)


@pytest.mark.parametrize(
    "record",
    [str, lambda n: Path(str(n)), lambda n: (n, [n]), lambda n: {"n": n}, Slotted, Holding],
)
def test_the_search_makes_no_call_for_each_record(record):
    def calls(count):
        loader, events = DataLoader(Holding(list(map(record, range(count)))), seed=0), []
        sys.setprofile(lambda _, event, __: events.append(event))
        try:
            list(loader)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(200)  # fills the caches of each type
    assert calls(5000) < calls(200) + 1000


class ShuffledThenSplit(data.IterableDataset):
    """Its workers have to draw alike, all through the epoch."""

    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        info = data.get_worker_info()
        for start in (0, 4, 8):
            block = self.generator.sample(range(start, start + 4), 4)
            yield from block[info.id :: 2] if info else block


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_streams_own_is_seeded_for_the_epoch_and_alike_on_all_workers(options):
    def make():
        return DataLoader(ShuffledThenSplit(), 3, seed=0, **options)

    loader = make()
    first, second = flatten(loader), flatten(loader)
    assert first != second
    loader.set_epoch(0)
    assert flatten(loader) == first
    assert sorted(first) == sorted(second) == list(range(12))
    assert_resumes_everywhere(make, step=3)


def test_a_stream_that_seeds_itself_keeps_its_order():
    class Seeding(ShuffledThenSplit):
        def set_epoch(self, epoch):
            self.generator.seed(epoch)

    loader, by_hand = DataLoader(Seeding(), 3, seed=0), Seeding()
    for epoch in range(3):
        by_hand.set_epoch(epoch)
        assert flatten(loader) == list(by_hand)
