"""Running a function on real ranks, which are forked so that they import nothing again."""

import multiprocessing
import os
import socket
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState

import seqloader
from tests.downstream.versions import let_ranks_load_on_the_cpu


def on_ranks(count, function, *args):
    """What each rank returned, and the warnings that seqloader gave on any of them."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    processes = [
        context.Process(target=_rank, args=(rank, count, port, sender, function, args))
        for rank, (_, sender) in enumerate(pipes)
    ]
    outcomes = {}
    try:
        for process in processes:
            process.start()
        waiting = {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, timeout=60)
            assert ready, "a rank hangs"
            outcome, error = ready[0].recv()
            assert error is None, error
            outcomes[waiting.pop(ready[0])] = outcome
    finally:
        for process in processes:
            process.kill()
            process.join()
    results, caught = zip(*(outcomes[rank] for rank in range(count)), strict=True)
    return list(results), [message for messages in caught for message in messages]


def rank_and_count():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _rank(rank, count, port, sender, function, args):
    ours = []

    def record(message, *_):
        callers = [frame.filename for frame in traceback.extract_stack()]
        if str(Path(seqloader.__file__).parent / "base/messages.py") in callers:
            ours.append(str(message))

    try:
        warnings.simplefilter("always")
        warnings.showwarning = record
        torch.set_num_threads(1)
        torch.seed()  # as in a new process
        AcceleratorState._reset_state(reset_partial_state=True)
        if count > 1:
            numbers = {"RANK": rank, "WORLD_SIZE": count, "MASTER_PORT": port}
            numbers |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": count, "OMP_NUM_THREADS": 1}
            os.environ.update({name: str(number) for name, number in numbers.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
            dist.init_process_group("gloo")
            let_ranks_load_on_the_cpu()
        result = function(*args)
        if count > 1:
            dist.barrier()
        sender.send(((result, ours), None))
    except BaseException:
        sender.send((None, traceback.format_exc()))
