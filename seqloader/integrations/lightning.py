"""The callback that saves and resumes our loaders under Lightning's `Trainer`.

Once seqloader is imported, Lightning adds it to every `Trainer` through an entry point. Left to
itself, it saves a state that counts what it has read ahead, keeps only rank 0's, and does not
always load it.
"""

import importlib
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from seqloader.base import versions
from seqloader.base.messages import warn
from seqloader.integrations import lightning_loop as counts
from seqloader.integrations.lightning_loop import (
    cycled_loaders,
    fetcher_of,
    iterate_again,
    mark_cycled,
    mode_of,
    train_loaders,
)
from seqloader.loader import framework_checks
from seqloader.loader.mix_edits import DESCRIPTION
from seqloader.loader.position import (
    AFTER_EPOCH,
    State,
    batches_left,
    clock_of,
    deferred_state,
    follow_epoch,
    is_resumed_by_framework,
    length_of,
    take_outside_epoch,
)
from seqloader.samplers.epochs import EpochSampler
from seqloader.samplers.layers import is_stateful, samplers_in
from seqloader.samplers.ranks import is_distributed
from seqloader.stages.epochs import moves_with_the_epoch
from seqloader.wrappers.base import LoaderWrapper, innermost, start

_KEY = "seqloader"  # of a checkpoint. It has the loaders' states for each rank, or for rank 0.


def for_lightning() -> Any:
    return make_callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return make_callback("pytorch_lightning")


def make_callback(package: str) -> Any:
    """The callback for one of the two packages that Lightning comes as."""
    is_too_old = versions.is_older(_library_of(package))
    return _callback_class(RefuseToResume if is_too_old else ResumeLoaders, package)()


def add_callback(trainer: Any) -> None:
    """Give a trainer the callback, if the entry point has not."""
    modules = [cls.__module__ for cls in type(trainer).__mro__]
    is_old_name = any(name.startswith("pytorch_lightning.") for name in modules)
    callback = for_pytorch_lightning() if is_old_name else for_lightning()
    callback.check(trainer)
    if not any(isinstance(each, ResumeLoaders) for each in trainer.callbacks):
        if trainer.state.status == "running" and trainer.ckpt_path:
            raise RuntimeError(
                "This Trainer has read its checkpoint already, without the loader's state. Import "
                "seqloader before you make the Trainer, or call adopt(trainer) before fit()."
            )
        trainer.callbacks.insert(0, callback)
    framework_checks.is_callback_known = True


class _Callback:
    """A callback, once it is joined with the `Callback` of one of Lightning's packages."""

    package: str

    def __reduce__(self) -> tuple[Any, ...]:
        return make_callback, (self.package,)

    def check(self, trainer: Any) -> None:
        """Refuse a version of Lightning whose loop we cannot resume."""
        feature = "Resuming seqloader's loaders"
        versions.require(_library_of(self.package), feature, trainer.fit_loop, counts.NEEDED)


