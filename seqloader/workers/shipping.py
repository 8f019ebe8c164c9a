"""Sending the start-up object to workers that are not forked: pickled once, for all of them."""

import ctypes
import io
import pickle
import socket
import sys
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from seqloader import torch_internals
from seqloader.batches.dispatch import Registrations
from seqloader.batches.memory import is_dense
from seqloader.segments import Segment
from seqloader.sources.mapped_files import reduce_to_file
from seqloader.workers import pickling
from seqloader.workers.arena import aligned
from seqloader.workers.culprits import name_culprit
from seqloader.workers.main_script import is_reimported
from seqloader.workers.producers import Startup


class Shipment(NamedTuple):
    """Pickles and their large buffers. Workers map them copy-on-write, as a fork would."""

    storage: Segment | list[bytes]  # the pieces themselves if shared memory has run out
    extents: list[tuple[int, int]]


def send(startup: Startup) -> tuple[Shipment, list[Any], list[Any]]:
    """The shipment, what each worker must inherit beside it, and the definitions that it copies."""
    pickler = _Pickler()
    try:
        pickler.dump((startup, Registrations.capture()))
    except Exception as error:
        parts = SimpleNamespace(**vars(startup.recipe), worker_init_fn=startup.start_hook)
        culprit = name_culprit(parts, "", lambda part: _Pickler().dump(part))
        raise pickle.PicklingError(
            f"Could not pickle what the workers need{culprit}: {error}. Create that object in the "
            'worker (on first use, or in worker_init_fn), or pass multiprocessing_context="fork" '
            'or worker_method="thread".'
        ) from error
    # The pickler remembers what it has written, so this names the very same definitions.
    pickler.dump(pickling.remember_originals(pickler.copied))
    pieces = [pickler.stream.getbuffer(), *(buffer.raw() for buffer in pickler.buffers)]
    return _store(pieces), pickler.inherited, pickler.copied


def receive(shipment: Shipment, inherited: list[Any]) -> Startup:
    if isinstance(shipment.storage, Segment):
        memory = memoryview(shipment.storage.map_privately())
        pieces: list[Any] = [memory[start : start + size] for start, size in shipment.extents]
    else:
        pieces = [bytearray(piece) for piece in shipment.storage]
    unpickler = pickling.unpickler(pieces[0], inherited, pieces[1:])
    loaded: tuple[Startup, Registrations] = unpickler.load()
    startup, registrations = loaded
    registrations.restore()
    pickling.learn_originals(unpickler.load())
    return startup


def reduce_by_value(value: Any) -> Any:
    """For later messages: copy a class or function that the worker could not import."""
    if pickling.is_definition(value) and _must_be_copied(value):
        return cloudpickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


class _Pickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.inherited: list[Any] = []
        self.copied: list[Any] = []
        super().__init__(self.stream, pickle.HIGHEST_PROTOCOL, self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        if pickling.is_definition(value):
            if not _must_be_copied(value):
                return NotImplemented
            self.copied.append(value)
            return super().reducer_override(value)
        if _must_be_inherited(value):
            return pickling.reduce_aside(value, self.inherited)
        if isinstance(value, np.ndarray):
            return reduce_to_file(value)
        if isinstance(value, torch.TypedStorage):
            return torch_internals.typed, (torch_internals.untyped(value), value.dtype)
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            contents = (ctypes.c_ubyte * value.nbytes()).from_address(value.data_ptr())
            return _storage_over, (pickle.PickleBuffer(contents),)
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            # cloudpickle would send the text, in which the file's byte offsets mean other places.
            raise TypeError("cannot pickle an open file")
        return NotImplemented


def _must_be_copied(definition: Any) -> bool:
    if definition.__module__ == "__main__" and not is_reimported(definition):
        return True
    return not pickling.is_importable(definition)


def _must_be_inherited(value: Any) -> bool:
    """Whether only multiprocessing can pass this on, and only as it starts each process."""
    if isinstance(value, torch.Tensor):
        return value.is_cuda or (is_dense(value) and value.is_shared())
    if isinstance(value, torch.UntypedStorage):
        return bool(value.is_shared())
    if isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
        return hasattr(value, "_wrapper")  # which marks a RawValue or a RawArray
    if isinstance(value, socket.socket) or pickling.forking_reducer(type(value)):
        return True
    return any(str(cls.__module__).startswith("multiprocessing.") for cls in type(value).__mro__)


def _storage_over(buffer: Any) -> torch.TypedStorage:
    """Typed, as `torch.load` gives it, because that is what rebuilding a tensor expects."""
    contents = torch.from_numpy(np.frombuffer(buffer, np.uint8))
    return torch_internals.typed(contents.untyped_storage(), torch.uint8)


def _store(pieces: list[memoryview]) -> Shipment:
    starts = [0, *accumulate(aligned(piece.nbytes) for piece in pieces)]
    try:
        segment = Segment.create(starts.pop())
        for start, piece in zip(starts, pieces, strict=True):
            segment.buffer[start : start + piece.nbytes] = piece
    except OSError:
        return Shipment([bytes(piece) for piece in pieces], [])
    return Shipment(segment, [(start, p.nbytes) for start, p in zip(starts, pieces, strict=True)])
