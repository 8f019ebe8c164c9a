"""A whole run on real ranks: train, audit a step, skip it, add a source and a file, and resume."""

import json
import re

import pytest

from tests.resuming.test_torchrun import torchrun

WINDOW, BATCH, SAVED_AT, SPIKE = 8, 2, 3, 5
SCRIPT = f"""
import itertools, json, pathlib, sys, warnings
import numpy as np, torch
import torch.distributed as dist
import tests.setting
import seqloader

folder = pathlib.Path(sys.argv[1])

def tokenise(rows):
    print(f"tokenises {{len(rows)}} {{rows[0]['file']}}", flush=True)
    return {{"input_ids": [row["tokens"] for row in rows]}}

def windows_of(name):
    texts = seqloader.open_shards(folder / "corpus" / name, cache_dir=folder / "blocks")
    documents = seqloader.map_to_cache(tokenise, texts, folder / name, progress=False)
    return seqloader.windows(documents, {WINDOW}, labels=True)

np.random.seed()  # as in ranks that are not forked
dist.init_process_group("gloo")
rank, is_resumed = dist.get_rank(), (folder / "saved.pt").exists()
weights = {{"web": 2, "code": 1, "maths": 1}} if is_resumed else {{"web": 1, "code": 1}}
sources = {{name: windows_of(name) for name in weights}}
data = seqloader.mix(sources, weights, length=10**6, continuous=True)
sampler = seqloader.ShardSampler(data, shuffle=False)
loader = seqloader.DataLoader(data, {BATCH}, sampler=sampler, seed=0, num_workers=int(is_resumed))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(3000, 4), torch.nn.Linear(4, 3000))
found = {{"batches": [], "losses": []}}
if is_resumed:
    saved = torch.load(folder / "saved.pt")
    model.load_state_dict(saved["model"])
    with warnings.catch_warnings(record=True, action="always") as said:
        loader.load_state_dict(seqloader.skip_steps(saved["loader"], range({SPIKE}, {SPIKE} + 1)))
    found["said"] = [str(each.message) for each in said]
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, batch in enumerate(itertools.islice(loader, 30 if is_resumed else {SPIKE} + 2), 1):
    logits = parallel(batch["input_ids"])[:, :-1].transpose(1, 2)
    loss = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:])
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    found["batches"].append(batch["input_ids"].tolist())
    found["losses"].append(loss.item())
    if (step, rank, is_resumed) == ({SAVED_AT}, 0, False):
        saved = {{"model": model.state_dict(), "loader": loader.state_dict()}}
        torch.save(saved, folder / "saved.pt")
found["audit"] = [
    (each.rank, each.row, each.source, each.file, each.span.start, each.span.stop)
    for each in loader.samples_at({SPIKE})
]
(folder / f"{{dist.get_world_size()}}-{{rank}}.json").write_text(json.dumps(found))
dist.destroy_process_group()
"""


def write_file(path, first, tokens):
    """Documents of several lengths, in which every token is a number of its own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines, start = [], first
    while start < first + tokens:
        stop = min(first + tokens, start + 3 + (start * start + len(lines)) % 11)
        lines.append(json.dumps({"file": path.name, "tokens": list(range(start, stop))}))
        start = stop
    path.write_text("\n".join(lines))


def run(folder, ranks):
    done = torchrun(folder, ranks)
    assert done.returncode == 0, done.stderr
    found = [json.loads((folder / f"{ranks}-{rank}.json").read_text()) for rank in range(ranks)]
    # A cache checks itself on a few inputs at a time, and is given each file here in one call.
    calls = re.findall(r"tokenises (\d+) (\w+\.jsonl)", done.stdout)
    return found, [name for size, name in calls if int(size) > 4]


def rows_of(ranks, steps):
    """The windows of some steps, in the order in which they were dealt."""
    places = [(step, row) for step in steps for row in range(BATCH)]
    return [found["batches"][step][row] for step, row in places for found in ranks]


@pytest.mark.timeout(240)
@pytest.mark.posix
@pytest.mark.programs
def test_every_sample_is_accounted_for(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    corpus = tmp_path / "corpus"
    write_file(corpus / "web" / "a.jsonl", 0, 40 * WINDOW)
    write_file(corpus / "code" / "c.jsonl", 1000, 30 * WINDOW)
    before, _ = run(tmp_path, 2)

    # The audit leads from the step back to the very tokens in the files.
    audited = {}
    for rank, row, source, place, start, stop in before[0]["audit"]:
        path, _, line = place.rpartition(", line ")
        assert path.startswith(str(corpus / source))
        with open(path) as file:
            tokens = json.loads(file.readlines()[int(line) - 1])["tokens"]
        audited.setdefault((row, rank), []).extend(tokens[start:stop])
    spike = rows_of(before, [SPIKE])
    assert [tokens for _, tokens in sorted(audited.items())] == spike

    write_file(corpus / "web" / "b.jsonl", 40 * WINDOW, 12 * WINDOW)
    write_file(corpus / "maths" / "m.jsonl", 2000, 25 * WINDOW)
    after, tokenised = run(tmp_path, 3)
    assert tokenised == ["b.jsonl", "m.jsonl"]
    assert "source 'maths' is added" in " ".join(after[0]["said"])
    assert all(0 < loss < 10 for found in after for loss in found["losses"])

    # Each source's first pass has every window once, but for those of the step that was skipped.
    trained = rows_of(before, range(SAVED_AT)) + rows_of(after, range(30))
    for first, count in ((0, 52), (1000, 30), (2000, 25)):
        starts = range(first, first + count * WINDOW, WINDOW)
        wanted = [row for n in starts if (row := list(range(n, n + WINDOW))) not in spike]
        own = [row for row in trained if row[0] // 1000 == first // 1000]
        assert sorted(own[: len(wanted)]) == wanted
