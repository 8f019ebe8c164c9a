"""Shared memory: segments that end with their processes, and the slots that batches lie in.

torch creates, maps and passes a new segment for every tensor of every batch. A slot is made once,
holds one batch after another, and outlives the workers.

A segment is a `memfd`, so it has no name, does not count against /dev/shm and cannot be left
behind. On macOS it is POSIX shared memory that is unlinked at once, and on Windows a named mapping,
which ends with its last holder. Workers keep only mappings, and the training process keeps the
descriptors.

The worker sizes a slot: if a batch does not fit, it makes a larger segment and sends that back.
Each delivery makes a fresh array over the slot, to which every leaf refers. The slot is free once a
weak reference to that array is dead, so no finaliser has to run. Nobody waits for a slot: if the
user holds many, further batches are copied out. One that is held when the process forks is never
reused, as the child may still be reading it.
"""

import ctypes
import functools
import io
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from seqloader.base import systems
from seqloader.base.messages import warn

# Mapping every page at once spares a fault for each.
_MAP_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_MAP_FIXED = 0x10  # MAP_FIXED, which Python does not name
_MFD_CLOEXEC = 1


class _DescriptorOwner(io.FileIO):
    """Closes a descriptor with no ResourceWarning, and no Python code to swallow a Ctrl-C."""

    __del__ = io.FileIO.close


class Segment:
    """Shared memory that passes between processes as a file descriptor, which it owns.

    On Windows it has no descriptor. It is mapped from the start, under a name made from its token.
    """

    def __init__(
        self, descriptor: int, size: int, token: bytes, buffer: mmap.mmap | None = None
    ) -> None:
        self.descriptor = descriptor
        self._owner = _DescriptorOwner(descriptor) if buffer is None else None
        self.size = size
        self.token = token  # the same in every process that holds the segment
        self._buffer = buffer
        self._address = 0

    @classmethod
    def create(cls, size: int) -> Self:
        """Reserve `size` bytes, or raise `OSError` if shared memory has run out."""
        size, token = max(size, 1), os.urandom(8)
        if sys.platform == "win32":
            return cls(-1, size, token, systems.map_named_memory(token, size, exists=False))
        segment = cls(_open_unnamed(), size, token)
        if hasattr(os, "posix_fallocate"):
            # Without a reservation, exhaustion would be a SIGBUS at the first write.
            os.posix_fallocate(segment.descriptor, 0, size)
        else:
            os.ftruncate(segment.descriptor, size)  # which macOS allows only once
        return segment

    @property
    def buffer(self) -> mmap.mmap:
        """The memory. It stays mapped for as long as any view of it lives."""
        if self._buffer is None:
            self._buffer = _map_shared(self.descriptor, self.size)
        return self._buffer

    @property
    def address(self) -> int:
        if not self._address:
            self._address = address_of(self.buffer)
        return self._address

    def close_descriptor(self) -> None:
        """Keep only the mapping, after which the segment can no longer be sent."""
        with suppress(OSError):  # whoever needs the memory will try again, and report it
            self.buffer  # noqa: B018
            self.descriptor = -1
            if self._owner is not None:
                self._owner.close()

    def map_privately(self) -> mmap.mmap:
        """A view that keeps its changes to itself: copy-on-write, or failing that a copy."""
        try:
            if sys.platform == "win32":
                return systems.map_named_memory(self.token, self.size, True, mmap.ACCESS_COPY)
            return mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_COPY)
        except OSError:  # macOS maps shared memory only as shared
            copy = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)
            copy.write(self.buffer)
            return copy


