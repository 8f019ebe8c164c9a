"""Calling a `collate_fn`, and saying what went wrong if it fails."""

from collections.abc import Callable, Sequence
from typing import Any

from seqloader.base.messages import add_note
from seqloader.batches.collate import is_default_collate, writer_of
from seqloader.batches.memory import Memory
from seqloader.batches.mismatch import explain_mismatch, name_keys
from seqloader.reading.deferred import resolved
from seqloader.stages.iterators import stray_stop
from seqloader.workers.failures import UnquotedMessage

_PLAIN_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


class Collator:
    """Calls a `collate_fn`. An error names samples by `key_name` and `known_as(keys)`."""

    def __init__(
        self, collate_fn: Any, key_name: str, known_as: Callable[[Any], Sequence[Any]] = list
    ) -> None:
        self._collate_fn = collate_fn
        self._write = writer_of(collate_fn)
        self._key_name = key_name
        self._known_as = known_as

    def collate(self, samples: Any, keys: Any, memory: Memory) -> Any:
        """The batch of the samples that were read from `keys`, in `memory` if the collate can."""
        try:
            return (
                self._collate_fn(samples) if self._write is None else self._write(samples, memory)
            )
        except Exception as error:
            is_default = is_default_collate(self._collate_fn)
            if is_default and (finished := resolved(samples)) is not samples:
                # Only some were deferred, or else the message has to show what they come to.
                return self.collate(finished, keys, memory)
            keys = self._known_as(keys)
            if isinstance(error, StopIteration):
                raise stray_stop(f"Collating {name_keys(self._key_name, keys)}") from error
            one_per_key = isinstance(samples, list) and len(samples) == len(keys) > 0
            if is_default and one_per_key and type(error) in _PLAIN_ERRORS:
                explanation = explain_mismatch(samples, keys, self._key_name)
                raise type(error)(UnquotedMessage(f"{explanation}\nThe cause: {error}")) from error
            add_note(error, f"Raised while collating {name_keys(self._key_name, keys)}.")
            raise
