"""Packed rows give a transformers model the logits and the loss of their documents run apart."""

import copy

import accelerate
import datasets
import lightning
import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, Qwen2Config

import seqloader
from seqloader.integrations.trainer_packing import collating_packed_rows
from tests.downstream.versions import IS_TRANSFORMERS_4, tokenizer_of

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": LlamaConfig(**SIZES, intermediate_size=32, initializer_range=0.2),
    "qwen2": Qwen2Config(**SIZES, intermediate_size=32, num_key_value_heads=1),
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
    ("name", "attention"),
    [("llama", "sdpa"), ("llama", "eager"), ("gpt2", "sdpa"), ("qwen2", "sdpa")],
)
@torch.no_grad()
def test_documents_do_not_see_each_other(name, attention, form):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[name], attn_implementation=attention).eval()
    documents = some_documents()
    dataset = documents if "documents" in form else seqloader.pack_sequences(documents, 24)
    collate = None if form == "rows" else seqloader.PaddingFreeCollate()
    [batch] = seqloader.DataLoader(dataset, len(dataset), collate_fn=collate)
    packed = model(**batch)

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


TOKENS = torch.randint(3, 50, (8, 6), generator=torch.Generator().manual_seed(0))
CHATS = [{"input_ids": each, "completion_mask": [0, 0, 0, 1, 1, 1]} for each in TOKENS.tolist()]
ROWS = seqloader.pack_sequences(CHATS, 24)
TOKENIZER = tokenizer_of({"<pad>": 0, "a": 1}, pad_token="<pad>")
FLATTEN = pytest.param(
    transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
    marks=pytest.mark.skipif(IS_TRANSFORMERS_4, reason="there it fails on anything but lists"),
)


def make_trainer(dataset, config=CONFIGS["llama"], batch_size=8, **options):
    arguments = transformers.TrainingArguments(
        "run",
        max_steps=1,
        learning_rate=0.0,
        per_device_train_batch_size=batch_size,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    sets = {"train_dataset": dataset, "eval_dataset": dataset}
    return transformers.Trainer(model, arguments, **sets, **options)


def loss_apart(model):
    return model(TOKENS, labels=TOKENS.where(torch.arange(6) > 2, -100)).loss.item()


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (ROWS, {}),
        (ROWS, {"processing_class": TOKENIZER}),
        (datasets.Dataset.from_list(list(ROWS)), {"processing_class": TOKENIZER}),
        (ROWS, {"data_collator": lambda rows: seqloader.default_collate(rows)}),
        (ROWS, {"data_collator": seqloader.PaddingFreeCollate()}),
        (CHATS, {"data_collator": seqloader.PaddingFreeCollate()}),
        (datasets.Dataset.from_list(CHATS), {"data_collator": seqloader.PaddingFreeCollate()}),
    ],
)
def test_an_adopted_trainer_has_the_loss_of_the_answers_run_apart(dataset, options):
    trainer = seqloader.adopt(make_trainer(dataset, **options))
    expected = pytest.approx(loss_apart(trainer.model), abs=1e-5)
    assert trainer.train().training_loss == expected
    assert trainer.evaluate()["eval_loss"] == expected


@pytest.mark.parametrize(
    "collator", [transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False), FLATTEN]
)
def test_a_collator_that_joins_the_documents_is_refused(collator):
    with pytest.raises(ValueError, match=rf"{type(collator).__name__}.*Leave out data_collator"):
        seqloader.adopt(make_trainer(ROWS, data_collator=collator)).train()


def stacked(rows):
    names = "input_ids", "labels", "position_ids"
    return {name: torch.stack([torch.as_tensor(row[name]) for row in rows]) for name in names}


@pytest.mark.parametrize("rows", [ROWS, ROWS.tensors()])
@pytest.mark.parametrize(
    "collate", [seqloader.PadCollate(mask={"input_ids": "attention_mask"}), FLATTEN, stacked]
)
def test_our_loader_refuses_a_collate_that_joins_the_documents(rows, collate):
    with pytest.raises(ValueError, match="would attend to each other"):
        list(seqloader.DataLoader(rows, 2, collate_fn=collate))


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: seqloader.PaddingFreeCollate()(rows),
        lambda rows: stacked(rows) | {"attention_mask": torch.ones(2, 1, 24, 24)},
        lambda rows: {"text": [TOKENIZER.decode(row["labels"][3:6]) for row in rows]},
    ],
)
def test_other_collates_may_have_packed_rows(collate):
    [batch] = seqloader.DataLoader(ROWS, 2, collate_fn=collate)
    assert batch.keys() == collate(list(ROWS)).keys()


