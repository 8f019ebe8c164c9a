"""The ways of saving and resuming under Lightning that the conformance test does not take."""

import importlib

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

import seqloader
from seqloader import DataLoader
from seqloader.loader import framework_checks
from tests.downstream.loops import lightning_trainer
from tests.downstream.ranks import on_ranks, rank_and_count
from tests.support import TorchLoader


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(8).tolist())


class Subclass(DataLoader):
    def state_dict(self):
        return {"base": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["base"])


class Steps:
    def __init__(self, make, estimates=False, fails_at=None):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        self.make, self.estimates, self.fails_at = make, estimates, fails_at

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise ArithmeticError
        parts = batch if isinstance(batch, list) else [batch]
        self.seen.append([n for part in parts if part is not None for n in part.tolist()])
        return self.weight.sum()

    def configure_optimizers(self):
        assert not self.estimates or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class Model(Steps, lightning.LightningModule):
    pass


class Validating(Model):
    def val_dataloader(self):
        return DataLoader(range(2))

    def validation_step(self, batch):
        pass


def fit(model, checkpoint=None, saver=None, **options):
    saving = {"callbacks": saver, "enable_checkpointing": True} if saver else {}
    lightning_trainer(**{"max_epochs": 3} | saving | options).fit(model, ckpt_path=checkpoint)
    return model.seen


def weighted(cls=DataLoader):
    return cls(range(8), 2, sampler=data.WeightedRandomSampler([1] * 8, 8), seed=0)


LOADERS = {
    "weighted": weighted,
    "stream": lambda: DataLoader(Stream(), 2, seed=0),
    "subclass": lambda: weighted(Subclass),
    "subclass of a stream": lambda: Subclass(Stream(), 2, seed=0),
}
SAVING = {"steps": {"every_n_train_steps": 1}, "epochs": {"every_n_epochs": 1}}
SETUPS = {
    "estimates": (lambda make: Model(make, estimates=True), {"max_steps": 12}),
    "validates": (Validating, {"val_check_interval": 2}),
    "limited": (Model, {"limit_train_batches": 3}),
    "reloads": (Model, {"reload_dataloaders_every_n_epochs": 1}),
}


@pytest.mark.parametrize("saving", SAVING)
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("loader", LOADERS)
def test_every_checkpoint_resumes_exactly(tmp_path, loader, setup, saving):
    (make_model, options), make = SETUPS[setup], LOADERS[loader]
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **SAVING[saving])
    whole = fit(make_model(make), saver=saver, **options)
    by_hand = make()
    assert whole == [b.tolist() for _ in range(3) for b in list(by_hand)[: len(whole) // 3]]
    steps = sorted(int(path.stem.partition("=")[2]) for path in tmp_path.glob("step=*"))
    assert len(steps) >= 3
    for step in steps[:-1]:
        assert fit(make_model(make), tmp_path / f"step={step}.ckpt", **options) == whole[step:]


@pytest.mark.parametrize("loader", ["weighted", "stream"])
@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_step_that_failed_is_taken_again(tmp_path, loader, step):
    with pytest.raises(ArithmeticError):
        fit(Model(LOADERS[loader], fails_at=step), saver=OnExceptionCheckpoint(tmp_path))
    rest = fit(Model(LOADERS[loader]), tmp_path / "on_exception.ckpt")
    assert rest == fit(Model(LOADERS[loader]))[step:]


@pytest.mark.parametrize("loader", ["weighted", "stream"])
@pytest.mark.parametrize("options", [{"max_steps": 16, "max_epochs": None}, {"max_epochs": 3}])
def test_a_run_that_stopped_at_max_steps_can_be_extended(tmp_path, loader, options):
    trainer = lightning_trainer(max_steps=6)
    trainer.fit(Model(LOADERS[loader]))
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert (
        fit(Model(LOADERS[loader]), path, **options) == fit(Model(LOADERS[loader]), **options)[6:]
    )


def test_a_peek_before_fit_changes_nothing():
    next(iter(peeked := weighted()))
    assert fit(Model(lambda: peeked)) == fit(Model(weighted))


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
@pytest.mark.parametrize("longer", ["weighted", "stream"])
def test_several_loaders_resume_together(tmp_path, mode, longer):
    def make():
        shorter = DataLoader(range(60), 40 if longer == "weighted" else 20, shuffle=True, seed=1)
        return CombinedLoader([LOADERS[longer](), shorter], mode)

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = fit(Model(make), saver=saver)
    shorters = [tuple(batch[2:]) for batch in whole if batch[2:]]
    assert len(set(shorters)) == len(shorters)
    for step in range(1, len(whole)):
        assert fit(Model(make), tmp_path / f"step={step}.ckpt") == whole[step:]


@pytest.mark.parametrize("loader", ["weighted", "stream"])
def test_a_run_that_was_resumed_at_an_epochs_end_resumes_again(tmp_path, loader):
    def run(checkpoint, name):
        saver = ModelCheckpoint(tmp_path, name + "{step}", save_top_k=-1, **SAVING["steps"])
        path = checkpoint and tmp_path / checkpoint
        return fit(Model(LOADERS[loader]), path, saver, limit_train_batches=3)

    whole = run(None, "a")
    assert (run("astep=3.ckpt", "b"), run("bstep=4.ckpt", "c")) == (whole[3:], whole[4:])


def unrepeatable():
    return DataLoader(range(80), 20, sampler=np.random.default_rng().permutation(80).tolist())


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (weighted, lambda: DataLoader(range(9), 2), "dataset_length was 8"),
        (lambda: TorchLoader(range(8), 2), weighted, "has no state of the loader"),
        (weighted, lambda: TorchLoader(range(8), 2), "from other loaders"),
        (unrepeatable, unrepeatable, "did not give the order.*This run goes on"),
    ],
)
def test_a_checkpoint_of_another_loader_loads_with_a_warning(tmp_path, before, after, message):
    fit(Model(before), saver=ModelCheckpoint(tmp_path, "cut", every_n_train_steps=2), max_steps=2)
    with pytest.warns(UserWarning, match=message):
        assert fit(Model(after), tmp_path / "cut.ckpt")


