"""Shards on a server under Lightning, and the example that trains a language model from them."""

import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO

import lightning
import torch

import seqloader
from benchmarks.file_server import FileServer
from seqloader.orders import lanes
from seqloader.shards import records
from tests.downstream.loops import lightning_trainer
from tests.downstream.ranks import on_ranks, rank_and_count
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