def _map_shared(descriptor: int, size: int) -> mmap.mmap:
    """Map a file over an anonymous `mmap`, since one of the file would keep a descriptor open."""
    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address, flags = address_of(buffer), mmap.MAP_SHARED | _MAP_FIXED | _MAP_POPULATE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc_mmap()(address, size, access, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return buffer


@functools.cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


def address_of(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _open_unnamed() -> int:
    """Empty shared memory. Unlike /dev/shm, a memfd does not count against a container's 64 MB."""
    if hasattr(os, "memfd_create"):
        with suppress(OSError):  # an old kernel or a sandbox may refuse
            return os.memfd_create("seqloader")
    elif (create := _libc_memfd_create()) is not None:
        descriptor: int = create(b"seqloader", _MFD_CLOEXEC)
        if descriptor >= 0:
            return descriptor
    return systems.open_unnamed_memory()


@functools.cache
def _libc_memfd_create() -> Any:
    """libc's function, if it has one. conda's Python is built without, whatever libc it runs on."""
    return getattr(ctypes.CDLL(None), "memfd_create", None)


# Once users hold this many slots, batches are copied out instead, so that `list(loader)` works.
MAX_HELD = 8
# A slot that one outsized batch has inflated is replaced after this many ordinary ones.
_MAX_OVERSIZED_USES = 8
_SPARE_BYTES = 1 << 20
# Only this many loaders keep their free slots, for a program may have hundreds of idle ones.
_MAX_ACTIVE_LOADERS = 4
# Only this many of a loader's slots keep a descriptor, so that a deep prefetch fits `ulimit -n`.
# Each of the others can serve only the worker that made it.
_MAX_DESCRIPTORS = 64


@dataclass(eq=False, slots=True)
class _Slot:
    """Room for one batch in shared memory, and who is using it."""

    holder: Callable[[], object]  # a weak reference: the slot is free once its holder is gone
    segment: Segment | None = None
    delivered: bool = False  # whether the holder is a batch, rather than a lease
    retired: bool = False  # never to be used again once it is free
    oversized_uses: int = 0  # batches in a row that needed only a fraction of it
    maker: object = None  # if it has no descriptor, the one worker that can fill it


class SlotLease:
    """The right to one slot, from the moment that a job is sent until its batch is delivered."""

    def __init__(self, slots: "Slots", slot: _Slot) -> None:
        self.slots = slots
        self._slot = slot
        slot.holder, slot.delivered = weakref.ref(self), False

    @property
    def segment(self) -> Segment | None:
        return self._slot.segment

    def replace(self, segment: Segment, maker: object) -> None:
        """Take the new memory that the worker `maker` has made for the slot."""
        self._slot.segment, self._slot.maker = segment, None
        if self.slots.count_descriptors() > _MAX_DESCRIPTORS:
            self._slot.maker = maker
            segment.close_descriptor()

    def view(self, used: int) -> NDArray[np.uint8]:
        """The slot's bytes, as a new array that holds the slot while it or any view of it lives."""
        assert self._slot.segment is not None
        is_oversized = self._slot.segment.size > 4 * used + _SPARE_BYTES
        self._slot.oversized_uses = self._slot.oversized_uses + 1 if is_oversized else 0
        self._slot.retired = self._slot.oversized_uses >= _MAX_OVERSIZED_USES
        region = np.frombuffer(self._slot.segment.buffer, np.uint8)
        self._slot.holder, self._slot.delivered = weakref.ref(region), True
        return region


class Slots:
    """A loader's reusable slots. They outlive its workers, and are added rather than waited for."""

    def __init__(self) -> None:
        self._slots: list[_Slot] = []
        self._lock = threading.RLock()  # a signal handler may call `clear` at any time
        self._warned = False
        self._last_used = 0.0
        _all_slots[id(self)] = self

    def mark_active(self) -> None:
        """Note that an epoch is starting, and free the spare slots of the longest-idle loaders."""
        self._last_used = time.monotonic()
        for slots in sorted(_all(), key=lambda slots: slots._last_used)[:-_MAX_ACTIVE_LOADERS]:
            with slots._lock:
                slots._slots = [slot for slot in slots._slots if slot.holder() is not None]

    def acquire(self, preferred: Container[bytes]) -> SlotLease:
        """A free slot, if possible one with a `preferred` token, or else a new and empty one."""
        with self._lock:
            free = [slot for slot in self._slots if slot.holder() is None]
            for slot in [slot for slot in free if slot.retired]:
                free.remove(slot)
                self._slots.remove(slot)
            for slot in free:
                if slot.segment is not None and slot.segment.token in preferred:
                    return SlotLease(self, slot)
            for slot in free:
                if slot.maker is None:
                    return SlotLease(self, slot)
            self._slots.append(slot := _Slot(holder=lambda: None))
            return SlotLease(self, slot)

    def forget(self, maker: object) -> None:
        """Free the slots that only a worker which has ended could fill."""
        with self._lock:
            self._slots = [slot for slot in self._slots if slot.maker is not maker]

    def count_descriptors(self) -> int:
        return sum(slot.segment is not None and slot.maker is None for slot in self._slots)

    def tokens(self) -> set[bytes]:
        return {slot.segment.token for slot in self._slots if slot.segment is not None}

    def can_hold_more(self) -> bool:
        """Whether the user may be given one more batch as a view of its slot."""
        return len(self._held()) < MAX_HELD

    def warn_of_shortage(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"DataLoader could not get shared memory ({cause}), so batches are going through "
                "a socket, which is slower. Free some memory, or lower batch_size, num_workers or "
                "prefetch_factor.",
                RuntimeWarning,
            )

    def clear(self) -> None:
        """Free the memory. A slot that is in use lasts until its holder is gone."""
        with self._lock:
            self._slots = []

    def _held(self) -> list[_Slot]:
        return [slot for slot in self._slots if slot.delivered and slot.holder() is not None]


# Unlike a WeakSet, this can be listed while another thread adds to it.
_all_slots: weakref.WeakValueDictionary[int, Slots] = weakref.WeakValueDictionary()


def _all() -> list[Slots]:
    return [slots for reference in _all_slots.valuerefs() if (slots := reference()) is not None]


def _retire_held_slots() -> None:
    for slots in _all():
        for slot in slots._held():
            slot.retired = True  # the child may go on reading its batch


def _drop_inherited_slots() -> None:
    for slots in _all():
        slots._lock = threading.RLock()
        for slot in slots._slots:
            slot.segment = None
        slots.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retire_held_slots, after_in_child=_drop_inherited_slots)
