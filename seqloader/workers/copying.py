"""Copying a dataset to workers that are not forked: spawned ones, and those of a cluster.

The dataset is pickled once, however many workers there are. Lambdas and a notebook's classes go by
value, with cloudpickle, and a mapped array goes as a reference to its file. Workers on this machine
also share the pickle's memory, and inherit locks and the like from multiprocessing.
"""

import ast
import ctypes
import functools
import io
import pickle
import socket
import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from seqloader.base import stdlib, torch_internals
from seqloader.base.dispatch import Registrations
from seqloader.batches.memory import is_dense
from seqloader.reading.mapped_files import reduce_to_file
from seqloader.samplers.blocks import BlockSource
from seqloader.workers import pickling
from seqloader.workers.jobs import WorkerConfig
from seqloader.workers.pickling import Buffer
from seqloader.workers.serialization import aligned
from seqloader.workers.shared_memory import Segment


class Pickled(NamedTuple):
    """A pickle for a worker, and what goes with it."""

    contents: bytes
    copied: list[Any]  # the classes and functions in it, which must live while replies name them
    buffers: list[pickle.PickleBuffer]  # arrays' memory, if the worker is on this machine
    inherited: list[Any]  # likewise, what multiprocessing must pass on as it starts the worker


class SharedPickle(NamedTuple):
    """A pickle and its buffers in shared memory. Workers map it copy-on-write, as a fork would."""

    storage: Segment | list[bytes]  # the pieces themselves if shared memory has run out
    extents: list[tuple[int, int]]


def dumps(value: object, is_near: bool) -> Pickled:
    """Pickle something for a worker, which `is_near` if it is on this machine."""
    pickler = _Pickler(is_near)
    pickler.dump(value)
    # The pickler remembers what it has written, so this names the very same definitions.
    pickler.dump(pickling.remember_originals(pickler.copied))
    return Pickled(pickler.stream.getvalue(), pickler.copied, pickler.buffers, pickler.inherited)


def loads(contents: Buffer, buffers: Sequence[Buffer] = (), inherited: Sequence[Any] = ()) -> Any:
    unpickler = pickling.unpickler(contents, inherited, buffers)
    value = unpickler.load()
    pickling.learn_originals(unpickler.load())
    return value


def dump_config(config: WorkerConfig, is_near: bool) -> Pickled:
    """Pickle a config and what users have registered, or name the part that will not pickle."""
    try:
        return dumps((config, Registrations.capture()), is_near)
    except Exception as error:
        parts = SimpleNamespace(**vars(config.factory), worker_init_fn=config.start_hook)
        cause = pickling.name_unpicklable(parts, "", lambda part: dumps(part, is_near))
        raise pickle.PicklingError(
            f"Could not pickle what the workers need{cause}: {error}. Create that object in the "
            'worker (on first use, or in worker_init_fn), or pass multiprocessing_context="fork" '
            'or worker_method="thread".'
            if is_near
            else f"Could not pickle the dataset for the cluster{cause}: {error}. Create that "
            "object on first use, or pass num_workers= instead of client=."
        ) from error


def load_config(pickled: bytes | SharedPickle, inherited: Sequence[Any] = ()) -> WorkerConfig:
    """In a worker, unpickle a config and restore what users have registered."""
    contents, *buffers = [pickled] if isinstance(pickled, bytes) else _pieces_of(pickled)
    loaded: tuple[WorkerConfig, Registrations] = loads(contents, buffers, inherited)
    config, registrations = loaded
    registrations.restore()
    return config


def share(pickled: Pickled) -> SharedPickle:
    pieces = [memoryview(pickled.contents), *(buffer.raw() for buffer in pickled.buffers)]
    starts = [0, *accumulate(aligned(piece.nbytes) for piece in pieces)]
    try:
        segment = Segment.create(starts.pop())
        for start, piece in zip(starts, pieces, strict=True):
            segment.buffer[start : start + piece.nbytes] = piece
    except OSError:
        return SharedPickle([bytes(piece) for piece in pieces], [])
    extents = [(start, piece.nbytes) for start, piece in zip(starts, pieces, strict=True)]
    return SharedPickle(segment, extents)


