"""Making, saving and resuming the loaders of a Hugging Face `Trainer`.

Left alone, the `Trainer` saves nothing of it, and works out from its count of steps what to skip.
That is wrong on another number of ranks, and for a stream that has been through more than once.
"""

import importlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from seqloader.base import versions
from seqloader.integrations import accelerate
from seqloader.integrations.checkpoints import loading, read_for_rank, save_for_rank
from seqloader.integrations.trainer_packing import collating_packed_rows
from seqloader.loader.position import Resumable, batches_left, length_of
from seqloader.samplers.ranks import is_distributed
from seqloader.wrappers.base import innermost

# Methods of the Hugging Face Trainer.
TRAINING_LOOP = "_inner_training_loop"  # it gets the checkpoint's directory, once that is known
STARTING_POINT = "_init_training_state"  # it returns the epoch to start at, and the batches done
SAVE_ON_EACH_RANK = "_save_rng_state"  # it gets the directory of a checkpoint that is being made
LOADER_MAKER = "_get_dataloader"  # it makes those for training, evaluation and prediction
SKIP = "get_resumed_dataloader"  # it returns the loader without the batches that are done
# Older versions lack two of those, and do that work inside the loop. These stand in for them.
STATE_LOADED = "_load_callback_state"  # the starting point is worked out next, from `global_step`
NEXT_BATCHES = "get_batch_samples"  # it gets the epoch's iterator, and reads one update's batches
_FILE = "seqloader_state.pt"


class _Start(NamedTuple):
    """Where a loader that has been given a state will start."""

    epoch: int
    batches_done: int  # as the `Trainer` is to count them: a whole number of updates
    global_step: int


