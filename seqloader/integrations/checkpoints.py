"""Keeping a loader's state in a framework's checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from seqloader.base.messages import add_note


def save_for_rank(path: Path, state: Any, ranks: int, rank: int) -> None:
    """Write one rank's state. Rank 0's goes to `path`, and the others' beside it."""
    if rank == 0:
        for other in path.parent.glob(f"{path.name}.rank*"):
            if not other.name.endswith(f"of{ranks}"):  # it is left from an earlier run
                other.unlink(missing_ok=True)
    torch.save(state, _path_for(path, ranks, rank) if rank else path)


def read_for_rank(path: Path, ranks: int, rank: int) -> Any:
    """This rank's state if as many ranks saved theirs, or else rank 0's, or else None."""
    for each in (_path_for(path, ranks, rank), path):
        if each.exists():
            return torch.load(each, weights_only=True)
    return None


@contextmanager
def loading(path: Path) -> Iterator[None]:
    """Add the cure to an error in reading a checkpoint's state or in giving it to a loader."""
    try:
        yield
    except Exception as error:
        add_note(
            error,
            "The loader's state in this checkpoint cannot be used. To go on without it, which may "
            f"repeat or miss samples, delete {path}*",
        )
        raise


def _path_for(path: Path, ranks: int, rank: int) -> Path:
    return path.with_name(f"{path.name}.rank{rank}of{ranks}")