@pytest.mark.parametrize("step", [2, 4])
def test_a_checkpoint_of_the_first_release_resumes(tmp_path, step):
    """That release left the state where Lightning puts it, as it was at that batch."""
    batches = iter(loader := weighted())
    whole = fit(
        Model(weighted), saver=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **SAVING["steps"])
    )
    checkpoint = torch.load(path := tmp_path / f"step={step}.ckpt")
    [next(batches) for _ in range(step)]
    del checkpoint["seqloader"]
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [loader.state_dict()]
    torch.save(checkpoint, path)
    assert fit(Model(weighted), path) == whole[step:]


def fit_on_a_rank(folder, resumes):
    def make():
        generator = torch.Generator().manual_seed(rank_and_count()[0])
        return DataLoader(range(8), 2, shuffle=True, generator=generator)

    saver = None if resumes else ModelCheckpoint(folder, "{step}", save_top_k=-1, **SAVING["steps"])
    checkpoint = folder / "step=6.ckpt" if resumes else None
    return fit(Model(make), checkpoint, saver, use_distributed_sampler=False)


def test_each_rank_gets_its_own_state_back(tmp_path):
    whole, _ = on_ranks(2, fit_on_a_rank, tmp_path, False)
    assert on_ranks(2, fit_on_a_rank, tmp_path, True) == ([each[6:] for each in whole], [])


def test_the_older_package_has_the_callback_too(tmp_path):
    older = importlib.import_module("pytorch_lightning")

    def fit_older(checkpoint, *callbacks):
        model = type("Model", (Steps, older.LightningModule), {})(LOADERS["stream"])
        trainer = older.Trainer(max_epochs=1, logger=False, callbacks=list(callbacks))
        trainer.fit(model, ckpt_path=checkpoint)
        return model.seen

    whole = fit_older(None, older.callbacks.ModelCheckpoint(tmp_path, "cut", every_n_train_steps=3))
    assert fit_older(tmp_path / "cut.ckpt") == whole[3:]


def test_a_copy_that_is_not_installed_says_so_and_can_adopt(monkeypatch):
    monkeypatch.setattr(framework_checks, "entry_points", lambda **_: [])
    monkeypatch.setattr(framework_checks, "is_callback_known", False)
    with pytest.warns(UserWarning, match="cannot find seqloader's callback"):
        weighted().state_dict()
    trainer = lightning_trainer()
    names = [type(each).__name__ for each in trainer.callbacks]
    trainer.callbacks.pop(names.index("ResumeLoaders"))
    seqloader.adopt(seqloader.adopt(trainer))
    assert sorted(type(each).__name__ for each in trainer.callbacks) == sorted(names)