class RefuseToResume(_Callback):
    """For a Lightning that is too old. A new run trains, and so does any without our loaders."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.ckpt_path and any(map(clock_of, counts.loaders_of_any_version(trainer))):
            self.check(trainer)


class ResumeLoaders(_Callback):
    """The hooks of the callback. They do nothing in a run that has none of our loaders."""

    def __init__(self) -> None:
        self._saved: State = {}  # from a checkpoint, until training starts
        self._loop: State | None = None  # Lightning's counts, likewise
        self._lead = 0  # of the loader's epoch over Lightning's
        self._has_failed = False

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._has_failed = True  # so the other ranks may never come to save a checkpoint

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: State) -> None:
        loaders = list(filter(is_stateful, train_loaders(trainer)))
        if self._saved:
            checkpoint[_KEY] = self._saved
        elif any(map(clock_of, loaders)):
            loop, ahead = checkpoint["loops"]["fit_loop"], counts.calls_ahead(trainer)
            del loop["state_dict"]["combined_loader"]
            loop[counts.BATCHES]["is_last_batch"] = ahead == AFTER_EPOCH
            by_rank = [[deferred_state(each, ahead)() for each in loaders]]
            if is_distributed() and not self._has_failed and any(map(_differs_by_rank, loaders)):
                ours, by_rank = by_rank[0], [[]] * dist.get_world_size()
                dist.all_gather_object(by_rank, ours)
            cycled = [] if ahead == AFTER_EPOCH else cycled_loaders(trainer)
            checkpoint[_KEY] = {"states": by_rank, "cycled": cycled}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: State) -> None:
        if trainer.state.fn != "fit" or "fit_loop" not in checkpoint.get("loops", {}):
            return
        self._loop = loop = checkpoint["loops"]["fit_loop"]
        self._saved = checkpoint.get(_KEY, {})
        if any(map(_is_ours, loop["state_dict"].get("combined_loader", []))):  # as 0.1.0 left them
            self._saved = {"states": [loop["state_dict"].pop("combined_loader")], "cycled": []}
        if self._saved:
            counts.reopen_stopped_epoch(loop)
            if versions.is_older(_library_of(self.package), "2.5"):
                counts.complete_what_was_trained(loop)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, loop = self._saved, self._loop
        self._saved, self._loop, self._lead, self._has_failed = {}, None, 0, False
        if not (saved or any(map(clock_of, train_loaders(trainer)))):
            return
        self.check(trainer)
        trainer.fit_loop.setup_data()  # if new loaders are due, now rather than after we are done
        loaders = train_loaders(trainer)
        if saved and loop:
            self._resume(trainer, loaders, saved, loop)
        else:
            _start_without_state(trainer, loaders, loop)
        _keep_from_going_back(trainer, loaders)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        loaders, epoch = train_loaders(trainer), trainer.current_epoch + self._lead
        for loader in loaders if counts.will_iterate(trainer) else ():
            if clock := clock_of(loader):
                unread = 0
                if len(loaders) > 1:  # the shorter ones may go round more than once in an epoch
                    take_outside_epoch(loader)
                    unread = loader.epoch + clock.is_under_way
                follow_epoch(loader, max(epoch, unread))

    def _resume(self, trainer: Any, loaders: list[Any], saved: State, loop: State) -> None:
        is_over, started = counts.is_over(loop), loop["epoch_progress"]["current"]["started"]
        # After some checkpoints, Lightning first goes through an empty rest of the last epoch.
        is_closing = is_over and started > trainer.current_epoch
        epoch = trainer.current_epoch + is_closing
        is_loaded = _load_states(trainer, loaders, saved["states"], is_over)
        for loader in filter(clock_of, loaders):
            if len(loaders) == 1 and is_loaded and (not is_over or loader.epoch > epoch):
                self._lead = loader.epoch - epoch
            elif len(loaders) == 1 or loader.epoch < epoch:
                follow_epoch(loader, epoch)
        if is_closing:
            counts.empty_the_epoch(trainer)
            return
        if is_over:
            counts.begin_next_epoch(trainer)
        elif is_loaded and len(loaders) == 1:
            length, left = length_of(loaders[0]), batches_left(loaders[0])
            if length == trainer.num_training_batches and length and left is not None:
                counts.set_batches_done(trainer, length - left)
        if not counts.will_iterate(trainer):
            _restart_iterators(trainer, loaders, saved["cycled"])


def _load_states(trainer: Any, loaders: list[Any], by_rank: list[Any], is_over: bool) -> bool:
    """Give each loader its state, and return whether all of them took it."""
    states = by_rank[trainer.global_rank if len(by_rank) == trainer.world_size else 0]
    stateful = list(filter(is_stateful, loaders))
    if is_over and trainer.reload_dataloaders_every_n_epochs == 1:
        return False  # an unbroken run would have new loaders too
    if len(states) != len(stateful):
        warn("This checkpoint is from other loaders, so its epoch may repeat or miss samples.")
        return False
    # Another library's loader gets its state only in the middle of an epoch, as from Lightning.
    pairs = zip(stateful, states, strict=True)
    wanted = [
        (each, state) for each, state in pairs if clock_of(each) or not (is_over or _is_ours(state))
    ]
    return sum(_load_or_warn(*pair) for pair in wanted) == len(wanted)


def _load_or_warn(loader: Any, state: State) -> bool:
    """Load a state if it suits the loader. If not, the run goes on as it would on torch's."""
    token = is_resumed_by_framework.set(True)
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        if state.get(DESCRIPTION):  # its one long epoch would start again
            raise
        warn(
            "The loader's state in this checkpoint cannot be used, so the first epoch may repeat "
            f"or miss samples. {error}"
        )
        return False
    finally:
        is_resumed_by_framework.reset(token)
    return True


def _start_without_state(trainer: Any, loaders: list[Any], loop: State | None) -> None:
    if loop and loop[counts.BATCHES]["current"]["processed"] and not counts.is_over(loop):
        warn(
            "This checkpoint is from the middle of an epoch and has no state of the loader, so the "
            "rest of that epoch will repeat and miss samples."
        )
    epoch = trainer.current_epoch
    astray = [each for each in loaders if _goes_by_epoch(each) and each.epoch != epoch]
    if astray and not counts.will_iterate(trainer):
        for loader in astray:
            follow_epoch(loader, epoch)
        iter(fetcher_of(trainer))


@cache
def _callback_class(hooks: type, package: str) -> type:
    bases = hooks, importlib.import_module(package).Callback
    return type(hooks.__name__, bases, {"package": package})


def _library_of(package: str) -> str:
    return package.partition(".")[0]


def _restart_iterators(trainer: Any, loaders: list[Any], cycled: list[bool]) -> None:
    """Start Lightning's iterators anew, from where the loaders now stand."""
    rests = mode_of(trainer) == "max_size" and len(loaders) > 1  # one that has ended waits
    ended = [
        number
        for number, loader in enumerate(loaders)
        if rests and clock_of(loader) and loader.epoch > trainer.current_epoch
    ]
    for batches in iterate_again(trainer, ended):
        start(batches)  # before Lightning sets the sampler to an epoch that may not be this one
    mark_cycled(trainer, cycled)


def _keep_from_going_back(trainer: Any, loaders: list[Any]) -> None:
    """Have a loader that goes round within this epoch take Lightning's number for its own next."""
    for loader in map(innermost, loaders if len(loaders) > 1 else ()):
        if (clock := clock_of(loader)) and clock.is_under_way and _goes_by_epoch(loader):
            clock.lag = clock.upcoming.epoch - trainer.current_epoch


def _is_ours(state: Any) -> bool:
    keys = state.keys() if isinstance(state, dict) else set()
    return {"version", "epoch"} <= keys and not keys.isdisjoint(("position", "replayed"))


def _goes_by_epoch(loader: Any) -> bool:
    """Whether its order follows its epoch. If not, another `iter()` would only draw more."""
    if not clock_of(loader) or isinstance(loader, LoaderWrapper):
        return clock_of(loader) is not None
    has_our_sampler = any(isinstance(layer, EpochSampler) for layer in samplers_in(loader))
    is_seeded = getattr(loader, "seed", None) is not None
    return is_seeded or has_our_sampler or moves_with_the_epoch(loader.dataset)


def _differs_by_rank(loader: Any) -> bool:
    """Whether rank 0's state may not be enough for the others."""
    _, *layers = samplers_in(innermost(loader))
    is_computed = bool(layers) and isinstance(layers[-1], DistributedSampler | EpochSampler)
    return not is_computed or any(map(is_stateful, layers))
