"""Keeping packed documents apart under a Hugging Face `Trainer`, whose collators join them."""

import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from seqloader.base import versions
from seqloader.base.messages import name_of, type_name
from seqloader.batches.packed import POSITIONS, USE_CACHE, joins_documents
from seqloader.batches.pad_collate import PadCollate
from seqloader.batches.padding import LOSS_MASKS
from seqloader.text.documents import TOKENS
from seqloader.text.padding_free import PaddingFreeCollate

Collate = Callable[[Any], Any]

# These take `position_ids`, but their recurrent layers carry on from one document to the next.
_BLIND_HYBRIDS = ("jamba", "minimax", "recurrent_gemma", "zaya")
_MEASURED = "5.27"  # the version of transformers that this list is for
# The call by which a model's attention mask follows the documents. Models gained it one by one.
_PACKED_MASK = re.compile(
    r"(create_causal_mask|mask_function)\((?:[^()]|\([^()]*\))*?(position_ids=(?!None)|\*\*)"
)


@contextmanager
def collating_packed_rows(trainer: Any) -> Iterator[None]:
    """While a trainer makes a loader, give it a collator that knows packed rows."""
    theirs, columns = trainer.data_collator, kept_columns(trainer)
    needed = [USE_CACHE, *(LOSS_MASKS if isinstance(theirs, PaddingFreeCollate) else ())]
    if (model := _language_model(trainer)) is not None and _takes_positions(model):
        needed.append(POSITIONS)  # which TRL leaves out of the list
    columns += [name for name in needed if name not in columns]
    trainer.data_collator = _Collator(theirs, _for_rows(theirs), _obstacle(trainer, model))
    try:
        yield
    finally:
        trainer.data_collator = theirs


def _for_rows(theirs: Any) -> Collate:
    """Ours in place of a collator that a trainer chooses for itself. Any other is the user's."""
    transformers, cls = importlib.import_module("transformers"), type(theirs)
    if cls.__module__.startswith("trl.") and cls.__name__ == "DataCollatorForLanguageModeling":
        return PaddingFreeCollate() if theirs.padding_free else PadCollate()
    is_default = (
        theirs is transformers.default_data_collator or cls is transformers.DataCollatorWithPadding
    )
    return PadCollate() if is_default else theirs  # which stacks Arrow's lists too


class _Collator(NamedTuple):
    """The trainer's own collator, except for packed documents. Only a sample shows which it is."""

    theirs: Collate
    for_rows: Collate
    obstacle: str | None

    def __call__(self, samples: Sequence[Any]) -> Any:
        is_packed = isinstance(samples[0], Mapping) and USE_CACHE in samples[0]
        if not (is_packed or isinstance(self.theirs, PaddingFreeCollate)):
            return self.theirs(samples)
        if self.obstacle:
            raise ValueError(self.obstacle)
        if not is_packed:
            return self.theirs(samples)
        positions = [each[POSITIONS] for each in samples]
        if any(len(each[TOKENS]) != len(each[POSITIONS]) for each in samples if TOKENS in each):
            raise ValueError(
                f"The {TOKENS} of a packed row have been cut short, and its {POSITIONS} have not. "
                "Under TRL, pass max_length=None."
            )
        batch = self.for_rows(samples)
        if "cu_seq_lens_q" not in batch or joins_documents(batch, positions):
            raise ValueError(
                f"The data_collator {name_of(self.theirs)} adds an attention_mask to packed rows "
                "or leaves out their bounds, so their documents would attend to each other. Leave "
                "out data_collator, or have yours call seqloader.default_collate."
            )
        return batch


def _language_model(trainer: Any) -> Any:
    """The outermost model of transformers', which may lie in an adapter or a compiled module."""
    transformers = importlib.import_module("transformers")
    models = (m for m in trainer.model.modules() if isinstance(m, transformers.PreTrainedModel))
    return next(models, None)


def _takes_positions(model: Any) -> bool:
    # The class's method, as TRL gives the object another.
    return POSITIONS in inspect.signature(type(model).forward).parameters


def _obstacle(trainer: Any, model: Any) -> str | None:
    """Why the trainer's model cannot take packed documents, as far as shows without running it."""
    if model is None:
        return None
    config = model.config.get_text_config()
    if not _takes_positions(model) or config.model_type in _BLIND_HYBRIDS:
        return (
            f"A {type_name(model)} cannot keep packed documents apart. Give it one document in "
            "each row, with a padding collator, or use seqloader.windows if they may be joined."
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)  # older ones have none
    if parallelism is not None and parallelism.cp_enabled:
        return (
            "Accelerate's context parallelism drops the mask that keeps packed documents apart. "
            "Switch it off, or use seqloader.windows without position_ids if they may be joined."
        )
    if versions.is_older("transformers", _MEASURED) and _predates_packing(model, config):
        return (
            f"In {versions.named('transformers')}, a {type_name(model)} cannot keep packed "
            "documents apart. Upgrade transformers."
        )
    if trainer.args.n_gpu > 1 and uses_flash_attention(config):
        return (
            "DataParallel would cut up the bounds of the packed documents, which flash attention "
            "needs whole. Start a process for each GPU, with torchrun or accelerate launch."
        )
    return None


def _predates_packing(model: Any, config: Any) -> bool:
    """Whether it is one of transformers' models, with a mask or a layer that joins documents."""
    names = {cls.__module__ for part in model.modules() for cls in type(part).__mro__}
    theirs = [importlib.import_module(n) for n in names if n.startswith("transformers.models.")]
    is_hybrid = any(isinstance(part, torch.nn.Conv1d) for part in model.modules())
    has_mask = any(_PACKED_MASK.search(inspect.getsource(module)) for module in theirs)
    return bool(theirs) and (is_hybrid or not (has_mask or uses_flash_attention(config)))


def kept_columns(trainer: Any) -> list[str]:
    """The Trainer's own list of the fields that it does not remove from samples."""
    trainer._set_signature_columns_if_needed()
    columns: list[str] = trainer._signature_columns
    return columns


def uses_flash_attention(config: Any) -> bool:
    return "flash" in str(config._attn_implementation)
