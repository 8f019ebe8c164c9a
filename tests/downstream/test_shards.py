"""Shards on a server under the frameworks, and the example that trains a language model."""

import re
import runpy
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from itertools import chain, islice
from operator import itemgetter

import lightning
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from transformers import Trainer, TrainingArguments

import seqloader
from benchmarks.file_server import FileServer
from seqloader.orders import lanes
from seqloader.shards import records
from tests.downstream.loops import lightning_trainer
from tests.downstream.ranks import on_ranks, rank_and_count
from tests.shards import earlier_orders as earlier
from tests.shards.earlier_orders import UNDER_ACCELERATE, ids_of, lists, recorded, resumed
from tests.shards.files import SECRET, ids, write_many
from tests.support import ROOT


def fit(url, folder):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen.extend(batch["id"].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    shards, seen = seqloader.open_shards(url, cache_dir=folder / str(rank_and_count())), []
    lightning_trainer(max_epochs=1).fit(Model(), seqloader.DataLoader(shards, 20, shuffle=True))
    return seen


def test_lightning_s_ranks_fetch_blocks_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 20_000)
    numbers = write_many(tmp_path / "data", "jsonl", files=8, each=200)
    stored = sum(file.stat().st_size for file in (tmp_path / "data").iterdir())
    seqloader.open_shards(tmp_path / "data", cache_dir=tmp_path / "scan").publish_index()
    with FileServer(tmp_path / "data") as server:
        (first, second), warned = on_ranks(2, fit, server.url + "/{000..007}.jsonl", tmp_path)
    assert sorted(first + second) == numbers
    assert first != sorted(first)
    assert server.bytes_sent() < 1.2 * stored
    assert not warned


def accelerate(shards, step, make=seqloader.DataLoader, is_adopted=True, seed=None, **config):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    loader = make(shards, 60, True, collate_fn=ids_of, **{} if seed is None else {"seed": seed})
    for batch in (seqloader.adopt(accelerator) if is_adopted else accelerator).prepare(loader):
        step(batch)


def whole_batches(shards):
    parts = [seqloader.Pipeline(part).batch(10) for part in (shards[:1800], shards[1800:])]
    return seqloader.mix(parts, [1, 1])


def accelerate_batches(shards, step, make=seqloader.DataLoader):
    loader = make(whole_batches(shards), None, True, collate_fn=itemgetter("id"))
    for batch in seqloader.adopt(Accelerator(cpu=True)).prepare(loader):
        step(batch)


def train_on_batches(shards, step):
    train(whole_batches(shards), step, 1, itemgetter(0))


def train(shards, step, size=60, collate=None):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, id):
            step(id)
            return {"loss": self.weight.sum()}

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(
        "run", use_cpu=True, num_train_epochs=1, per_device_train_batch_size=size, **quiet
    )
    seqloader.adopt(Trainer(Model(), arguments, collate, shards)).train()