class TrainerHooks:
    """Methods that take the place of a trainer's own. Each is given the one that it replaces."""

    def __init__(self, trainer: Any, options: accelerate.Options) -> None:
        self._trainer, self._options = trainer, options
        self._checkpoint: str | None = None
        self._loader: Any = None  # the one that is being trained on, if it is ours
        self._start: _Start | None = None
        self._per_epoch = 1  # updates
        self._epoch = self._to_skip = 0  # where to go on, if the Trainer has no `SKIP`
        self._swap: tuple[Iterator[Any], Iterator[Any]] | None = None  # its iterator, and ours
        self._hooks: dict[str, Any] = {
            TRAINING_LOOP: self._train,
            "set_initial_training_values": self._plan,
            SAVE_ON_EACH_RANK: self._save,
            LOADER_MAKER: self._make_loader,
        }
        theirs = importlib.import_module("transformers").Trainer
        if hasattr(theirs, STARTING_POINT):
            self._hooks[STARTING_POINT] = self._starting_point
        else:
            self._hooks[STATE_LOADED] = self._lend_step
        if hasattr(theirs, SKIP):
            self._hooks[SKIP] = self._skip
        else:
            self._hooks[NEXT_BATCHES] = self._next_batches
        needed = [*self._hooks, "_set_signature_columns_if_needed"]
        versions.require("transformers", "adopt()", type(trainer), needed)

    def install(self) -> None:
        for name, hook in self._hooks.items():
            setattr(self._trainer, name, partial(hook, getattr(type(self._trainer), name)))

    def _make_loader(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        with collating_packed_rows(self._trainer):
            return method(self._trainer, *args, **kwargs)

    def _train(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        try:
            return method(self._trainer, *args, **kwargs)
        finally:
            self._loader = self._start = self._checkpoint = self._swap = None
            self._to_skip = 0

    def _plan(self, method: Any, args: Any, dataloader: Any, *more: Any) -> Any:
        """The trainer's counts of epochs and steps, put right for what is left to train on."""
        epochs, per_epoch, *middle, max_steps = method(self._trainer, args, dataloader, *more)
        self._per_epoch = per_epoch
        is_ours = isinstance(dataloader, Resumable)
        self._loader = dataloader if is_ours else None
        if "drop_errors" in self._options and isinstance(dataloader, accelerate.Prepared):
            innermost(dataloader.base_dataloader).drop_errors = False  # it is for evaluation
        self._start = start = self._load(args) if is_ours and not args.ignore_data_skip else None
        if start is not None and length_of(dataloader):
            done = start.epoch * per_epoch + start.batches_done // args.gradient_accumulation_steps
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - start.global_step + done) / per_epoch)
            else:
                max_steps += start.global_step - done
        return epochs, per_epoch, *middle, max_steps

    def _starting_point(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = method(self._trainer, *args, **kwargs)
        start = theirs if self._start is None else self._start[:2]
        self._expect_skip(*start)
        return start

    def _lend_step(self, method: Any) -> None:
        """Until training begins, give the trainer the step from which it works out our start."""
        method(trainer := self._trainer)
        state, handler, start = trainer.state, trainer.callback_handler, self._start
        step, per_update = state.global_step, trainer.args.gradient_accumulation_steps

        def begin(*args: Any) -> Any:
            del handler.on_train_begin
            state.global_step = trainer._globalstep_last_logged = step
            return handler.on_train_begin(*args)

        if start is not None:
            state.global_step = start.epoch * self._per_epoch + start.batches_done // per_update
            handler.on_train_begin = begin
        if not trainer.args.ignore_data_skip:
            epoch, updates = divmod(state.global_step, self._per_epoch)
            self._expect_skip(epoch, updates * per_update)

    def _expect_skip(self, epoch: int, batches: int) -> None:
        if SKIP in self._hooks or self._loader is None:
            return
        if batches and not isinstance(self._loader, accelerate.Prepared):
            raise ValueError(
                f"To resume within an epoch, {versions.named('transformers')} needs a prepared "
                "loader. Have get_train_dataloader return self.accelerator.prepare(loader)."
            )
        self._epoch, self._to_skip = epoch, batches

    def _next_batches(self, method: Any, iterator: Iterator[Any], *args: Any) -> Any:
        """Read the rest of a resumed epoch from our loader. The trainer has made torch's for it."""
        if self._to_skip:
            skip = importlib.import_module("accelerate").skip_first_batches
            rest = self._skip(lambda _, *given: skip(*given), self._loader, self._to_skip)
            rest.set_epoch(self._epoch)
            self._swap, self._to_skip = (iterator, iter(rest)), 0
        if self._swap and self._swap[0] is iterator:
            iterator = self._swap[1]
        else:
            self._swap = None
        return method(self._trainer, iterator, *args)

    def _skip(self, method: Any, dataloader: Any, num_batches: int) -> Any:
        if self._start is not None:
            return dataloader
        options = {name: each for name, each in self._options.items() if name != "drop_errors"}
        return accelerate.skip(method, self._trainer, options, dataloader, num_batches)

    def _save(self, method: Any, output_dir: str) -> None:
        method(self._trainer, output_dir)
        if (loader := self._loader) is not None:
            args, step = self._trainer.args, self._trainer.state.global_step
            has_ended = isinstance(loader, accelerate.Prepared) and not loader.progress.is_under_way
            saved = {"loader": loader.state_dict(), "global_step": step, "has_ended": has_ended}
            save_for_rank(Path(output_dir, _FILE), saved, args.world_size, args.process_index)

    def _load(self, args: Any) -> _Start | None:
        if self._checkpoint is None:
            return None
        with loading(path := Path(self._checkpoint, _FILE)):
            if saved := read_for_rank(path, args.world_size, args.process_index):
                self._loader.load_state_dict(saved["loader"])
        starts = [self._start_after(saved, args.gradient_accumulation_steps) if saved else None]
        if is_distributed():
            dist.broadcast_object_list(starts)  # only rank 0 knows, if it reads for all
        return starts[0]

    def _start_after(self, saved: dict[str, Any], per_update: int) -> _Start:
        loader, step = self._loader, saved["global_step"]
        length, left = length_of(loader), batches_left(loader)
        if length is None or left is None:  # the trainer then takes each epoch to be the whole run
            return _Start(loader.epoch, 0 if saved["has_ended"] else step * per_update, step)
        if left == 0:
            return _Start(loader.epoch + 1, 0, step)
        return _Start(loader.epoch, (length - left) // per_update * per_update, step)
