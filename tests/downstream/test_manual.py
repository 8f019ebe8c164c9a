import re
from types import SimpleNamespace

from accelerate import Accelerator

import seqloader
from tests.downstream.test_hugging_face import make_trainer
from tests.downstream.witness import Witness, indices_from_our_workers
from tests.support import ROOT, TorchLoader


def test_the_examples_of_the_frameworks_page():
    def make_loader():
        return TorchLoader(Witness(4), num_workers=1)

    names = {
        "seqloader": seqloader,
        "Accelerator": Accelerator,
        "Trainer": lambda _: make_trainer("run", ours=False),
        "library": SimpleNamespace(make_loader=make_loader),
        "loader": make_loader(),
    }
    page = (ROOT / "docs" / "frameworks.md").read_text()
    accelerate, trainer, any_other = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in (accelerate, any_other):
        exec(example, names)
        assert indices_from_our_workers(names["loader"]) == [0, 1, 2, 3]
    names["loader"].close()
    exec(trainer, names)
    assert names["trainer"].get_train_dataloader().max_errors == 10
