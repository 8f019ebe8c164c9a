"""conda's Python and macOS, as Linux can imitate them."""

import errno
import mmap
import os
import socket
import time
from multiprocessing import resource_tracker
from pathlib import Path

import numpy as np
import pytest

import seqloader
from seqloader.workers import shared_memory
from seqloader.workers.shared_memory import Segment
from tests.support import Computed, image, proc_file

pytestmark = pytest.mark.linux


def file_under(tensor):
    for line in proc_file("self/maps").splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.split()[5]
    return None


def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture
def no_memfd(monkeypatch):
    monkeypatch.setattr(os, "memfd_create", refuse, raising=False)


def test_slots_stay_out_of_dev_shm_where_only_libc_has_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    [batch] = seqloader.DataLoader(Computed(image, 1), num_workers=1)
    assert file_under(batch) == "/memfd:seqloader"
    segment = Segment.create(1)
    assert not os.get_inheritable(segment.descriptor)


@pytest.mark.usefixtures("no_memfd")
@pytest.mark.parametrize("can_reserve", [True, False])
def test_posix_shared_memory_leaves_no_name_and_needs_no_resource_tracker(can_reserve, monkeypatch):
    if not can_reserve:
        monkeypatch.delattr(os, "posix_fallocate")
    for name in ("register", "unregister", "ensure_running"):
        monkeypatch.delattr(resource_tracker, name)
    kept = list(seqloader.DataLoader(Computed(image, 30), shuffle=True, num_workers=2))
    assert sorted(np.unique(batch).item() for batch in kept) == list(range(30))
    name = file_under(kept[0])
    assert name.startswith("/dev/shm/psm_")
    assert len(Path(name).name) < 31
    assert not os.path.exists(name)


def test_memory_that_cannot_be_mapped_privately_is_copied(monkeypatch):
    def shared_only(descriptor, *arguments, **options):
        if descriptor >= 0 and options.get("access") == mmap.ACCESS_COPY:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, *arguments, **options)

    real, segment = mmap.mmap, Segment.create(5)
    segment.buffer[:] = b"hello"
    monkeypatch.setattr(shared_memory.mmap, "mmap", shared_only)
    own = segment.map_privately()
    own[:1] = b"j"
    assert (own[:], segment.buffer[:]) == (b"jello", b"hello")


class NearlyFull(socket.socket):
    """As on macOS when there is no room: every other try at sending descriptors is refused."""

    tries = 0

    def sendmsg(self, buffers, rights, flags):
        self.tries += bool(rights)
        if rights and self.tries % 2:
            raise OSError(errno.EMSGSIZE, "Message too long")
        return super().sendmsg(buffers, rights, flags)


@pytest.mark.descriptors
def test_descriptors_that_meet_a_nearly_full_socket_wait_their_turn(monkeypatch):
    ends, real = [], socket.socketpair

    def socketpair():
        ends.extend(NearlyFull(fileno=end.detach()) for end in real())
        return ends[-2:]

    monkeypatch.setattr(socket, "socketpair", socketpair)
    loader = seqloader.DataLoader(Computed(image, 30), shuffle=True, num_workers=2, timeout=30)
    for _ in range(2):
        assert sorted(np.unique(batch).item() for batch in loader) == list(range(30))
    assert all(ours.tries for ours in ends[::2])


def mark_of(process_id):
    return Path(f"/dev/shm/__KMP_REGISTERED_LIB_{process_id}_{os.getuid()}")


def test_a_worker_leaves_no_file_of_openmps_even_if_it_has_to_be_killed():
    def read(index):
        mark_of(os.getpid()).touch()  # as libomp does, where torch is built with it
        time.sleep(600 * index)
        return os.getpid()

    with seqloader.DataLoader(Computed(read, 2), num_workers=1) as loader:
        iterator = iter(loader)
        mark = mark_of(next(iterator).item())
        assert mark.exists()
    assert not mark.exists()