def run_epoch(loop, url, folder, spare_room):
    """What this rank reads. Given room, it first waits for more blocks than two batches need."""
    cache, seen = folder / str(rank_and_count()), []

    def step(batch):
        deadline = time.monotonic() + 30
        while spare_room and not seen and len(list(cache.glob("*.block"))) <= len(batch) * 2 // 3:
            assert time.monotonic() < deadline, "nothing is fetched ahead"
            time.sleep(0.01)
        seen.extend(batch.tolist())

    loop(seqloader.open_shards(url, cache_dir=cache, cache_limit=260_000 + spare_room), step)
    return seen


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A server of 3,600 samples in 200 blocks, their URL and their size."""
    monkeypatch.setattr(records, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr("seqloader.shards.dataset._OVERHEAD_BYTES", 16)
    write_many(tmp_path / "data", "jsonl", files=8, each=450)
    stored = sum(file.stat().st_size for file in (tmp_path / "data").iterdir())
    seqloader.open_shards(tmp_path / "data", cache_dir=tmp_path / "scan").publish_index()
    with FileServer(tmp_path / "data") as server:
        yield server, server.url + "/{000..007}.jsonl", stored


LOOPS = {
    "the Trainer": (train, 1, 0),
    "the Trainer on two ranks": (train, 2, 10**7),
    "our loader": (accelerate, 2, 10**7),
    "a seed": (partial(accelerate, seed=0), 3, 0),
    "torch's loader": (
        partial(accelerate, make=torch.utils.data.DataLoader, split_batches=True),
        2,
        0,
    ),
    "whole batches": (accelerate_batches, 2, 200_000),
    "whole batches in torch's loader": (
        partial(accelerate_batches, make=torch.utils.data.DataLoader),
        2,
        200_000,
    ),
    "whole batches under the Trainer": (train_on_batches, 2, 200_000),
    "without adopt": (partial(accelerate, is_adopted=False), 1, 0),
}


@pytest.mark.parametrize("name", LOOPS)
def test_accelerate_keeps_to_the_blocks_and_fetches_ahead(name, served, tmp_path):
    (loop, ranks, spare_room), (server, url, stored) = LOOPS[name], served
    shares, warned = on_ranks(ranks, run_epoch, loop, url, tmp_path, spare_room)
    assert sorted(chain(*shares)) == list(range(3600))
    assert shares[0] != sorted(shares[0])
    assert server.bytes_sent() < 1.3 * stored
    assert not warned


@pytest.fixture
def few_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(lanes, "WINDOW_BYTES", 20_000)
    return earlier.write_shards(tmp_path)


def steps_of(shares):
    return [sorted(chain(*step)) for step in zip(*shares, strict=True)]


@pytest.mark.parametrize("make", UNDER_ACCELERATE, ids=lambda make: make.__name__)
def test_an_epoch_of_3346460_ends_in_its_order_under_accelerate(make, few_shards):
    runs = recorded(make)
    states = [run["state"] for run in runs]
    rests = list(map(lists, resumed(make, few_shards, len(runs), states)))
    assert steps_of(rests) == steps_of(run["rest"] for run in runs)
    [alone] = resumed(make, few_shards, 1, states[:1])
    assert sorted(chain(*lists(alone))) == sorted(chain(*steps_of(rests)))


@pytest.mark.parametrize("make", [earlier.seedable, earlier.dealt])
def test_ranks_in_lanes_resume_on_any_number(make, few_shards):
    seen, states = [], [{}]
    for ranks, steps in [(3, 4), (3, 4), (2, 5), (1, None)]:
        loaders = []
        for rank in range(ranks):
            torch.manual_seed(ranks)  # as Accelerate gives real ranks one generator
            loaders.append(loader := make(few_shards, ranks, rank))
            loader.load_state_dict(states[rank if len(states) == ranks else 0])
            seen += lists(islice(loader, steps))
        states = [loader.state_dict() for loader in loaders]
    assert sorted(chain(*seen)) == list(range(earlier.COUNT))


class Learner(lightning.LightningModule):
    def __init__(self, shards):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def train_dataloader(self):
        return seqloader.DataLoader(self.hparams.shards, 2)

    def training_step(self, batch):
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_lightning_saves_no_credentials(tmp_path):
    numbers, run = write_many(tmp_path / "data", "jsonl", 1, 4), tmp_path / "run"
    with FileServer(tmp_path / "data") as server:
        server.fault = lambda request: None if request.headers["X-Key"] == SECRET else 401
        options = {"headers": {"X-Key": SECRET}}
        shards = seqloader.open_shards(server.url, cache_dir=run / "cache", storage_options=options)
        trainer = lightning_trainer(max_epochs=1)
        trainer.fit(model := Learner(shards))
        trainer.save_checkpoint(run / "last.ckpt")
        lightning.pytorch.core.saving.save_hparams_to_yaml(run / "hparams.yaml", model.hparams)
        assert "reopen_shards" in (run / "hparams.yaml").read_text()
        assert not [path for path in run.rglob("*.*") if SECRET.encode() in path.read_bytes()]
        loaded = Learner.load_from_checkpoint(run / "last.ckpt", weights_only=False)
        assert ids(loaded.hparams.shards) == numbers


def run_example(*arguments):
    sys.argv = ["language_model.py", *map(str, arguments)]
    example = runpy.run_path(str(ROOT / "examples" / "language_model.py"))
    # This rank's process group is the test's to start and to end.
    torch.distributed.init_process_group = torch.distributed.destroy_process_group = lambda *_: None
    with redirect_stdout(StringIO()) as output:
        example["main"]()
    return output.getvalue()


def test_the_language_model_resumes_on_three_ranks_after_two(tmp_path):
    data = tmp_path / "text.jsonl"
    data.write_text('{"text": "%s"}\n' % ("abcdefg" * 9) * 400)
    arguments = tmp_path / "run", "--data", data, "--epochs", 1
    (first, _), _ = on_ranks(2, run_example, *arguments, "--steps", 2)
    assert first.startswith("epoch 0: 32 of 200 rows on 2 rank(s)")
    (rest, _, _), warned = on_ranks(3, run_example, *arguments)
    assert rest.startswith("epoch 0: 168 of 200 rows on 3 rank(s)")
    before, after = (float(re.search(r"loss (\S+)", each)[1]) for each in (first, rest))
    assert after < 0.7 * before
    assert not warned