def _pieces_of(shared: SharedPickle) -> list[Buffer]:
    if not isinstance(shared.storage, Segment):
        return [bytearray(piece) for piece in shared.storage]
    memory = memoryview(shared.storage.map_privately())
    return [memory[start : start + size] for start, size in shared.extents]


def reduce_by_value(value: Any) -> Any:
    """Pickle by value a class or function that a running worker could not import."""
    if pickling.is_definition(value) and _must_be_copied(value):
        return cloudpickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


class _Pickler(cloudpickle.Pickler):
    """Pickles a dataset. For a near worker it sets aside large buffers, and what is inherited."""

    def __init__(self, is_near: bool) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.inherited: list[Any] = []
        self.copied: list[Any] = []
        self._is_near = is_near
        set_aside = self.buffers.append if is_near else None
        super().__init__(self.stream, pickle.HIGHEST_PROTOCOL, set_aside)

    def reducer_override(self, value: Any) -> Any:
        if pickling.is_definition(value):
            if self._is_near and not _must_be_copied(value):
                return NotImplemented
            if (reduced := super().reducer_override(value)) is not NotImplemented:
                self.copied.append(value)
            return reduced
        if isinstance(value, BlockSource):
            return value.reduce_for_worker(self._is_near)
        if self._is_near and _must_be_inherited(value):
            return pickling.reduce_out_of_band(value, self.inherited)
        if isinstance(value, np.ndarray):
            return reduce_to_file(value)
        if isinstance(value, torch.TypedStorage):
            return torch_internals.typed, (torch_internals.untyped(value), value.dtype)
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            contents = (ctypes.c_ubyte * value.nbytes()).from_address(value.data_ptr())
            return _storage_over, (pickle.PickleBuffer(contents),)
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            # cloudpickle would send its text, in which its byte offsets mean other places.
            raise TypeError("cannot pickle an open file")
        return NotImplemented


def _must_be_copied(definition: Any) -> bool:
    if definition.__module__ == "__main__" and not _is_reimported(definition):
        return True
    return not pickling.is_importable(definition)


def _must_be_inherited(value: Any) -> bool:
    """Whether only multiprocessing can pass this on, and only as it starts each process."""
    if isinstance(value, torch.Tensor):
        return value.is_cuda or (is_dense(value) and value.is_shared())
    if isinstance(value, torch.UntypedStorage):
        return bool(value.is_shared())
    if stdlib.is_shared_ctype(value):
        return True
    if isinstance(value, socket.socket) or pickling.forking_reducer(type(value)):
        return True
    return any(str(cls.__module__).startswith("multiprocessing.") for cls in type(value).__mro__)


def _storage_over(buffer: Buffer) -> torch.TypedStorage:
    """A storage over a buffer. It is typed, because that is what rebuilding a tensor expects."""
    contents = torch.from_numpy(np.frombuffer(buffer, np.uint8))
    return torch_internals.typed(contents.untyped_storage(), torch.uint8)


def _is_reimported(definition: Any) -> bool:
    """Whether a spawned worker gets a definition of `__main__` by importing the script again.

    It does not get what a notebook defines, or a script does under `if __name__ == "__main__"`. The
    rest is best sent by name, as torch does: it then shares its globals with the script.
    """
    main = sys.modules["__main__"]
    path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if path is None or (spec is not None and spec.name.endswith("__main__")):
        return False
    return definition.__qualname__.partition(".")[0] in _names_outside_guard(path)


@functools.cache
def _names_outside_guard(path: str) -> frozenset[str]:
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    guarded = [s for s in statements if isinstance(s, ast.If) and "__name__" in ast.dump(s.test)]
    return _names_bound(statements) - _names_bound(guarded)


def _names_bound(statements: Iterable[ast.AST]) -> frozenset[str]:
    names: set[str] = set()
    for node in statements:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            names |= _names_bound(ast.iter_child_nodes(node))
    return frozenset(names)
