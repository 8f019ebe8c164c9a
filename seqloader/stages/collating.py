"""Calling a `collate_fn`, and saying what went wrong if it fails."""

from collections.abc import Callable, Sequence
from typing import Any

from seqloader.batches.collate import is_default_collate, writer_of
from seqloader.batches.memory import Memory
from seqloader.batches.mismatch import explain_mismatch, name_keys
from seqloader.reports import add_note
from seqloader.sources.deferred import resolved
from seqloader.stages.iterators import stray_stop
from seqloader.workers.failures import UnquotedMessage

_PLAIN_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


def collate(
    samples: Any,
    collate_fn: Any,
    memory: Memory,
    keys_of_samples: Callable[[], Sequence[Any]],
    key_name: str = "dataset index",
) -> Any:
    """Collate some samples, into `memory` if the collate can. Their keys are for an error."""
    try:
        write = writer_of(collate_fn)
        return collate_fn(samples) if write is None else write(samples, memory)
    except StopIteration as error:
        raise stray_stop(f"Collating {name_keys(key_name, keys_of_samples())}") from error
    except Exception as error:
        if is_default_collate(collate_fn) and (finished := resolved(samples)) is not samples:
            # Only some were deferred, or else the message has to show what they come to.
            return collate(finished, collate_fn, memory, keys_of_samples, key_name)
        keys = keys_of_samples()
        one_per_key = isinstance(samples, list) and len(samples) == len(keys) > 0
        if is_default_collate(collate_fn) and one_per_key and type(error) in _PLAIN_ERRORS:
            explanation = explain_mismatch(samples, keys, key_name)
            raise type(error)(UnquotedMessage(f"{explanation}\nThe cause: {error}")) from error
        add_note(error, f"Raised while collating {name_keys(key_name, keys)}.")
        raise
