"""With a seed, the generators that a dataset or a collate holds are seeded too."""

import random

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
