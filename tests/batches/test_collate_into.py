"""A collate of one's own that writes straight into the slot."""

import functools

import numpy as np
import pytest
import torch

import seqloader
from seqloader.workers import serialization
from tests.support import Computed, image


class Stacking:
    def __call__(self, samples):
        return {"tensor": torch.tensor(np.stack(samples)), "array": np.stack(samples)}

    def collate_into(self, samples, memory):
        shape = [torch.tensor(len(samples)), *samples[0].shape]
        tensor = torch.stack(
            list(map(torch.from_numpy, samples)), out=memory.tensor(shape, torch.float32)
        )
        return {"tensor": tensor, "array": np.stack(samples, out=memory.array(shape, np.float32))}


def test_it_gives_the_same_batches_wherever_it_runs(make_loader):
    batches = list(make_loader(Computed(image, 20), 2, collate_fn=Stacking()))
    for name, kind in (("tensor", torch.Tensor), ("array", np.ndarray)):
        assert {type(batch[name]) for batch in batches} == {kind}
        assert [int(row.max()) for batch in batches for row in batch[name]] == list(range(20))


def test_once_the_slots_have_grown_nothing_is_copied_into_them(monkeypatch):
    copies = torch.zeros(()).share_memory_()
    copy_to = serialization.copy_to
    monkeypatch.setattr(
        serialization, "copy_to", lambda *arguments: (copies.add_(1), copy_to(*arguments))
    )
    loader = seqloader.DataLoader(Computed(image, 40), 2, num_workers=1, collate_fn=Stacking())
    assert sum(1 for _ in loader) == 20
    assert copies <= 2
    assert "each value is copied once" in loader.explain()


class Doubling(seqloader.PadCollate):
    def __call__(self, samples):
        return 2 * super().__call__(samples)


class Forwarding:
    def __call__(self, samples):
        return 2 * seqloader.PadCollate()(samples)

    def __getattr__(self, name):
        return getattr(seqloader.PadCollate(), name)


@functools.wraps(seqloader.default_collate)
def wrapping(samples):
    return 2 * seqloader.default_collate(samples)


@pytest.mark.parametrize("collate_fn", [Doubling(), Forwarding(), wrapping])
def test_a_collate_that_only_inherits_the_method_is_called(make_loader, collate_fn):
    [batch] = make_loader([np.ones(1), np.ones(1)], 2, collate_fn=collate_fn)
    assert batch.tolist() == [[2], [2]]
