"""Resuming the streams of Hugging Face's `datasets`, whose state methods have two gaps."""

from datasets.iterable_dataset import BufferShuffledExamplesIterable, IterableDataset

from seqloader.base import versions
from seqloader.loader.streamed import forget_loaded_state, leaves_out_state

if _reason := versions.why_too_old("datasets", "resuming a stream by its state"):
    raise ImportError(_reason)


@leaves_out_state.register(BufferShuffledExamplesIterable)
def _leaves_out_its_buffer(part: BufferShuffledExamplesIterable) -> bool:
    return True


@forget_loaded_state.register(IterableDataset)
def _forget(stream: IterableDataset) -> None:
    if "_starting_state_dict" in vars(stream):
        stream.load_state_dict(None)
