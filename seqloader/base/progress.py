"""The one kind of progress bar that the package shows."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

_LONGEST_TITLE = 64  # tqdm cuts a line off at the terminal's edge, which would hide the numbers
_PATIENCE_SECONDS = 3


def progress_bar(
    title: str,
    unit: str,
    total: int | None,
    items: Iterable[Any] | None = None,
    *,
    done: int = 0,
    is_shown: bool = True,
    only_if_slow: bool = False,
) -> "tqdm[Any]":
    """A bar on standard error, which counts `items` as they are iterated, or its `update` calls.

    Args:
        title: what is being done and to what, such as "Caching Photos". A URL in it must be without
            its credentials. A long title loses its middle.
        unit: what is counted, in the singular, or "B" for bytes.
        done: how many were done before, as when a build resumes.
        only_if_slow: whether to appear only after a few seconds.
    """
    from tqdm import tqdm  # slow to import

    if len(title) > _LONGEST_TITLE:
        title = f"{title[: _LONGEST_TITLE // 2]}...{title[3 - _LONGEST_TITLE // 2 :]}"
    return tqdm(
        items,
        title,
        total,
        unit=unit,
        unit_scale=unit == "B",
        initial=done,
        disable=not is_shown,
        delay=_PATIENCE_SECONDS * only_if_slow,
    )
