"""Packed rows have the loss of their documents run apart under TRL's `SFTTrainer`."""

import copy

import datasets
import pytest
import transformers

import seqloader
from tests.downstream.test_packing import CHATS, CONFIGS, ROWS, TOKENIZER, TOKENS, loss_apart

trl = pytest.importorskip("trl")

STORED = datasets.Dataset.from_list(list(ROWS))


def make_trainer(dataset, collator=None, config=CONFIGS["llama"], **options):
    arguments = trl.SFTConfig(
        "run",
        max_steps=1,
        learning_rate=0.0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    return trl.SFTTrainer(model, arguments, collator, dataset, dataset, TOKENIZER)


def given(rows, **options):
    """The manual's way."""
    trainer = make_trainer(datasets.Dataset.from_list([rows[0]]), **options)
    trainer.train_dataset = trainer.eval_dataset = rows
    return trainer


def check_losses(trainer, loss):
    assert trainer.train().training_loss == pytest.approx(loss, abs=1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: given(ROWS),
        lambda: given(ROWS, padding_free=True, max_length=None),
        lambda: given(ROWS, collator=seqloader.PaddingFreeCollate()),
        lambda: make_trainer(STORED),
        lambda: make_trainer(datasets.Dataset.from_list(CHATS), completion_only_loss=True),
    ],
    ids=["rows", "padding-free", "our collate", "stored rows", "not packed"],
)
def test_adopted_it_has_the_loss_of_the_answers_run_apart(make):
    trainer = seqloader.adopt(make())
    check_losses(trainer, loss_apart(trainer.model))


def test_adopted_it_keeps_the_documents_of_windows_apart():
    rows = seqloader.windows(TOKENS.tolist(), 24, labels=True, position_ids=True)
    trainer = seqloader.adopt(given(rows))
    check_losses(trainer, trainer.model(TOKENS, labels=TOKENS).loss.item())


def test_with_our_collate_and_all_columns_it_need_not_be_adopted():
    trainer = given(ROWS, collator=seqloader.default_collate, remove_unused_columns=False)
    check_losses(trainer, loss_apart(trainer.model))


@pytest.mark.parametrize(
    "make", [lambda: given(ROWS), lambda: seqloader.adopt(make_trainer(STORED, packing=True))]
)
def test_the_ways_that_the_manual_warns_of_lose_the_bounds(make):
    batch = next(iter(make().get_train_dataloader()))
    assert "position_ids" not in batch or batch["position_ids"].max() == 23


def test_it_takes_our_rows_only_in_the_manuals_way():
    with pytest.raises(TypeError, match="must be a `Dataset`"):
        make_trainer(ROWS)


def test_rows_that_it_has_cut_short_are_refused():
    with pytest.raises(ValueError, match="max_length=None"):
        seqloader.adopt(make_trainer(STORED, max_length=10)).train()


def test_a_model_that_joins_the_documents_is_refused():
    config = transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="cannot keep packed documents apart"):
        seqloader.adopt(given(ROWS, config=config)).train()
