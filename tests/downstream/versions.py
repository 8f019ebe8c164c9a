"""What is spelt in another way in the oldest frameworks that we support."""

import inspect

import datasets
import tokenizers
import torch
import transformers

if datasets.__version__.startswith("3."):  # it imports a name that torchvision no longer has
    datasets.config.TORCHVISION_AVAILABLE = False
IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
GROUP_BY_LENGTH = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)


def let_ranks_load_on_the_cpu():
    """transformers 4 loads a rank's optimiser to "cpu:0", which torch does not know."""
    if IS_TRANSFORMERS_4:
        torch.serialization.register_package(
            11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
        )


def shuffled(stream, **options):
    """A shuffled stream that keeps its shards, which newer versions would join into fewer."""
    if "max_buffer_input_shards" in inspect.signature(stream.shuffle).parameters:
        options["max_buffer_input_shards"] = 1
    return stream.shuffle(seed=0, **options)


def tokenizer_of(vocabulary, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)
