"""The one way in which Lightning resumes differently from a plain loop."""

from contextlib import suppress
from typing import Any

from seqloader.reports import callers_frame


def finish_spent_epoch(loader: Any, delivered: int) -> None:
    """A state from after the last batch resumes into the empty rest of that epoch. Lightning counts
    that epoch as done, and would take the empty one for the next.
    """
    caller = callers_frame()[0].f_globals.get("__name__", "")
    if caller.startswith(("lightning.", "pytorch_lightning.")):
        is_spent = False
        with suppress(TypeError):  # it has no length
            is_spent = delivered == len(loader) > 0
        if is_spent:
            for _ in loader:
                pass
