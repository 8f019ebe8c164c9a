"""A batch belongs to whoever holds it."""

import io
import multiprocessing
import os
import signal

import numpy as np
import psutil
import pytest
import torch

import seqloader
from seqloader.workers.shared_memory import MAX_HELD, Segment, Slots
from tests.support import (
    Computed,
    TorchLoader,
    image,
    mapped_segment_bytes,
    proc_file,
    resource,
    run_script,
    wait_until,
)

IMAGE_BYTES = image(0).nbytes


def images(count, batch_size=1, **options):
    return seqloader.DataLoader(Computed(image, count), batch_size, num_workers=2, **options)


def assert_intact(kept):
    assert [set(np.unique(np.asarray(each))) for each in kept] == [{n} for n in range(len(kept))]


@pytest.mark.parametrize(
    "view",
    [
        lambda batch: batch,
        lambda batch: batch[0, 5:7],
        lambda batch: batch.numpy()[0].T,
        lambda batch: batch.detach(),
        lambda batch: np.from_dlpack(batch),
        lambda batch: torch.empty(0).set_(batch.untyped_storage()),
    ],
)
@pytest.mark.parametrize("collate_fn", [None, lambda samples: torch.tensor(np.stack(samples))])
def test_any_view_keeps_its_batch(view, collate_fn):
    loader = images(30, collate_fn=collate_fn)
    kept = [view(batch) for batch in loader]
    assert sum(1 for _ in loader) == 30
    loader.close()
    assert_intact(kept)


def test_a_view_of_a_numpy_batch_keeps_it():
    assert_intact([batch[0, 1:][::2] for batch in images(30, collate_fn=np.stack)])


