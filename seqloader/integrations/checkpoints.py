"""Keeping a loader's state in a framework's checkpoint."""

from pathlib import Path
from typing import Any

import torch

from seqloader.reports import warn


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
            try:
                return torch.load(each, weights_only=True)
            except Exception as error:
                _warn_of_unused_state(error)
                break
    return None


def load_or_warn(loader: Any, state: Any) -> bool:
    """Load a state if it suits the loader. The rest of a checkpoint is of use either way."""
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        _warn_of_unused_state(error)
        return False
    return True


def _warn_of_unused_state(error: Exception) -> None:
    warn(
        "The loader's state in this checkpoint cannot be used, so the first epoch may repeat or "
        f"miss samples. {error}"
    )


def _path_for(path: Path, ranks: int, rank: int) -> Path:
    return path.with_name(f"{path.name}.rank{rank}of{ranks}")
