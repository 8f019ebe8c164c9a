import json
import random
import threading
import time
from pathlib import Path

import pytest
from torch.utils import data

from seqloader import BatchLimit, DataLoader
from tests.resuming.runs import assert_resumes_everywhere, resumed, run
from tests.support import assert_same, flatten


def share():
    """Uneven, so that one worker runs out first, and ends on a short batch."""
    info = data.get_worker_info()
    return range(5) if info is None else [range(3), range(10, 16)][info.id]


class Shuffled(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(share(), len(share())))


class Resetting(data.IterableDataset):
    """It counts its own epochs, and goes back to the start when it has run out."""

    def __init__(self):
        self.state = {"epoch": 0, "position": 0}
        self.reads = 0

    def __iter__(self):
        for sample in share()[self.state["position"] :]:
            self.state["position"] += 1
            self.reads += 1
            yield sample + 100 * self.state["epoch"] + random.random()
        self.state = {"epoch": self.state["epoch"] + 1, "position": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Staying(Resetting):
    """As Hugging Face's does, it stays at the end, and uses a loaded state just once."""

    start = 0

    def __iter__(self):
        self.state["position"], self.start = self.start, 0
        for sample in share()[self.state["position"] :]:
            self.state["position"] += 1
            yield sample

    def load_state_dict(self, state):
        self.start = state["position"]


@pytest.mark.parametrize("dataset", [Shuffled, Resetting, Staying])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_without_workers(dataset, batch_size):
    assert_resumes_everywhere(lambda: DataLoader(dataset(), batch_size, seed=0))


@pytest.mark.parametrize(
    ("dataset", "persistent"), [(Shuffled, False), (Resetting, True), (Staying, True)]
)
def test_with_workers(dataset, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent}
    assert_resumes_everywhere(lambda: DataLoader(dataset(), 2, seed=0, **options), epochs=1, step=2)


def test_without_a_seed_a_shuffle_is_drawn_again(make_loader):
    events, states = run(make_loader(Shuffled(), 2), 1)
    assert_same(resumed(lambda: make_loader(Shuffled(), 2), states[1], 1)[0], events[1:])


def test_a_dataset_with_state_is_not_read_again():
    _, states = run(DataLoader(Resetting(), 2), 1)
    dataset = Resetting()
    resumed(lambda: DataLoader(dataset, 2), states[2], 1)
    assert dataset.reads == 1


def test_a_slow_state_is_taken_seldom_and_still_resumes():
    class Heavy(Resetting):
        taken = 0

        def state_dict(self):
            self.taken += 1
            time.sleep(0.002)
            return self.state

    list(DataLoader(dataset := Heavy()))
    assert dataset.taken < 5
    assert_resumes_everywhere(lambda: DataLoader(Heavy(), seed=0))


def test_the_datasets_epoch_is_restored_without_a_seed_too():
    class Rotating(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(range(self.epoch, self.epoch + 3))

    def make():
        return DataLoader(Rotating() + Rotating())

    (loader := make()).set_epoch(5)
    assert flatten(resumed(make, run(loader, 1)[1][2], 1)[0][:-1]) == [7, 5, 6, 7]


def test_a_state_that_cannot_be_taken_falls_back_to_replaying():
    class Locked(Staying):
        def state_dict(self):
            return threading.Lock()

    with pytest.warns(UserWarning, match="Could not take the dataset's state_dict"):  # noqa: PT031
        events, states = run(DataLoader(Locked(), 2), 1)
        assert_same(resumed(lambda: DataLoader(Locked(), 2), states[1], 1)[0], events[1:])


def test_another_number_of_workers_or_a_shorter_stream_is_refused():
    state = run(DataLoader(Shuffled(), 2), 1)[1][2]
    with pytest.raises(ValueError, match="num_workers was 1, but here it is 2"):
        DataLoader(Shuffled(), 2, num_workers=2).load_state_dict(state)
    state["position"]["batches"] = 9
    with pytest.raises(ValueError, match="now ends after 3"):
        resumed(lambda: DataLoader(Shuffled(), 2), state, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replay_in_another_order_is_refused(workers):
    class Unrepeatable(data.IterableDataset):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 100))

    def make():
        return DataLoader(Unrepeatable(), 10, num_workers=workers, seed=0)

    state = run(make(), 1)[1][3]
    with pytest.raises(ValueError, match=r"did not give the batches.*set_epoch"):
        resumed(make, state, 1)


@pytest.mark.parametrize("dataset", [Resetting, Staying])
def test_a_stream_that_was_cut_off_goes_on_as_it_would_have(dataset):
    assert_resumes_everywhere(lambda: BatchLimit(DataLoader(dataset(), seed=0), 2))


def test_a_stream_whose_getattr_raises_keyerror_is_read():
    class Configured(Shuffled):
        def __getattr__(self, name):
            return {}[name]

    assert sorted(flatten(DataLoader(Configured(), 2, seed=0))) == list(range(5))


STORED = {
    "replayed stream": lambda: DataLoader(Shuffled(), 2, num_workers=2),
    "stateful stream": lambda: DataLoader(Staying(), 2, num_workers=2),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", STORED)
def test_each_version_still_loads(name, version):
    saved = json.loads((Path(__file__).parent / f"version_{version}.json").read_text())[name]
    assert flatten(resumed(STORED[name], saved["state"], 1)[0][:-1]) == saved["rest"]
