"""Calling a loader's `collate_fn`, and saying what went wrong if it fails."""

from collections.abc import Sequence
from typing import Any

from seqloader.batches.collate import collate_into, is_default_collate
from seqloader.batches.memory import Memory
from seqloader.batches.mismatch import explain_mismatch, name_keys
from seqloader.batches.pad_collate import PadCollate, pad_into
from seqloader.reports import add_note
from seqloader.stages.iterators import stray_stop
from seqloader.workers.failures import UnquotedMessage

_PLAIN_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


def collate(
    samples: Any, collate_fn: Any, memory: Memory | None, keys: Sequence[Any], key_name: str
) -> Any:
    """Collate the samples that were read from `keys`. Our own collates write to `memory`."""
    default = is_default_collate(collate_fn)
    try:
        if default:
            return collate_into(samples, memory)
        if type(collate_fn) is PadCollate:
            return pad_into(collate_fn, samples, memory)
        return collate_fn(samples)
    except StopIteration as error:
        raise stray_stop(f"Collating {name_keys(key_name, keys)}") from error
    except Exception as error:
        one_per_key = isinstance(samples, list) and len(samples) == len(keys) > 0
        if default and one_per_key and type(error) in _PLAIN_ERRORS:
            explanation = explain_mismatch(samples, keys, key_name)
            raise type(error)(UnquotedMessage(f"{explanation}\nThe cause: {error}")) from error
        add_note(error, f"Raised while collating {name_keys(key_name, keys)}.")
        raise
