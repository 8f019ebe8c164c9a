"""Importing the libraries that only some features need."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, feature: str) -> Any:
    """Import an optional module, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{feature} needs {module}. Install it with: pip install "seqloader[{extra}]"'
        ) from error
