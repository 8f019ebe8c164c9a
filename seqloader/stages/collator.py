"""The call of a `collate_fn` for a batch stage, with errors that name the samples at fault."""

from collections.abc import Callable, Sequence
from typing import Any

from seqloader.base.messages import add_note, name_of
from seqloader.batches.collate import is_default_collate, writer_of
from seqloader.batches.memory import Memory
from seqloader.batches.mismatch import explain_mismatch, name_keys
from seqloader.batches.packed import joins_documents, positions_of_rows
from seqloader.reading.deferred import resolved
from seqloader.stages.iterators import stray_stop
from seqloader.workers.failures import UnquotedMessage

CollateFn = Callable[[Any], Any]

_PLAIN_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


class Collator:
    """Calls a `collate_fn`. An error names samples by `key_name`, `known_as` and `file_of`."""

    def __init__(
        self,
        collate_fn: CollateFn,
        key_name: str,
        known_as: Callable[[Any], Sequence[Any]] = list,
        file_of: Callable[[Any], str | None] = lambda key: None,
    ) -> None:
        self._collate_fn = collate_fn
        self._write = writer_of(collate_fn)
        self._key_name = key_name
        self._known_as = known_as
        self._file_of = file_of

    def collate(self, samples: Any, keys: Any, memory: Memory) -> Any:
        """The batch of the samples that were read from `keys`, in `memory` if the collate can."""
        try:
            if self._write is not None:
                return self._write(samples, memory)
            positions = positions_of_rows(samples)  # first, as a collate may take them out
            batch = self._collate_fn(samples)
            if positions and joins_documents(batch, positions):
                raise ValueError(
                    f"The collate_fn {name_of(self._collate_fn)} adds an attention_mask to packed "
                    "rows or loses their bounds, so their documents would attend to each other. "
                    "Leave out collate_fn, or have yours call seqloader.default_collate."
                )
            return batch
        except Exception as error:
            is_default = is_default_collate(self._collate_fn)
            if is_default and (finished := resolved(samples)) is not samples:
                # Only some were deferred, or else the message has to show what they come to.
                return self.collate(finished, keys, memory)
            own, keys = list(keys), self._known_as(keys)
            if isinstance(error, StopIteration):
                raise stray_stop(f"Collating {name_keys(self._key_name, keys)}") from error
            one_per_key = isinstance(samples, list) and len(samples) == len(keys) > 0
            if is_default and one_per_key and type(error) in _PLAIN_ERRORS:
                explanation = explain_mismatch(
                    samples, keys, self._key_name, lambda place: self._file_of(own[place])
                )
                raise type(error)(UnquotedMessage(f"{explanation}\nThe cause: {error}")) from error
            add_note(error, f"Raised while collating {name_keys(self._key_name, keys)}.")
            raise
