"""One training loop for each framework, written as its recipe in the manual is.

Each trains on `make()` for `EPOCHS` epochs, and returns each epoch's batches. Without a `cut` it
saves three checkpoints in epoch 1, and with one it resumes from that checkpoint.
"""

import logging
import shutil

import lightning
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

import seqloader
from tests.downstream.ranks import rank_and_count

EPOCHS, CUT_EPOCH, CUT_STEP = 4, 1, 3
CUTS = ("middle", "last", "between")

for name in ("lightning.pytorch", "lightning.fabric", "transformers", "datasets"):
    logging.getLogger(name).setLevel(logging.ERROR)


class Record:
    """The batches that were trained on, and when to save."""

    def __init__(self, cut):
        self.epochs, self.is_resumed = [[]], cut is not None

    def add(self, batch):
        pairs = zip(batch["index"].tolist(), batch["noise"].tolist(), strict=True)
        self.epochs[-1].append(list(pairs))

    def cuts_after_step(self):
        """A stream's last batch is not known in advance, so each may be it."""
        if self.is_resumed or len(self.epochs) - 1 != CUT_EPOCH:
            return []
        return ["middle"] if len(self.epochs[-1]) == CUT_STEP else ["last"]

    def cuts_after_epoch(self):
        self.epochs.append([])
        return ["between"] if not self.is_resumed and len(self.epochs) - 2 == CUT_EPOCH else []

    def result(self):
        return [epoch for epoch in self.epochs if epoch]


def own_loop(make, folder, cut):
    record, loader, (rank, count) = Record(cut), make(), rank_and_count()

    def save(cuts):
        for name in cuts:
            torch.save(loader.state_dict(), folder / f"{name}-{rank}of{count}")

    if cut:
        own = folder / f"{cut}-{rank}of{count}"
        loader.load_state_dict(torch.load(own if own.exists() else min(folder.glob(f"{cut}-*"))))
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            record.add(batch)
            save(record.cuts_after_step())
        save(record.cuts_after_epoch())
    return record.result()


def lightning_trainer(**options):
    count = rank_and_count()[1]
    environment = LightningEnvironment()
    strategy = DDPStrategy(process_group_backend="gloo", cluster_environment=environment)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        devices=count,
        strategy=strategy if count > 1 else "auto",
        **quiet | {"enable_checkpointing": False} | options,
    )


def lightning_loop(make, folder, cut):
    record = Record(cut)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            record.add(batch)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def on_train_batch_end(self, *_):
            for name in record.cuts_after_step():
                self.trainer.save_checkpoint(folder / name)

        def on_train_epoch_end(self):
            for name in record.cuts_after_epoch():
                self.trainer.save_checkpoint(folder / name)

    lightning_trainer(max_epochs=EPOCHS).fit(Model(), make(), ckpt_path=cut and folder / cut)
    return record.result()


def fabric_loop(make, folder, cut):
    record, count = Record(cut), rank_and_count()[1]
    strategy = "ddp" if count > 1 else "auto"
    fabric = lightning.Fabric(
        accelerator="cpu", strategy=strategy, devices=count, plugins=[LightningEnvironment()]
    )
    fabric.launch()
    loader = fabric.setup_dataloaders(make())
    state = {"loader": loader, "epoch": 0}
    if cut:
        fabric.load(folder / cut, state)
    while state["epoch"] < EPOCHS:
        for batch in loader:
            record.add(batch)
            for name in record.cuts_after_step():
                fabric.save(folder / name, state)
        state["epoch"] += 1
        for name in record.cuts_after_epoch():
            fabric.save(folder / name, state)
    return record.result()


def accelerate_loop(make, folder, cut):
    record, config = Record(cut), DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = seqloader.adopt(Accelerator(cpu=True, dataloader_config=config))
    loader = accelerator.prepare(make())
    if cut:
        accelerator.load_state(folder / cut)
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            record.add(batch)
            for name in record.cuts_after_step():
                accelerator.save_state(folder / name)
        for name in record.cuts_after_epoch():
            accelerator.save_state(folder / name)
    return record.result()


def trainer_loop(make, folder, cut):
    record, loader, pending = Record(cut), make(), []
    is_sized = not isinstance(loader.dataset, torch.utils.data.IterableDataset)
    is_sized |= getattr(loader, "mode", None) == "continue"

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, index, noise):
            record.add({"index": index, "noise": noise})
            return {"loss": self.weight.sum()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            self.prepared = self.accelerator.prepare(loader)
            return self.prepared

    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            pending[:] = record.cuts_after_step()
            control.should_save = bool(pending)

        def on_epoch_end(self, args, state, control, **_):
            pending[:] = record.cuts_after_epoch()
            control.should_save = bool(pending)
            control.should_training_stop |= not is_sized and trainer.prepared.epoch == EPOCHS

        def on_save(self, args, state, control, **_):
            trainer.accelerator.wait_for_everyone()
            if state.is_world_process_zero:
                saved = folder / f"checkpoint-{state.global_step}"
                shutil.copytree(saved, folder / pending[0], dirs_exist_ok=True)
            trainer.accelerator.wait_for_everyone()

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        max_steps=-1 if is_sized else 100,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(Model(), arguments, train_dataset=range(1), callbacks=[Saver()])
    trainer.remove_callback(transformers.PrinterCallback)
    seqloader.adopt(trainer).train(cut and str(folder / cut))
    return record.result()


LOOPS = {
    "own": own_loop,
    "lightning": lightning_loop,
    "fabric": fabric_loop,
    "accelerate": accelerate_loop,
    "trainer": trainer_loop,
}
