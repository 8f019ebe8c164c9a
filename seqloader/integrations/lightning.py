"""The one way in which Lightning resumes differently from a plain loop."""

from contextlib import suppress
from typing import Any

from seqloader.reports import callers_frame


def skip_finished_epoch(loader: Any, delivered: int) -> None:
    """Under Lightning, run out the empty rest of an epoch whose batches have all been delivered.

    Lightning counts that epoch as done, and would take the empty one for the next.
    """
    caller = callers_frame()[0].f_globals.get("__name__", "")
    if caller.startswith(("lightning.", "pytorch_lightning.")):
        is_finished = False
        with suppress(TypeError):  # it has no length
            is_finished = delivered == len(loader) > 0
        if is_finished:
            for _ in loader:
                pass
