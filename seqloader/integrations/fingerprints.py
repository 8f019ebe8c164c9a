"""What a cache's fingerprint takes of tokenizers and of Hugging Face streams.

Their pickles hold much that has no bearing on their output: where they were loaded from, what they
have been used on, this process's connections. A cache that hashed those would be rebuilt in every
run. So these handlers give only what decides the output, for which they must read private names.

Each `register_` function imports one library, and is called when one of its objects turns up (see
`FINGERPRINT_PLUGINS`). If a version of the library does not fit, the fingerprint raises, and asks
for a `key`.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import Any

from seqloader.base.stdlib import attributes_of
from seqloader.caching.fingerprint.parts import (
    Rest,
    State,
    Step,
    Uncovered,
    as_pickled,
    contents_of,
)

# What a transformers tokenizer keeps of where it came from, and of the texts that it has seen.
_TOKENIZER_BOOKKEEPING = re.compile(
    r"name_or_path|init_inputs|init_kwargs|files_loaded|deprecation_warnings|verbose|_?cache(_.*)?"
)
# By class, what a stream keeps that has no bearing on its items: its position, the process's
# connections and credentials, and folders that every other dataset is downloaded to.
_STREAM_BOOKKEEPING = {
    "datasets:IterableDataset": {
        "_IterableDataset__hffs_cache",
        "_state_dict",
        "_token_per_repo_id",
    },
    "datasets:DatasetBuilder": {
        *("_cache_dir", "_cache_dir_root", "_cache_downloaded_dir", "_output_dir", "_fs"),
        *("cache_dir", "token", "storage_options"),
    },
    "datasets:DownloadConfig": {"cache_dir", "token", "storage_options"},
}
# Not `hf://`, whose URLs the `datasets` library pins to a commit.
_SERVED = re.compile(r"\b(https?|s3a?|gc?s|az|abfss?|s?ftp|oci|hdfs)://")


def register_tokenizers() -> None:
    def settings(tokenizer: Any) -> State:
        special = getattr(tokenizer, "encode_special_tokens", False)
        return {"definition": tokenizer.to_str().encode(), "encode_special_tokens": special}

    _register_tokenizer("tokenizers:Tokenizer", settings)


def register_sentencepiece() -> None:
    def settings(tokenizer: Any) -> State:
        model = tokenizer.serialized_model_proto()
        return {**attributes_of(tokenizer), "this": None, "_processor": model}

    _register_tokenizer("sentencepiece:SentencePieceProcessor", settings)


def register_tiktoken() -> None:
    def settings(tokenizer: Any) -> State:
        names = "_pat_str", "_mergeable_ranks", "_special_tokens"
        return {name: getattr(tokenizer, name) for name in names}

    _register_tokenizer("tiktoken:Encoding", settings)


def register_transformers() -> None:
    def settings(tokenizer: Any) -> State:
        kept = {
            name: part
            for name, part in vars(tokenizer).items()
            if not (_TOKENIZER_BOOKKEEPING.fullmatch(name) or name in tokenizer.vocab_files_names)
        }
        if tokenizer.is_fast:
            # Each call sets these two from its own arguments, and leaves them behind.
            definition = json.loads(tokenizer.backend_tokenizer.to_str())
            definition |= {"truncation": None, "padding": None}
            kept |= {"_tokenizer": json.dumps(definition).encode(), "_vocab": None, "_merges": None}
        return kept

    _register_tokenizer("transformers:PreTrainedTokenizerBase", settings)


def _register_tokenizer(cls: str, settings_of: Callable[[Any], State]) -> None:
    def parts(tokenizer: Any) -> Iterator[Step]:
        settings = settings_of(tokenizer)
        texts = [part for part in settings.values() if type(part) is str]
        # Its strings are tokens and no paths, but a subclass may read a file of its own.
        yield from (("", part) for part in (*filter(os.path.isfile, texts), Rest.WORDS))
        yield from ((f".{name}", part) for name, part in sorted(settings.items()))

    contents_of.register(resolve_name(cls), parts)


def register_datasets() -> None:
    for cls, ignored in _STREAM_BOOKKEEPING.items():
        contents_of.register(resolve_name(cls), partial(_without, ignored))
    contents_of.register(resolve_name("datasets.iterable_dataset:_BaseExamplesIterable"), _examples)


def _without(ignored: Collection[str], value: object) -> Iterator[Step]:
    def select(state: State) -> State:
        return {
            # The rest of a `DatasetInfo` is filled in once the dataset has been downloaded.
            name: getattr(part, "features", part) if name in ("info", "_info") else part
            for name, part in state.items()
            if name not in ignored
        }

    return as_pickled(value, select)


def _examples(source: object) -> Iterator[Step]:
    """A step of a stream. If it reads files from a server, those may change at their URLs."""
    arguments = attributes_of(source).get("kwargs", {})
    if any(_SERVED.search(repr(arguments[name])) for name in arguments if "file" in name):
        return iter([("", Uncovered(type(source), is_remote=True))])
    return _without({"_state_dict"}, source)
