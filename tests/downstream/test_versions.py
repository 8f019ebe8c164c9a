"""A framework that is too old is refused by name, and a program without seqloader is left alone."""

import sys

import accelerate
import pytest
import torch
import transformers

import seqloader
from seqloader.loader import framework_checks
from tests.downstream import test_packing
from tests.downstream.loops import lightning_trainer
from tests.downstream.test_hugging_face import ROWS, seen_by_a_trainer
from tests.downstream.test_lightning_resuming import Model
from tests.support import TorchLoader, run_script


@pytest.fixture
def pretend(monkeypatch):
    return lambda name, version: monkeypatch.setattr(sys.modules[name], "__version__", version)


def test_an_old_accelerate_is_refused(pretend):
    accelerator = accelerate.Accelerator(cpu=True)
    pretend("accelerate", "0.33.0")
    with pytest.raises(RuntimeError, match=r"accelerate 1\.0 or later.* accelerate 0\.33\.0"):
        seqloader.adopt(accelerator)


def test_an_old_trainer_is_refused(pretend):
    assert transformers.Trainer  # whose import may replace the module
    pretend("transformers", "4.51.3")
    with pytest.raises(RuntimeError, match=r"transformers 4\.57 or later.* transformers 4\.51\.3"):
        seen_by_a_trainer(ROWS)


def test_a_trainer_without_a_method_that_we_need_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_rng_state")
    with pytest.raises(RuntimeError, match=r"_save_rng_state, which transformers \d"):
        seen_by_a_trainer(ROWS)


@pytest.mark.parametrize(("theirs", "torchs"), [("4.51.3", "2.9.0"), ("4.57.1", "2.5.1")])
def test_packing_is_refused_where_documents_would_attend_to_each_other(pretend, theirs, torchs):
    documents = [[1, 2], [3]]
    rows, collate = seqloader.pack_sequences(documents, 3), seqloader.PaddingFreeCollate()
    pretend("transformers", theirs)
    pretend("torch", torchs)
    for use in (
        lambda: seqloader.pack_sequences(documents, 3),
        lambda: list(TorchLoader(rows)),
        lambda: seqloader.default_collate([rows[0]]),
        lambda: collate(documents),
        seqloader.PaddingFreeCollate,
    ):
        with pytest.raises(RuntimeError, match=f"transformers {theirs}"):
            use()


@pytest.mark.parametrize("loader_class", [seqloader.DataLoader, TorchLoader])
def test_an_old_lightning_trains_but_does_not_resume_our_loader(pretend, loader_class):
    pretend("lightning", "2.3.3")
    model = Model(lambda: {"only": [loader_class(range(4), 2)]})
    model.training_step = lambda batch: model.weight.sum()
    (trainer := lightning_trainer(max_epochs=1)).fit(model)
    trainer.save_checkpoint("saved")
    trainer = lightning_trainer(max_epochs=2)
    if loader_class is TorchLoader:
        trainer.fit(model, ckpt_path="saved")
        assert trainer.global_step == 4
        return
    for use in (lambda: trainer.fit(model, ckpt_path="saved"), lambda: seqloader.adopt(trainer)):
        with pytest.raises(RuntimeError, match=r"lightning 2\.4 or later.* lightning 2\.3\.3"):
            use()


def test_adopting_a_trainer_that_has_read_its_checkpoint_is_refused(monkeypatch):
    monkeypatch.setattr(framework_checks, "is_callback_known", False)
    (trainer := lightning_trainer(max_epochs=1)).fit(Model(lambda: seqloader.DataLoader(range(2))))
    trainer.save_checkpoint("saved")
    trainer = lightning_trainer(max_epochs=2)
    trainer.callbacks = [c for c in trainer.callbacks if type(c).__name__ != "ResumeLoaders"]
    with pytest.raises(RuntimeError, match="has read its checkpoint already"):
        trainer.fit(Model(lambda: seqloader.adopt(trainer)), ckpt_path="saved")


def test_a_trainer_that_cannot_be_told_how_to_skip_needs_a_prepared_loader():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": self.weight.sum()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return seqloader.DataLoader([{"x": n} for n in range(3)], seed=0)

    def train(checkpoint):
        options = {"use_cpu": True, "report_to": [], "max_steps": 3, "save_steps": 1}
        arguments = transformers.TrainingArguments("run", **options)
        return seqloader.adopt(Trainer(Model(1, 1), arguments)).train(checkpoint)

    train(None)
    if hasattr(transformers.Trainer, "get_resumed_dataloader"):
        assert train("run/checkpoint-1").global_step == 3
    else:
        with pytest.raises(ValueError, match=r"transformers \S+ needs a prepared loader"):
            train("run/checkpoint-1")


IMPORTED_LATE = """
import logging, sys, warnings
import lightning

logging.disable(logging.INFO)

def callbacks():
    return {type(each).__name__ for each in lightning.Trainer(logger=False).callbacks}

before = callbacks()
assert not {"seqloader", "seqtools"} & sys.modules.keys()
import seqloader
assert callbacks() - before == {"ResumeLoaders"}
with warnings.catch_warnings(record=True) as caught:
    seqloader.DataLoader(range(2))
[warning] = caught
assert "Import seqloader before you make the Trainer" in str(warning.message)
"""
OLD_DATASETS = """
import datasets, seqloader
datasets.__version__ = "3.5.1"
table = datasets.Dataset.from_dict({"n": range(4)}).with_format("torch")
for dataset in (table, table.to_iterable_dataset()):
    loader, resumed = (seqloader.DataLoader(dataset, 2, seed=0) for _ in range(2))
    assert "this is datasets 3.5.1" in " ".join(loader.explain().split()), loader.explain()
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [batch["n"].tolist() for batch in resumed] == [[2, 3]]
"""


@pytest.mark.programs
@pytest.mark.parametrize("script", [IMPORTED_LATE, OLD_DATASETS], ids=["late", "datasets"])
def test_in_a_new_program(tmp_path, script):
    run_script(tmp_path, script)


@pytest.mark.parametrize("name", ["falcon", "opt"])
def test_a_model_that_learnt_of_packing_late_keeps_documents_apart_or_is_refused(name):
    config = transformers.AutoConfig.for_model(name, **test_packing.SIZES, init_std=0.2)
    trainer = seqloader.adopt(test_packing.make_trainer(test_packing.ROWS, config))
    expected = test_packing.loss_apart(trainer.model.eval())
    try:
        outcome = trainer.evaluate()["eval_loss"]
    except ValueError as error:
        outcome = str(error).partition(",")[0]
    assert outcome in (
        pytest.approx(expected, abs=1e-5),
        f"In transformers {transformers.__version__}",
    )
