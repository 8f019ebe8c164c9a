import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch

import seqloader
from tests.downstream.witness import Witness, indices_from_our_workers
from tests.support import ROOT, TorchLoader

SET_UP, *RECIPES, ANY_OTHER = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "frameworks.md").read_text(), re.DOTALL
)
CHECKPOINTS = {
    "own": "saved",
    "lightning": "saved.ckpt",
    "fabric": "saved",
    "accelerate": "saved",
    "trainer": "saved/checkpoint-2",
}


def follow(recipe, checkpoint, stop_after=None):
    seen = []

    def train_step(batch):
        if len(seen) == stop_after:
            raise TimeoutError
        seen.append(batch)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, index, x, ours):
            train_step({"index": index, "ours": ours})
            return {"loss": self.weight.sum()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    exec(SET_UP, names := {})
    names |= {"dataset": Witness(96), "model": Model(), "train_step": train_step}
    with pytest.raises(TimeoutError) if stop_after else nullcontext():
        exec(recipe, {**names, "checkpoint": checkpoint})
    return indices_from_our_workers(seen)


@pytest.mark.parametrize(
    ("name", "recipe"), list(zip(CHECKPOINTS, RECIPES, strict=True)), ids=CHECKPOINTS
)
def test_each_recipe_resumes(name, recipe):
    seen = follow(recipe, None, stop_after=2)
    assert Path(CHECKPOINTS[name]).exists()
    seen += follow(recipe, CHECKPOINTS[name])
    assert sorted(seen[:96]) == sorted(seen[96:]) == list(range(96))


def test_the_example_for_any_other_library():
    library = SimpleNamespace(make_loader=lambda: TorchLoader(Witness(4), num_workers=1))
    exec(ANY_OTHER, names := {"seqloader": seqloader, "library": library})
    with names["loader"] as loader:
        assert indices_from_our_workers(loader) == [0, 1, 2, 3]
