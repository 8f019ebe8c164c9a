"""What a loader says when a framework is about to make it repeat or miss samples.

These run where `integrations/` has not been put in place, and so import no framework.
"""

import sys
from importlib.metadata import entry_points

from seqloader.base.messages import warn
from seqloader.samplers.layers import layers_of
from seqloader.samplers.ranks import RankedSampler, world_size_and_rank

is_callback_known = False  # whether Lightning's has been looked for, or added by hand


def check_for_plain_accelerate(loader: object, has_drawn_seed: bool) -> None:
    """Refuse a loader that an `Accelerator` which is not adopted would share out wrongly."""
    if sharing := [each.sampler for each in layers_of(loader) if each.share and each.share[0] > 1]:
        message = (
            "This loader's sampler gives each rank its share already. If Accelerate shares that "
            "out again, most samples are never read. Call seqloader.adopt(accelerator) before "
            "prepare()."
        )
        if any(isinstance(layer, RankedSampler) for layer in sharing):
            raise ValueError(message)
        warn(message)  # torch's loader would do the same with torch's sampler
    elif has_drawn_seed and world_size_and_rank()[0] > 1:
        raise ValueError(
            'Each rank has drawn a seed for num_workers="auto", so Accelerate would repeat and '
            "miss samples. Pass seed=, or call seqloader.adopt(accelerator)."
        )


def warn_if_imported_too_late() -> None:
    """A `Trainer` gets our callback only if seqloader had been imported when it was made."""
    global is_callback_known
    entry_point = sys.modules.get("_seqloader_lightning")
    if entry_point and entry_point.has_passed_over_a_trainer and not is_callback_known:
        is_callback_known = True
        warn(
            "A Lightning Trainer was made before seqloader was imported, and so lacks the callback "
            "without which a resumed run may repeat or miss samples. Import seqloader before you "
            "make the Trainer."
        )


def warn_if_lightning_lacks_callback() -> None:
    """Lightning finds our callback by an entry point, which an uninstalled copy does not have."""
    global is_callback_known
    if is_callback_known or sys.modules.keys().isdisjoint(
        ("lightning.pytorch", "pytorch_lightning")
    ):
        return
    is_callback_known = True
    if not entry_points(group="lightning.pytorch.callbacks_factory", name="seqloader"):
        warn(
            "Lightning cannot find seqloader's callback, without which a resumed Trainer may "
            "repeat or miss samples. Install seqloader with pip, or call seqloader.adopt(trainer)."
        )
