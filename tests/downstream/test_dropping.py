"""Under Accelerate and the `Trainer`, `drop_errors` gives each good sample once in evaluation."""

import accelerate
import pytest
import torch
import transformers

import seqloader


class Samples:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 9

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError(f"no {index}")
        return {"x": torch.tensor([float(index)]), "labels": index}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.sizes = []

    def forward(self, x, labels):
        self.sizes.append(len(x))
        return {"loss": super().forward(x).mean(), "logits": x}


@pytest.mark.parametrize("bad", [[], [1], [8], [4, 5, 6, 7]])
def test_accelerate_gathers_each_good_sample(bad):
    accelerator = seqloader.adopt(accelerate.Accelerator(cpu=True))
    loader = seqloader.DataLoader(Samples(bad), 4, max_errors=4, drop_errors=True)
    got = [accelerator.gather_for_metrics(batch["labels"]) for batch in accelerator.prepare(loader)]
    assert torch.cat(got).tolist() == [n for n in range(9) if n not in bad]


def test_accelerate_refuses_it_on_several_processes(monkeypatch):
    monkeypatch.setattr("seqloader.integrations.accelerate.world_size_and_rank", lambda: (2, 0))
    loader = seqloader.DataLoader(Samples([]), 4, max_errors=4, drop_errors=True)
    with pytest.raises(ValueError, match="only batches of one size"):
        seqloader.adopt(accelerate.Accelerator(cpu=True)).prepare(loader)


def test_a_trainer_drops_only_in_evaluation():
    arguments = transformers.TrainingArguments(
        "run",
        num_train_epochs=1,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(Model(), arguments, train_dataset=(samples := Samples([1, 8])))
    seqloader.adopt(trainer, max_errors=2, drop_errors=True).train()
    assert trainer.model.sizes == [4, 4, 1]
    result = trainer.predict(samples)
    assert result.label_ids.tolist() == result.predictions[:, 0].tolist() == [0, 2, 3, 4, 5, 6, 7]
