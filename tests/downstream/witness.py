"""Datasets whose samples say who read them."""

import multiprocessing
import threading

import torch


def in_our_worker():
    names = multiprocessing.current_process().name, threading.current_thread().name
    return any(name.startswith("seqloader-worker") for name in names)


class Witness(torch.utils.data.Dataset):
    def __init__(self, length, bad=()):
        self.length = length
        self.bad = bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("unreadable")
        return {"index": index, "x": torch.full((2,), float(index)), "ours": in_our_worker()}


class WitnessStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return map(Witness(12).__getitem__, range(info.id, 12, info.num_workers))


def indices_from_our_workers(batches):
    batches = list(batches)
    assert batches
    assert all(batch["ours"].all() for batch in batches)
    return [index for batch in batches for index in batch["index"].tolist()]
