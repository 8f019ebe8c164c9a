"""Telling that `set_epoch` has been called on a sampler or a dataset, even with the same number.

After a peek at a batch, a loop that sets epoch 0 changes nothing that `==` could see. So a loader
leaves an epoch that it has set or seen as an equal object, which the next assignment replaces.
"""

from typing import Any

from seqloader.base.stdlib import attributes_of, twin_of
from seqloader.integrations.library_internals import epoch_tensor_of

_WRITES = "writes_seen_by_seqloader"


def mark_epoch(holder: Any) -> None:
    if _has_plain_epoch(holder):
        vars(holder)["epoch"] = twin_of(vars(holder)["epoch"])
    elif tensor := epoch_tensor_of(holder):
        tensor[0][_WRITES] = tensor[1]


def is_epoch_marked(holder: Any) -> bool | None:
    """Whether its epoch is as some loader left it, or None if there is no telling."""
    if _has_plain_epoch(holder):
        return vars(holder)["epoch"] is twin_of(vars(holder)["epoch"])
    tensor = epoch_tensor_of(holder)
    return None if tensor is None else tensor[0].get(_WRITES) == tensor[1]


def _has_plain_epoch(holder: Any) -> bool:
    epoch = attributes_of(holder).get("epoch")
    # A Python that shares even these would show every epoch as marked.
    return type(epoch) is int and epoch >= 0 and twin_of(epoch) is not epoch + 0
