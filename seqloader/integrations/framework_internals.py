"""The private names of Lightning, Accelerate and the Hugging Face Trainer that we use.

None of them is imported here. The framework tests go through each, so an upgrade fails loudly.
"""

from typing import Any

# Methods of the Hugging Face Trainer.
TRAINING_LOOP = "_inner_training_loop"  # it gets the checkpoint's directory, once that is known
STARTING_POINT = "_init_training_state"  # it returns the epoch to start at, and the batches done
SAVE_ON_EACH_RANK = "_save_rng_state"  # it gets the directory of a checkpoint that is being made
LOADER_MAKER = "_get_dataloader"  # it makes those for training, evaluation and prediction


def kept_columns(trainer: Any) -> list[str]:
    """The Trainer's own list of the fields that it does not remove from samples."""
    trainer._set_signature_columns_if_needed()
    columns: list[str] = trainer._signature_columns
    return columns


def uses_flash_attention(config: Any) -> bool:
    return "flash" in str(config._attn_implementation)


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


class ReadAheadHook:
    """Has one of Accelerate's loaders call `before_reading_ahead`, and take no states itself."""

    is_dispatcher: bool

    def before_reading_ahead(self) -> None:
        raise NotImplementedError

    def _update_state_dict(self) -> None:
        if not self.is_dispatcher:
            self.before_reading_ahead()

    def _fetch_batches(self, iterator: Any) -> Any:
        self.before_reading_ahead()
        return super()._fetch_batches(iterator)  # type: ignore[misc]


def train_loaders(trainer: Any) -> list[Any]:
    """The loaders that Lightning trains on, as it has rebuilt them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def iterate_again(trainer: Any, ended: list[int]) -> list[Any]:
    """Make new iterators over the loaders, but empty ones for those numbers, and return them."""
    combined = trainer.fit_loop._combined_loader
    loaders = combined.flattened
    combined.flattened = [() if number in ended else each for number, each in enumerate(loaders)]
    iter(fetcher_of(trainer))
    combined.flattened = loaders
    return list(combined._iterator.iterators)


def mode_of(trainer: Any) -> str:
    """How Lightning combines its training loaders."""
    return str(trainer.fit_loop._combined_loader._mode)


def cycled_loaders(trainer: Any) -> list[bool]:
    """Which of the loaders have come to their end and started again in this epoch."""
    return list(getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", []))


def mark_cycled(trainer: Any, cycled: list[bool]) -> None:
    flags = getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", [])
    for number in range(min(len(flags), len(cycled))):
        flags[number] |= cycled[number]


def fetcher_of(trainer: Any) -> Any:
    """What Lightning takes training batches from, or None after `fit`. `iter()` starts it anew."""
    return trainer.fit_loop._data_fetcher
