"""On a mesh of real ranks, those that share a batch get the same samples and the same draws."""

import json

import pytest

from tests.resuming.test_torchrun import torchrun

SCRIPT = """
import json, pathlib, random, sys, warnings
import numpy as np, torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
import tests.setting
from seqloader import DataLoader, DistributedSampler, IterableDataset
from seqloader import ShardSampler, SortishSampler, TokenBatchSampler

class Drawing:
    def __init__(self):
        self.own = np.random.default_rng()
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return index, random.random(), np.random.rand(), torch.rand(()).item(), self.own.random()

class Stream(IterableDataset):
    def __init__(self):
        self.data_parallel_rank = rank
    def __iter__(self):
        return ((index, torch.rand(()).item()) for index in range(rank, 16, size))

def read(batches):
    return [sample for batch in batches for sample in zip(*(each.tolist() for each in batch))]

def sharded(**options):
    return DataLoader(data, 2, sampler=ShardSampler(data, size, rank), **options)

def main():
    lengths, workers = [4] * 16, mesh.get_local_rank("tp")
    tokens = TokenBatchSampler(lengths, 8, num_replicas=size, rank=rank)
    samplers = {
        "torch": DistributedSampler(data, size, rank),
        "sortish": SortishSampler(lengths, 2, num_replicas=size, rank=rank),
    }
    loaders = {name: DataLoader(data, 2, sampler=each, seed=0) for name, each in samplers.items()}
    loaders["shard"] = sharded(seed=0, num_workers=workers)
    loaders["auto"] = sharded(seed=0, num_workers="auto")
    loaders["tokens"] = DataLoader(data, batch_sampler=tokens, seed=0)
    loaders["stream"] = DataLoader(Stream(), 2, seed=0)
    with warnings.catch_warnings(record=True) as warned:
        torch.manual_seed(7)
        loaders["drawn"] = sharded(num_workers="auto")
    torch.manual_seed(dist.get_rank())
    seen = {name: read(loader) for name, loader in loaders.items()}

    first = sharded(seed=0)
    batches = iter(first)
    before, states = read([next(batches)]), [first.state_dict()]
    dist.broadcast_object_list(states, src=3)
    (resumed := sharded(seed=0)).load_state_dict(states[0])
    seen["resumed"] = before + read(resumed)
    (wider := DataLoader(data, sampler=ShardSampler(data), seed=0)).load_state_dict(states[0])
    found = {"seen": seen, "wider": read(wider), "warned": [str(w.message) for w in warned]}
    pathlib.Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))

if __name__ == "__main__":
    np.random.seed(), torch.seed()  # as in ranks that are not forked
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group = mesh.get_group("dp")
    size, rank, data = group.size(), group.rank(), Drawing()
    main()
    dist.destroy_process_group()
"""


@pytest.mark.timeout(240)
@pytest.mark.posix
@pytest.mark.programs
def test_two_by_two(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = torchrun(tmp_path, 4)
    assert run.returncode == 0, run.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    first, its_twin, second, other_twin = (each["seen"] for each in ranks)
    assert first == its_twin
    assert second == other_twin
    for name in first:
        indices, *draws = zip(*first[name], *second[name], strict=True)
        assert sorted(indices) == list(range(16)), name
        assert all(len(set(column)) == 16 for column in draws), name
    assert first["resumed"] == first["shard"] == first["auto"]
    assert second["resumed"] == second["shard"]
    rest = [sample for each in ranks for sample in each["wider"]]
    samples = [*first["shard"][:2], *second["shard"][:2], *rest]
    assert sorted(sample[0] for sample in samples) == list(range(16))
    assert all(any("Pass seed=" in text for text in each["warned"]) for each in ranks)
