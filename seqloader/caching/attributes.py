"""The attributes that a cache keeps of its dataset, for samplers and for naming its labels."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqloader.caching.chunks import Replaced
from seqloader.caching.conversions import snapshot
from seqloader.caching.encoding import Encoder, Field
from seqloader.caching.kinds import Converted

_NAMES = "targets", "classes"
_logger = logging.getLogger("seqloader")


def encode_attributes(dataset: Any, replaced: list[Replaced]) -> Iterator[tuple[str, Field]]:
    """Each of `targets` and `classes` that the dataset has, as a column of one value."""
    for name in _NAMES:
        try:
            if not hasattr(dataset, name):
                continue
            value = getattr(dataset, name)
            if isinstance(value, range) or hasattr(value, "to_numpy"):  # as a pandas Series has
                value = np.asarray(value)
                value = value.tolist() if value.dtype.hasobject else value
            if name == "targets" and replaced and value is not None:
                value = _with_substitutes(value, replaced)
            if type(value) is dict:  # or each class would get a file
                value = Converted(dict, list(value.items()))
            yield name, Encoder().encode([snapshot(value)], f".{name}")
        except Exception as error:  # not worth losing the samples over
            _logger.warning("The cache does not keep the dataset's %s. %s", name, error)


def lend_attributes(cached: Any, dataset: Any) -> None:
    """Give a cache of version 1, which kept none, those of the dataset that it was found for."""
    vars(cached).update({name: getattr(dataset, name) for name in _NAMES if hasattr(dataset, name)})


def _with_substitutes(targets: Any, replaced: list[Replaced]) -> Any:
    if isinstance(targets, dict):
        return targets | {bad.position: targets[bad.substitute] for bad in replaced}
    order = np.arange(len(targets))
    for bad in replaced:
        order[bad.position] = bad.substitute
    if isinstance(targets, list | tuple):
        return type(targets)(targets[index] for index in order.tolist())
    return targets[order]