@pytest.mark.posix
def test_five_thousand_batches_fit_under_the_usual_limit_on_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        batches = list(images(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [(b.min().item(), b.max().item()) for b in batches] == [(n, n) for n in range(5000)]


@pytest.mark.parametrize("label_size", [1, 4096])
def test_keeping_the_labels_does_not_keep_the_images(label_size):
    before = mapped_segment_bytes()
    dataset = Computed(lambda i: (image(i), np.full(label_size, i, np.float32)), 400)
    loader = seqloader.DataLoader(dataset, 8, num_workers=2)
    labels = [label for _, label in loader]
    del loader
    assert mapped_segment_bytes() == before
    assert torch.cat(labels)[:, -1].tolist() == list(range(400))


def test_slots_are_reused_across_batches_and_epochs():
    loader = images(100, persistent_workers=True)
    addresses = {batch.data_ptr() for _ in range(3) for batch in loader}
    assert len(addresses) <= 4 + 2  # those outstanding, the one held and the one being delivered


def test_held_slots_stop_at_a_budget():
    before = mapped_segment_bytes()
    loader = images(400, batch_size=4)
    kept = list(loader)
    slots = (mapped_segment_bytes() - before) / (4 * IMAGE_BYTES)
    assert MAX_HELD <= slots < 1.3 * (MAX_HELD + 5)
    assert len(kept) == 100


@pytest.mark.posix
def test_a_forked_child_can_go_on_reading_a_batch_that_the_parent_drops():
    iterator = iter(images(40))
    batch = next(iterator)
    wait, release = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(int(batch.numpy().any()))
    del batch
    assert sum(1 for _ in iterator) == 39
    os.write(release, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait)
    os.close(release)


def test_a_leaf_is_an_ordinary_aligned_tensor_of_its_own():
    dataset = Computed(lambda i: (np.ones(3, np.uint8), image(i), image(i).astype("f8")), 2)
    for leaf in next(iter(seqloader.DataLoader(dataset, num_workers=1))):
        saved = io.BytesIO()
        torch.save(leaf, saved)
        assert len(saved.getvalue()) < leaf.nbytes + 4096
        assert leaf.data_ptr() % 64 == 0
        assert leaf.is_contiguous()
        assert leaf.detach_().add_(1).min() >= 1


def test_a_numpy_view_survives_its_tensor_moving_to_shared_memory():
    iterator = iter(images(30))
    batch = next(iterator)
    view = batch.numpy()
    batch.share_memory_()
    assert sum(1 for _ in iterator) == 29
    assert not view.any()


def sevens(size):
    return Computed(lambda _: torch.full((size,), 7.0), 2 * MAX_HELD)


@pytest.mark.parametrize("loader_class", [TorchLoader, seqloader.DataLoader])
@pytest.mark.parametrize(
    "dataset",
    [sevens(3), sevens(3000), sevens(30_000), torch.full((20, 3000), 7.0)],
    ids=["tiny", "copied", "in its slot", "needing no workers"],
)
def test_a_numpy_view_stays_right_after_its_batch_is_put_on_a_queue(loader_class, dataset):
    queue, views, later = multiprocessing.SimpleQueue(), [], []
    for batch in loader_class(dataset, num_workers=1):
        views.append(batch.numpy())
        queue.put(batch)
        assert torch.equal(queue.get(), batch)
        later += [torch.zeros_like(batch), np.full_like(views[-1], 1)]  # would reuse freed memory
    queue.close()
    assert {value for view in views for value in np.unique(view)} == {7}


def test_every_leaf_of_arrays_that_need_no_workers_keeps_its_views():
    columns = {"name": np.array(["a", "b"]), "x": np.full((2, 3000), 7.0)}
    dataset = torch.utils.data.StackDataset(seqloader.ArrayDataset(**columns), torch.ones(2))
    [(fields, _)] = seqloader.DataLoader(dataset, 2, num_workers=1)
    view = fields["x"].numpy()
    fields["x"].share_memory_()
    assert not np.shares_memory(view, np.zeros_like(view))
    assert (fields["name"], set(view.flat)) == (["a", "b"], {7})


def test_a_containers_own_strided_view_of_a_stacked_leaf():
    class Shifting(dict):
        def update(self, fields):
            super().update(fields, targets=fields["ids"][:, 1:])

    dataset = [Shifting(ids=torch.arange(3) + 10 * n) for n in range(2)]
    [batch] = seqloader.DataLoader(dataset, 2, num_workers=1)
    assert batch["targets"].tolist() == [[1, 2], [11, 12]]


def test_one_outsized_batch_does_not_inflate_the_slots_for_good():
    before = mapped_segment_bytes()
    dataset = Computed(lambda i: np.zeros(5_000_000) if i == 3 else image(i), 200)
    loader = seqloader.DataLoader(dataset, num_workers=2, persistent_workers=True)
    assert sum(1 for _ in loader) == 200
    assert mapped_segment_bytes() - before < 20 * IMAGE_BYTES


@pytest.mark.linux
def test_many_idle_loaders_hold_few_descriptors():
    loaders = [images(8, shuffle=True) for _ in range(12)]
    descriptors = []
    for loader in loaders:
        assert sum(1 for _ in loader) == 8
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[-1] <= descriptors[4] + 4


def slots_mapped_by(process_id):
    """The inode of each slot that a process has mapped, once for each map."""
    lines = proc_file(f"{process_id}/maps").splitlines()
    rows = [line.split() for line in lines if "memfd:seqloader" in line]
    spans = [(*row[0].split("-"), row[4]) for row in rows]
    return [inode for start, end, inode in spans if int(end, 16) - int(start, 16) >= IMAGE_BYTES]


def test_idle_persistent_workers_let_go_of_their_slots_and_can_work_again():
    def epoch(loader):
        return [batch.max().item() for batch in loader]

    inherited = set(slots_mapped_by("self"))  # an earlier test's batches may not be collected yet
    with images(12, persistent_workers=True) as idle:
        assert epoch(idle) == list(range(12))
        workers = {child.pid for child in multiprocessing.active_children()}
        assert all(set(slots_mapped_by(worker)) - inherited for worker in workers)
        others = [images(1) for _ in range(4)]
        assert list(map(epoch, others)) == [[0]] * 4
        wait_until(lambda: all(set(slots_mapped_by(worker)) <= inherited for worker in workers))
        assert epoch(idle) == list(range(12))
        assert workers == {child.pid for child in multiprocessing.active_children()}


DEEP_PREFETCH = """
    import ctypes, multiprocessing, resource, sys, time, numpy, seqloader, tests.setting

    # Without capabilities, root too is limited in the descriptors that lie unread in sockets.
    ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    reads = multiprocessing.Value("i")

    class Dataset:
        def __len__(self):
            return 1500
        def __getitem__(self, index):
            with reads.get_lock():
                reads.value += 1
            return numpy.full(5000, index)

    options = dict(num_workers=2, prefetch_factor=256, persistent_workers=eval(sys.argv[1]))
    loader = seqloader.DataLoader(Dataset(), **options)
    for _ in range(2):
        iterator, before = iter(loader), None
        while before != (before := reads.value):  # let the workers get as far ahead as they will
            time.sleep(0.2)
        print([batch.min().item() for batch in iterator] == list(range(1500)))
"""


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.linux
@pytest.mark.descriptors
def test_a_prefetch_that_is_deeper_than_the_limit_on_open_files(tmp_path, persistent):
    assert run_script(tmp_path, DEEP_PREFETCH, persistent) == "True\nTrue\n"


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.linux
def test_a_deep_prefetch_reuses_its_slots_and_leaves_none_behind(persistent):
    descriptors, before = psutil.Process().num_fds(), len(slots_mapped_by(os.getpid()))
    with images(600, prefetch_factor=60, persistent_workers=persistent) as loader:
        for _ in range(3):
            assert [batch.max().item() for batch in loader] == list(range(600))
            assert len(slots_mapped_by(os.getpid())) - before <= 2 * (60 + 2)
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.posix
def test_a_signal_handler_may_clear_the_slots_in_the_middle_of_a_job():
    class Interrupting:
        def __contains__(self, _):
            signal.raise_signal(signal.SIGUSR1)
            return False

    slots = Slots()
    slots.acquire(()).replace(Segment.create(64), maker=None)
    previous = signal.signal(signal.SIGUSR1, lambda *_: slots.clear())
    try:
        slots.acquire(Interrupting())
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert slots.tokens() == set()
