"""`adopt`: keeping our loader under the frameworks that would build torch's instead."""

from functools import partial
from typing import Any, TypeVar

from seqloader.base import versions
from seqloader.base.messages import type_name
from seqloader.integrations import accelerate, lightning
from seqloader.integrations.transformers import TrainerHooks

Target = TypeVar("Target")


def adopt(target: Target, **options: Any) -> Target:
    """Make an `Accelerator`, a Hugging Face `Trainer` or a prepared loader run on seqloader.

    Only that one object is changed, and it is returned: `trainer = adopt(Trainer(...))`.
    Accelerate still moves batches to the device, and shares them out unless the sampler does.
    Lightning's `Trainer` needs this only if seqloader is not installed, or was imported after it.

    Args:
        target: the `Accelerator`, the `Trainer`, or what `accelerator.prepare(loader)` returned.
        options: arguments for every `DataLoader` made from now on, such as `max_errors`.
    """
    if hasattr(target, "prepare_data_loader"):
        _adopt_accelerator(target, options)
    elif hasattr(target, "create_accelerator_and_postprocess"):
        hooks = TrainerHooks(target, options)
        _adopt_accelerator(vars(target)["accelerator"], options)
        # A hyperparameter search makes a new accelerator for each trial.
        _override(target, "create_accelerator_and_postprocess", _then_adopt_again, options)
        hooks.install()
    elif hasattr(target, "base_dataloader"):
        accelerate.convert(target, options)
    elif hasattr(target, "fit_loop") and not options:
        lightning.add_callback(target)
    else:
        if (library := type(target).__module__.partition(".")[0]) in versions.OLDEST:
            versions.require(library, "adopt()")
        raise TypeError(
            "adopt() takes an Accelerator, a Hugging Face Trainer or a loader that Accelerate has "
            f"prepared, not a {type_name(target)}. For a plain loader, use "
            "seqloader.DataLoader.from_torch()."
        )
    return target


def _adopt_accelerator(accelerator: Any, options: dict[str, Any]) -> None:
    versions.require("accelerate", "adopt()", accelerator, ["_dataloaders", "skip_first_batches"])
    if "prepare_data_loader" not in vars(accelerator):
        accelerator.register_save_state_pre_hook(partial(accelerate.save_states, accelerator))
        accelerator.register_load_state_pre_hook(partial(accelerate.load_states, accelerator))
    _override(accelerator, "prepare_data_loader", accelerate.prepare, options)
    _override(accelerator, "skip_first_batches", accelerate.skip, options)


def _override(target: Any, name: str, wrapper: Any, options: dict[str, Any]) -> None:
    # Wrapping the class's method, not the object's, lets a second `adopt` replace the first.
    setattr(target, name, partial(wrapper, getattr(type(target), name), target, options))


def _then_adopt_again(method: Any, trainer: Any, options: dict[str, Any]) -> None:
    method(trainer)
    _adopt_accelerator(trainer.accelerator, options)
