"""From texts to a loss, through a real tokenizer, the cache and `PadCollate`."""

import sys

import pytest
import tokenizers
import torch
import transformers

import seqloader

WORDS = [f"w{number}" for number in range(20)]
TEXTS = [" ".join(WORDS[: 1 + number % 9]) for number in range(30)]


def bare_tokenizer(vocabulary):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return inner


def make_tokenizer():
    inner = bare_tokenizer({word: number for number, word in enumerate(WORDS)})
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


class SlowTokenizer(transformers.PreTrainedTokenizer):
    """It remembers the words that it has seen, as those for byte pairs do."""

    def __init__(self, vocabulary):
        self.encoder, self.cache = dict(vocabulary), {}
        super().__init__(pad_token="w0")

    @property
    def vocab_size(self):
        return len(self.encoder)

    def get_vocab(self):
        return self.encoder | self.added_tokens_encoder

    def _tokenize(self, text):
        return [self.cache.setdefault(word, word) for word in text.split()]

    def _convert_token_to_id(self, token):
        return self.encoder.get(token, 0)


def fast_tokenizer(vocabulary):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bare_tokenizer(vocabulary), pad_token="w0"
    )


@pytest.fixture
def rebuilds(tmp_path, monkeypatch, caplog):
    def attempt(function):
        caplog.clear()
        seqloader.map_to_cache(function, TEXTS, "cache", progress=False)
        return "Rebuilding" in caplog.text

    monkeypatch.chdir(tmp_path)
    return attempt


@pytest.mark.parametrize("make", [fast_tokenizer, SlowTokenizer])
def test_a_tokenizer_counts_by_what_it_does(rebuilds, tmp_path, make):
    vocabulary = {word: number for number, word in enumerate([*WORDS, "output", "output/"])}
    rebuilds(make(vocabulary))
    (tokenizer := make(vocabulary)).name_or_path = "output"
    tokenizer(["another corpus", "w19"], padding=True, truncation=True, max_length=1)
    (tmp_path / "output").mkdir()
    (tmp_path / "output/checkpoint").touch()
    assert not rebuilds(tokenizer)
    tokenizer.add_tokens(["unseen"])
    assert rebuilds(tokenizer)
    tokenizer.truncation_side = "left"
    assert rebuilds(tokenizer)
    assert rebuilds(make(vocabulary))
    assert rebuilds(make(vocabulary | {"w18": 19, "w19": 18}))


def test_truncation_is_a_setting_of_a_bare_tokenizer(rebuilds):
    def tokenize(texts):
        return [each.ids for each in tokenizer.encode_batch(texts)]

    tokenizer = bare_tokenizer({word: number for number, word in enumerate(WORDS)})
    rebuilds(tokenize)
    tokenizer.encode("another corpus")
    assert not rebuilds(tokenize)
    tokenizer.enable_truncation(100)
    assert rebuilds(tokenize)


def test_a_plugin_that_fails_gives_no_weaker_fingerprint(rebuilds, monkeypatch):
    class Own(SlowTokenizer):
        pass

    monkeypatch.setitem(sys.modules, "seqloader.integrations.fingerprints", None)
    for _ in range(2):
        with pytest.raises(ImportError, match="Pass key="):
            rebuilds(Own({"w0": 0}))
