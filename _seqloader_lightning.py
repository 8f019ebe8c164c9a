"""Lightning's entry points, which it loads for every `Trainer` wherever seqloader is installed.

They lie outside the package, so that a program which has not imported seqloader does not pay for
that import, and gets no callback.
"""

import sys

has_passed_over_a_trainer = False  # seqloader says so, if it is imported after all


def for_lightning() -> list[object]:
    return _callbacks("lightning.pytorch")


def for_pytorch_lightning() -> list[object]:
    return _callbacks("pytorch_lightning")


def _callbacks(package: str) -> list[object]:
    global has_passed_over_a_trainer
    if "seqloader" not in sys.modules:
        has_passed_over_a_trainer = True
        return []
    from seqloader.integrations.lightning import make_callback

    return [make_callback(package)]
