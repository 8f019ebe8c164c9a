"""From texts to a loss, through a real tokenizer, the cache and `PadCollate`."""

import tokenizers
import torch
import transformers

import seqloader

WORDS = [f"w{number}" for number in range(20)]
TEXTS = [" ".join(WORDS[: 1 + number % 9]) for number in range(30)]


def make_tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def test_what_a_tokenizer_returns_is_stored_and_found_again(tmp_path, caplog):
    def run():
        def tokenize(texts):
            return tokenizer(texts, truncation=True, max_length=4, return_overflowing_tokens=True)

        tokenizer = make_tokenizer()
        cached = seqloader.map_to_cache(tokenize, TEXTS, tmp_path, batch_size=7, progress=False)
        assert [each["input_ids"].tolist() for each in cached] == tokenize(TEXTS)["input_ids"]
        return len(cached)

    assert run() == run() > len(TEXTS)
    assert not caplog.text


def test_a_model_takes_the_batches_as_they_are(tmp_path):
    def tokenize(texts):
        for encoding in map(tokenizer, texts):
            encoding["labels"] = encoding["input_ids"]
            yield encoding

    tokenizer = make_tokenizer()
    cached = seqloader.map_to_cache(tokenize, TEXTS, tmp_path, progress=False)
    sampler = seqloader.TokenBatchSampler(cached, 64, key="input_ids")
    collate = seqloader.PadCollate({"labels": -100})
    batch = next(iter(seqloader.DataLoader(cached, batch_sampler=sampler, collate_fn=collate)))
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config).eval()
    wide = {name: field.long() for name, field in batch.items()}
    assert torch.equal(model(**batch).loss, model(**wide).loss)
