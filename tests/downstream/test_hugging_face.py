from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import seqloader
from tests.downstream.ranks import on_ranks
from tests.downstream.versions import GROUP_BY_LENGTH, shuffled
from tests.downstream.witness import in_our_worker, indices_from_our_workers
from tests.resuming.runs import assert_resumes_everywhere
from tests.support import AFRESH, assert_epochs_match_torch


class Tokens(torch.utils.data.Dataset):
    """Refuses to be read by the wrong loader."""

    def __init__(self, ours):
        self.ours = ours

    def __len__(self):
        return 16

    def __getitem__(self, index):
        assert in_our_worker() == self.ours
        return {"input_ids": torch.randint(20, (5,)), "labels": index % 2}


def make_trainer(directory, ours, **options):
    def make_model():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20}
        config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
        return transformers.BertForSequenceClassification(config)

    arguments = transformers.TrainingArguments(
        directory,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    sets = {"train_dataset": Tokens(ours), "eval_dataset": Tokens(ours)}
    trainer = transformers.Trainer(args=arguments, model_init=make_model, **sets)
    return seqloader.adopt(trainer) if ours else trainer


@pytest.mark.parametrize("persistent", [False, True])
def test_the_trainer_trains_evaluates_and_predicts_as_it_does_on_torch(persistent):
    results = []
    for ours in (True, False):
        trainer = make_trainer("run", ours, dataloader_persistent_workers=persistent)
        loss = trainer.train().training_loss
        predictions = trainer.predict(Tokens(ours)).predictions.tolist()
        results.append((loss, trainer.evaluate()["eval_loss"], predictions))
    assert results[0] == results[1]


def test_the_trainer_keeps_ours_when_it_resumes_in_the_middle_of_an_epoch():
    make_trainer("run", ours=False).train()
    resumed = [make_trainer("again", ours).train("run/checkpoint-2") for ours in (True, False)]
    assert resumed[0].global_step == 8
    assert resumed[0].training_loss == resumed[1].training_loss


def test_the_trainer_keeps_ours_when_it_makes_a_new_accelerator():
    trainer = make_trainer("run", ours=True)
    trainer.create_accelerator_and_postprocess()
    assert trainer.train().global_step == 8


def table():
    return datasets.Dataset.from_dict({"index": range(24), "text": list(map(str, range(24)))})


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_datasets(form):
    dataset = table().with_format(form)
    assert_epochs_match_torch(dataset, batch_size=5, shuffle=True, num_workers=2)


@pytest.mark.parametrize("persistent", [False, True])
def test_streaming_datasets_shard_over_our_workers(persistent):
    stream = shuffled(table().to_iterable_dataset(num_shards=4))
    options = {"batch_size": 5, "num_workers": 2, "persistent_workers": persistent}
    assert_epochs_match_torch(stream, **options)
    witnessed = stream.map(lambda _: {"ours": in_our_worker()})
    loader, orders = seqloader.DataLoader(witnessed, **options), []
    for epoch in range(2):
        witnessed.set_epoch(epoch)
        orders.append(indices_from_our_workers(loader))
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(24))
    assert orders[0] != orders[1]


def test_a_streaming_dataset_in_workers_started_afresh():
    stream = table().to_iterable_dataset(num_shards=2).map(lambda _: {"ours": in_our_worker()})
    loader = seqloader.DataLoader(stream, 5, num_workers=2, multiprocessing_context=AFRESH)
    assert sorted(indices_from_our_workers(loader)) == list(range(24))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_streamed_dataset_resumes_through_its_own_state(options):
    def make():
        stream = datasets.Dataset.from_dict({"n": range(9)}).to_iterable_dataset(num_shards=3)
        return seqloader.DataLoader(stream, 2, seed=0, **options)

    assert_resumes_everywhere(make, epochs=1)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_without_a_seed_a_streams_state_applies_once_and_loses_no_buffer(options, is_shuffled):
    def make():
        stream = datasets.Dataset.from_dict({"n": range(9)}).to_iterable_dataset(num_shards=3)
        stream = shuffled(stream, buffer_size=4) if is_shuffled else stream
        return seqloader.DataLoader(stream, 2, **options)

    assert_resumes_everywhere(make, epochs=1, step=2)


def seen_by_a_trainer(dataset, checkpoint=None, **options):
    seen = []

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, input_ids, noise):
            seen.append((input_ids.flatten().tolist(), noise.tolist()))
            return {"loss": self.weight.sum()}

    def collate(samples):
        return transformers.default_data_collator(samples) | {"noise": torch.rand(1)}

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    options |= {"per_device_train_batch_size": 2, "save_steps": 1}
    arguments = transformers.TrainingArguments("run", **quiet, **options)
    trainer = transformers.Trainer(Model(), arguments, collate, dataset)
    seqloader.adopt(trainer, seed=0).train(checkpoint)
    return seen


ROWS = [{"input_ids": [index]} for index in range(13)]


@pytest.mark.parametrize(
    "options",
    [{}, GROUP_BY_LENGTH, {"gradient_accumulation_steps": 3}],
)
@pytest.mark.parametrize("has_state", [True, False])
def test_the_trainers_own_loader_resumes_bit_for_bit(options, has_state):
    whole = seen_by_a_trainer(ROWS, **options)
    for step, batches in (
        ((2, 6), (3, 7), (4, 10)) if "gradient_accumulation_steps" in options else ((7, 7), (9, 9))
    ):
        if not has_state:  # as from a Trainer that was not adopted
            Path(f"run/checkpoint-{step}/seqloader_state.pt").unlink()
        assert seen_by_a_trainer(ROWS, f"run/checkpoint-{step}", **options) == whole[batches:]


@pytest.mark.parametrize("ranks", [(1, 2), (2, 1)])
@pytest.mark.parametrize("per_update", [1, 2])
def test_the_trainers_own_loader_finishes_every_epoch_on_other_ranks(ranks, per_update):
    def train(count, checkpoint):
        options = {"num_train_epochs": 2, "gradient_accumulation_steps": per_update}
        rows = [{"input_ids": [index]} for index in range(24)]
        by_rank, warned = on_ranks(count, partial(seen_by_a_trainer, rows, checkpoint, **options))
        assert not warned
        return [index for step in zip(*by_rank, strict=True) for ids, _ in step for index in ids]

    before = train(ranks[0], None)[: 2 * per_update * 2 * ranks[0]]
    seen = before + train(ranks[1], "run/checkpoint-2")
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))


def test_a_streams_own_epoch_is_followed_after_a_peek():
    stream = table().to_iterable_dataset(4).shuffle(seed=0)
    next(iter(loader := seqloader.DataLoader(stream, 24, seed=0)))
    for epoch in range(3):
        stream.set_epoch(epoch)
        expected = [row["index"] for row in stream]
        assert next(iter(loader))["index"].tolist() == expected
