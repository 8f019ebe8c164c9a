"""Packed rows give a transformers model the logits and the loss of their documents run apart."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import seqloader

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": LlamaConfig(**SIZES, intermediate_size=32, initializer_range=0.2),
    "gpt2": GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0, initializer_range=0.2),
}


def some_documents():
    """Each begins with a token of its own, and has the first third of its labels masked."""
    random, documents = np.random.default_rng(0), []
    for number, length in enumerate([1, 1, 2, *random.integers(2, 12, 9)], 1):
        tokens = [number, *random.integers(1, 50, length - 1).tolist()]
        labels = [-100] * (length // 3) + tokens[length // 3 :]
        documents.append({"input_ids": tokens, "labels": labels, "attention_mask": [1] * length})
    return documents


@pytest.mark.parametrize("form", ["rows", "padding-free rows", "padding-free documents"])
@pytest.mark.parametrize(
    ("name", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("gpt2", "sdpa")]
)
@torch.no_grad()
def test_documents_do_not_see_each_other(name, attention, form):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[name], attn_implementation=attention).eval()
    documents = some_documents()
    dataset = documents if "documents" in form else seqloader.pack_sequences(documents, 24)
    collate = None if form == "rows" else seqloader.PaddingFreeCollate()
    [batch] = seqloader.DataLoader(dataset, len(dataset), collate_fn=collate)
    packed = model(**batch, use_cache=False)

    tokens, logits = batch["input_ids"].flatten(), packed.logits.flatten(0, 1)
    starts = {int(tokens[n]): n for n in (batch["position_ids"].flatten() == 0).nonzero().flatten()}
    assert (0 in tokens) == (form == "rows")
    total, count = 0, 0
    for document in documents:
        alone = model(**{key: torch.tensor([value]) for key, value in document.items()})
        start, length = starts[document["input_ids"][0]], len(document["input_ids"])
        torch.testing.assert_close(logits[start : start + length], alone.logits[0])
        if targets := sum(label != -100 for label in document["labels"][1:]):
            total, count = total + alone.loss * targets, count + targets
    torch.testing.assert_close(packed.loss, total / count)