@pytest.mark.parametrize("collator", [None, seqloader.PaddingFreeCollate()])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bloom", {}),
        ("jamba", {"num_experts": 1, "intermediate_size": 8}),
        # transformers itself refuses this hybrid, for its `seq_idx`, unless it has its kernels.
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1}),
    ],
)
def test_a_model_that_joins_the_documents_is_refused(name, options, collator):
    config = transformers.AutoConfig.for_model(name, **SIZES, **options)
    trainer = make_trainer(ROWS if collator is None else CHATS, config, data_collator=collator)
    with pytest.raises(ValueError, match=r"keep packed .* apart"):
        seqloader.adopt(trainer).train()


def test_flash_attention_under_data_parallel_is_refused(monkeypatch):
    trainer = seqloader.adopt(make_trainer(ROWS))
    trainer.model.config._attn_implementation_internal = "flash_attention_2"
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match="DataParallel would cut up"):
        list(trainer.get_train_dataloader())


def test_a_trainer_that_is_not_adopted_fails_unless_it_has_our_collate():
    for options in ({}, {"processing_class": TOKENIZER}):
        with pytest.raises(RuntimeError, match="Tensor with no values"):
            make_trainer(ROWS, batch_size=1, **options).train()
    trainer = make_trainer(ROWS, data_collator=seqloader.default_collate)
    assert trainer.train().training_loss == pytest.approx(loss_apart(trainer.model), abs=1e-5)


def test_lightning_hands_the_batch_to_the_model():
    class Module(lightning.LightningModule):
        def validation_step(self, batch):
            self.log("loss", model(**batch).loss)

    model = AutoModelForCausalLM.from_config(CONFIGS["llama"])
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    [logged] = trainer.validate(Module(), seqloader.DataLoader(ROWS, 2), verbose=False)
    assert logged["loss"] == pytest.approx(loss_apart(model), abs=1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_the_pieces_of_documents_in_windows_do_not_see_each_other(attention):
    model = AutoModelForCausalLM.from_config(CONFIGS["llama"], attn_implementation=attention).eval()
    rows = seqloader.windows(TOKENS.tolist(), 16, separator=0, labels=True, position_ids=True)
    [batch] = seqloader.DataLoader(rows, len(rows))
    packed = model(**batch)
    stream = torch.nn.functional.pad(TOKENS, (0, 1)).flatten()[:48]
    pieces = stream.tensor_split(sorted({*range(7, 48, 7), 16, 32}))
    apart = [model(piece[None]).logits[0] for piece in pieces]
    torch.testing.assert_close(packed.logits.flatten(0, 1), torch.cat(apart))
    logits, targets = torch.cat([x[:-1] for x in apart]), torch.cat([x[1:] for x in pieces])
    torch.testing.assert_close(packed.loss, torch.nn.functional.cross_entropy(logits, targets))


@pytest.mark.parametrize("are_apart", [False, True])
def test_a_trainer_takes_windows(are_apart):
    rows = seqloader.windows(TOKENS.tolist(), 24, labels=True, position_ids=are_apart)
    trainer = seqloader.adopt(make_trainer(rows)) if are_apart else make_trainer(rows)
    tokens = TOKENS if are_apart else TOKENS.view(2, 24)
    expected = trainer.model(tokens, labels=tokens).loss.item()
    if IS_TRANSFORMERS_4 and not are_apart:  # it divides by each row's first label too
        expected *= 23 / 24
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-5)


def test_seq_idx_is_what_transformers_makes_for_hybrid_models():
    documents = some_documents()
    theirs = transformers.DataCollatorWithFlattening(return_seq_idx=True)(documents)
    ours = seqloader.PaddingFreeCollate()(documents)
    torch.testing.assert_close(ours["seq_idx"], theirs["seq_idx"])


@pytest.mark.skipif(not hasattr(accelerate, "ParallelismConfig"), reason="needs a newer Accelerate")
def test_context_parallelism_is_refused(monkeypatch):
    trainer = make_trainer(ROWS)
    config = accelerate.ParallelismConfig(cp_size=2)
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", config)
    with collating_packed_rows(trainer), pytest.raises(ValueError, match="context parallelism"):
        trainer.data_collator([ROWS[0]])
