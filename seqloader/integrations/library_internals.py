"""The private names of other libraries that we use. None of them is imported here."""

import random
import sys
from typing import Any

import torch

from seqloader.base.stdlib import attributes_of

# Accelerate asks a loader for this before it replaces it, and leaves it alone if it is true.
IS_PREPARED = "_is_accelerate_prepared"


def row_numbers_of(dataset: Any) -> Any:
    """The Arrow column that says which rows of its table a `Dataset` has, or None for all."""
    return None if dataset._indices is None else dataset._indices.table.column(0)


def has_shuffle_buffer(parts: list[Any]) -> bool:
    """Whether one of a stream's parts is Hugging Face's buffer, which its state leaves out."""
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for part in parts)


def forget_loaded_state(parts: list[Any]) -> None:
    """Keep the Hugging Face streams among them from starting every epoch at a loaded state."""
    for part in parts:
        if "_starting_state_dict" in attributes_of(part):
            part.load_state_dict(None)


def is_split_by_rank(stream: Any) -> bool:
    """Whether it is a Hugging Face stream that `split_dataset_by_node` has made one rank's."""
    return getattr(attributes_of(stream).get("_distributed"), "world_size", 1) > 1


def epoch_tensor_of(stream: Any) -> tuple[dict[str, Any], int] | None:
    """The attributes of the tensor that holds a Hugging Face stream's epoch, and its writes."""
    epoch = attributes_of(stream).get("_epoch")
    if not isinstance(epoch, torch.Tensor) or epoch.is_inference():
        return None
    return vars(epoch), epoch._version


def sampler_in_wrapper(wrapper: Any) -> Any:
    """The sampler that Lightning's `DistributedSamplerWrapper` shards."""
    return wrapper.dataset._sampler


def give_dask_its_own_generator() -> None:
    """Stop Dask's background threads from drawing from Python's global generator.

    They do so for most messages, which would disturb a seeded sampler in the middle of a shuffle.
    """
    for name in ("dask.sizeof", "distributed.comm.core", "distributed.utils_comm"):
        if getattr(module := sys.modules.get(name), "random", None) is random:
            vars(module)["random"] = random.Random()
    compression = sys.modules.get("distributed.protocol.compression")
    if getattr(compression, "randint", None) == random.randint:
        vars(compression)["randint"] = random.Random().randint
