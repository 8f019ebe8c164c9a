"""Errors for which a whole file is to blame, so that `max_errors` can count them as one.

Every sample of a missing or damaged shard fails, and each would fetch its block once more. So under
`max_errors` a pass remembers the blocks that have failed, and their samples then fail at once.
"""

import copy
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")
Failures = dict[Hashable, Exception]  # by block

_SHARD = "_seqloader_shard"
_remembered: ContextVar[Failures | None] = ContextVar("failures", default=None)


def blame(error: Exception, shard: str, block: Hashable = None) -> None:
    """Say which file an error is of, and which block, if that is not worth asking for again."""
    vars(error)[_SHARD] = shard
    if block is not None and (failures := _remembered.get()) is not None:
        failures[block] = _afresh(error)


def blamed_shard(error: Exception) -> str | None:
    return vars(error).get(_SHARD)


def earlier_failure(block: Hashable) -> Exception | None:
    """The error that a block has given in this pass, if failures are being remembered."""
    error = (_remembered.get() or {}).get(block)
    return error and _afresh(error)


def is_remembering() -> bool:
    return _remembered.get() is not None


def remembering(failures: Failures, work: Callable[..., Result], *arguments: object) -> Result:
    token = _remembered.set(failures)
    try:
        return work(*arguments)
    finally:
        _remembered.reset(token)


def _afresh(error: Exception) -> Exception:
    """A copy without its traceback, which holds batches, or the notes on one sample."""
    vars(fresh := copy.copy(error)).pop("__notes__", None)
    return fresh
