"""What each Python under the launcher runs as it starts: patch torch once it has been imported.

Importing torch now would be too early. Scripts set variables such as `OMP_NUM_THREADS` first.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(__file__)


class _Finder:
    """Finds torch and seqloader, and calls `_after_import` when either has been run."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "seqloader") or self._is_searching:
            return None
        spec = self._find(name)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                _after_import(name)

            vars(spec.loader)["exec_module"] = exec_module
        return spec

    def _find(self, name: str) -> ModuleSpec | None:
        if name == "seqloader":  # the copy that was launched, which may not be installed
            return PathFinder.find_spec(name, [os.path.abspath(f"{_FOLDER}/../../..")])
        self._is_searching = True
        try:
            return importlib.util.find_spec(name)
        finally:
            self._is_searching = False


def _after_import(name: str) -> None:
    if name == "seqloader":
        importlib.import_module("seqloader.launcher.patching").patch_torch()
    elif "seqloader" not in sys.modules:  # otherwise it is what is importing torch
        importlib.import_module("seqloader")


def _run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have found without ours, and stand aside for it."""
    sys.path[:] = [each for each in sys.path if each != _FOLDER]
    if (spec := PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # A program may start the Python of another environment, where seqloader might not run.
    if os.environ.get("SEQLOADER_PATCHED_PREFIX") == sys.prefix:
        sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
