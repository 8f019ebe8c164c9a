"""The private names of other libraries that we use. None of them is imported here."""

import json
import random
import re
import sys
from typing import Any

import torch

from seqloader.base.stdlib import attributes_of

# Accelerate asks a loader for this before it replaces it, and leaves it alone if it is true.
IS_PREPARED = "_is_accelerate_prepared"
# By class, what a Hugging Face stream keeps that has no bearing on its items: its position, the
# process's connections and credentials, and folders that every other dataset is downloaded to.
_STREAM_BOOKKEEPING = {
    "IterableDataset": {"_IterableDataset__hffs_cache", "_state_dict", "_token_per_repo_id"},
    "_BaseExamplesIterable": {"_state_dict"},
    "DatasetBuilder": {
        *("_cache_dir", "_cache_dir_root", "_cache_downloaded_dir", "_output_dir", "_fs"),
        *("cache_dir", "token", "storage_options"),
    },
    "DownloadConfig": {"cache_dir", "token", "storage_options"},
}
# What a transformers tokenizer keeps of where it came from, and of the texts that it has seen.
_TOKENIZER_BOOKKEEPING = re.compile(
    r"name_or_path|init_inputs|init_kwargs|files_loaded|deprecation_warnings|verbose|_?cache(_.*)?"
)
# Not `hf://`, whose URLs the `datasets` library pins to a commit.
_SERVED = re.compile(r"\b(https?|s3a?|gc?s|az|abfss?|s?ftp|oci|hdfs)://")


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


def without_bookkeeping(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """An object's state. If it is part of a Hugging Face stream, only what decides the items."""
    for base in cls.__mro__:
        if str(base.__module__).startswith("datasets.") and base.__name__ in _STREAM_BOOKKEEPING:
            return {
                # The rest of a `DatasetInfo` is filled in once the dataset has been downloaded.
                name: getattr(part, "features", part) if name in ("info", "_info") else part
                for name, part in state.items()
                if name not in _STREAM_BOOKKEEPING[base.__name__]
            }
    return state


def streams_from_a_server(part: Any) -> bool:
    """Whether it is the source of a Hugging Face stream, whose files may change at their URLs."""
    if type(part).__module__ != "datasets.iterable_dataset":
        return False
    arguments = attributes_of(part).get("kwargs", {})
    return any(_SERVED.search(repr(arguments[name])) for name in arguments if "file" in name)


def tokenizer_settings(value: Any) -> dict[str, Any] | None:
    """What decides a tokenizer's output, or None if it is no tokenizer that we know."""
    bases = {(str(base.__module__).split(".")[0], base.__name__) for base in type(value).__mro__}
    if ("tokenizers", "Tokenizer") in bases:
        special = getattr(value, "encode_special_tokens", False)
        return {"definition": value.to_str().encode(), "encode_special_tokens": special}
    if ("sentencepiece", "SentencePieceProcessor") in bases:
        return {**attributes_of(value), "this": None, "_processor": value.serialized_model_proto()}
    if ("tiktoken", "Encoding") in bases:
        names = "_pat_str", "_mergeable_ranks", "_special_tokens"
        return {name: getattr(value, name) for name in names}
    if ("transformers", "PreTrainedTokenizerBase") not in bases:
        return None
    settings = {
        name: part
        for name, part in vars(value).items()
        if not (_TOKENIZER_BOOKKEEPING.fullmatch(name) or name in value.vocab_files_names)
    }
    if value.is_fast:
        # Each call sets these two from its own arguments, and leaves them behind.
        definition = json.loads(value.backend_tokenizer.to_str())
        definition |= {"truncation": None, "padding": None}
        settings |= {"_tokenizer": json.dumps(definition).encode(), "_vocab": None, "_merges": None}
    return settings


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
