"""Telling a copy of seqloader that is not installed that Lightning will not find its callback."""

import sys
from importlib.metadata import entry_points

from seqloader.base.messages import warn

is_callback_known = False  # whether it has been looked for, or added by hand


def warn_if_lightning_lacks_callback() -> None:
    global is_callback_known
    if is_callback_known or not (
        "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
    ):
        return
    is_callback_known = True
    if not entry_points(group="lightning.pytorch.callbacks_factory", name="seqloader"):
        warn(
            "Lightning cannot find seqloader's callback, without which a resumed Trainer may "
            "repeat or miss samples. Install seqloader with pip, or call seqloader.adopt(trainer)."
        )
