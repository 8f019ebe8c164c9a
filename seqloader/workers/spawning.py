"""Sending a `WorkerConfig` to workers that are not forked: pickled once, for all of them."""

import ast
import ctypes
import functools
import io
import pickle
import socket
import sys
from collections.abc import Iterable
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
from seqloader.workers.pickling import name_unpicklable
from seqloader.workers.serialization import aligned
from seqloader.workers.shared_memory import Segment


class PickledConfig(NamedTuple):
    """A config's pickles and large buffers. Workers map them copy-on-write, as a fork would."""

    storage: Segment | list[bytes]  # the pieces themselves if shared memory has run out
    extents: list[tuple[int, int]]


def send(config: WorkerConfig) -> tuple[PickledConfig, list[Any], list[Any]]:
    """Pickle a config, and list what each worker must inherit and the definitions it copies."""
    pickler = _Pickler()
    try:
        pickler.dump((config, Registrations.capture()))
    except Exception as error:
        parts = SimpleNamespace(**vars(config.factory), worker_init_fn=config.start_hook)
        cause = name_unpicklable(parts, "", lambda part: _Pickler().dump(part))
        raise pickle.PicklingError(
            f"Could not pickle what the workers need{cause}: {error}. Create that object in the "
            'worker (on first use, or in worker_init_fn), or pass multiprocessing_context="fork" '
            'or worker_method="thread".'
        ) from error
    # The pickler remembers what it has written, so this names the very same definitions.
    pickler.dump(pickling.remember_originals(pickler.copied))
    pieces = [pickler.stream.getbuffer(), *(buffer.raw() for buffer in pickler.buffers)]
    return _store(pieces), pickler.inherited, pickler.copied


def receive(pickled: PickledConfig, inherited: list[Any]) -> WorkerConfig:
    """In a worker, unpickle the config and restore what the user has registered."""
    if isinstance(pickled.storage, Segment):
        memory = memoryview(pickled.storage.map_privately())
        pieces: list[Any] = [memory[start : start + size] for start, size in pickled.extents]
    else:
        pieces = [bytearray(piece) for piece in pickled.storage]
    unpickler = pickling.unpickler(pieces[0], inherited, pieces[1:])
    loaded: tuple[WorkerConfig, Registrations] = unpickler.load()
    config, registrations = loaded
    registrations.restore()
    pickling.learn_originals(unpickler.load())
    return config


def reduce_by_value(value: Any) -> Any:
    """Pickle by value a class or function that a running worker could not import."""
    if pickling.is_definition(value) and _must_be_copied(value):
        return cloudpickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


class _Pickler(cloudpickle.Pickler):
    """Pickles a config, and sets aside its large buffers and what workers must inherit."""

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
        if isinstance(value, BlockSource):
            return value.reduce_for_worker()
        if must_be_inherited(value):
            return pickling.reduce_out_of_band(value, self.inherited)
        if isinstance(value, np.ndarray):
            return reduce_to_file(value)
        if isinstance(value, torch.TypedStorage):
            return torch_internals.typed, (torch_internals.untyped(value), value.dtype)
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            contents = (ctypes.c_ubyte * value.nbytes()).from_address(value.data_ptr())
            return _storage_over, (pickle.PickleBuffer(contents),)
        pickling.refuse_open_file(value)
        return NotImplemented


def _must_be_copied(definition: Any) -> bool:
    if definition.__module__ == "__main__" and not is_reimported(definition):
        return True
    return not pickling.is_importable(definition)


def must_be_inherited(value: Any) -> bool:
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


def _storage_over(buffer: Any) -> torch.TypedStorage:
    """A storage over a buffer. It is typed, because that is what rebuilding a tensor expects."""
    contents = torch.from_numpy(np.frombuffer(buffer, np.uint8))
    return torch_internals.typed(contents.untyped_storage(), torch.uint8)


def _store(pieces: list[memoryview]) -> PickledConfig:
    starts = [0, *accumulate(aligned(piece.nbytes) for piece in pieces)]
    try:
        segment = Segment.create(starts.pop())
        for start, piece in zip(starts, pieces, strict=True):
            segment.buffer[start : start + piece.nbytes] = piece
    except OSError:
        return PickledConfig([bytes(piece) for piece in pieces], [])
    extents = [(start, piece.nbytes) for start, piece in zip(starts, pieces, strict=True)]
    return PickledConfig(segment, extents)


def is_reimported(definition: Any) -> bool:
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
