"""A program written for torch's loader under each framework. It prints what each rank was given."""

import json
import sys

import lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments

from tests.downstream.ranks import on_ranks


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        frame, is_ours = sys._getframe(), False
        while frame := frame.f_back:
            is_ours |= frame.f_globals.get("__name__", "").startswith("seqloader.")
        return {"index": index, "draw": torch.randint(1000, ()), "is_ours": is_ours}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, index, draw, is_ours):
        self.seen.append({"index": index, "draw": draw, "is_ours": is_ours})
        return {"loss": self.weight.sum()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def make_loader(cls=torch.utils.data.DataLoader):
    return cls(Samples(), 2, shuffle=True, num_workers=1)


def accelerate(**settings):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings))
    loader = accelerator.prepare(make_loader())
    return [*loader, *skip_first_batches(loader, 2), *loader]


def dispatched():
    return accelerate(dispatch_batches=True)


def torchdata():
    loader, resumed = make_loader(StatefulDataLoader), make_loader(StatefulDataLoader)
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    return [first, *resumed, *Accelerator(cpu=True).prepare(make_loader(StatefulDataLoader))]


def lightning_trainer():
    model = Model()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    lightning.Trainer(max_epochs=2, enable_model_summary=False, **ranks, **quiet).fit(
        model, make_loader()
    )
    return model.seen


def hugging_face_trainer():
    model = Model()
    arguments = TrainingArguments(
        "out",
        num_train_epochs=2,
        per_device_train_batch_size=2,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=Samples()).train()
    return model.seen


def run(program):
    torch.manual_seed(0)
    batches = program()
    return {key: torch.cat([batch[key] for batch in batches]).tolist() for key in batches[0]}


if __name__ == "__main__":
    programs = accelerate, dispatched, torchdata, lightning_trainer, hugging_face_trainer
    results = {program.__name__: on_ranks(2, run, program) for program in programs}
    with open("results.json", "w") as file:
        json.dump(results, file)
