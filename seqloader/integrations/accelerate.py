"""Keeping our loader under Accelerate and the Hugging Face Trainer, which build torch's instead."""

from functools import partial
from typing import Any, TypeVar

from seqloader.loader.dataloader import DataLoader, own_options
from seqloader.reports import type_name

Target = TypeVar("Target")


def adopt(target: Target, **options: Any) -> Target:
    """Make an `Accelerator`, a Hugging Face `Trainer` or a prepared loader run on seqloader.

    Only that one object is changed, and it is returned: `trainer = adopt(Trainer(...))`.
    Accelerate goes on sharding the data and placing it on the device.

    Args:
        target: the accelerator, the trainer, or what `accelerator.prepare(loader)` returned.
        options: arguments for every `DataLoader` made from now on, such as `max_errors`.
    """
    if hasattr(target, "prepare_data_loader"):
        _override(target, "prepare_data_loader", _then_convert, options)
        _override(target, "skip_first_batches", _then_convert, options)
    elif hasattr(target, "create_accelerator_and_postprocess"):
        adopt(vars(target)["accelerator"], **options)
        # A hyperparameter search makes a new accelerator for each trial.
        _override(target, "create_accelerator_and_postprocess", _then_adopt_again, options)
        _override(target, "get_resumed_dataloader", _then_convert, options)
    elif hasattr(target, "base_dataloader"):
        _convert(target, options)
    else:
        raise TypeError(
            "adopt() takes an Accelerator, a Hugging Face Trainer or a loader that Accelerate has "
            f"prepared, not a {type_name(target)}. For a plain loader, use "
            "seqloader.DataLoader.from_torch()."
        )
    return target


def _override(target: Any, name: str, wrapper: Any, options: dict[str, Any]) -> None:
    # Wrapping the class's method, not the object's, lets a second `adopt` replace the first.
    if method := getattr(type(target), name, None):
        setattr(target, name, partial(wrapper, method, target, options))


def _then_convert(
    method: Any, owner: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a method that returns a loader, and convert that loader to ours."""
    given = [getattr(each, "base_dataloader", each) for each in (*args, *kwargs.values())]
    kept = next((own_options(each) for each in given if isinstance(each, DataLoader)), {})
    return _convert(method(owner, *args, **kwargs), kept | options)


def _then_adopt_again(method: Any, trainer: Any, options: dict[str, Any]) -> None:
    method(trainer)
    adopt(trainer.accelerator, **options)


def _convert(loader: Any, options: dict[str, Any]) -> Any:
    if not hasattr(loader, "base_dataloader"):
        return DataLoader.from_torch(loader, **options)
    inner = loader.base_dataloader
    is_done = all(getattr(inner, name, None) == value for name, value in options.items())
    if not (isinstance(inner, DataLoader) and is_done):
        loader.base_dataloader = DataLoader.from_torch(inner, **options)
        loader.dl_state_dict = loader.base_dataloader.state_dict()
        loader.load_state_dict = partial(_load_state, vars(loader))
    return loader


def _load_state(attributes: dict[str, Any], state: dict[str, Any]) -> None:
    # Accelerate counts epochs for itself and tells the sampler, so it has to learn ours.
    (inner := attributes["base_dataloader"]).load_state_dict(state)
    attributes.update(iteration=inner.epoch, dl_state_dict=inner.state_dict())
