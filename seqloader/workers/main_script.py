"""Which of `__main__`'s classes and functions a spawned worker gets by running the script again."""

import ast
import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def is_reimported(definition: Any) -> bool:
    """False for what a notebook defines, or a script does under `if __name__ == "__main__"`.

    The rest is best sent by name, as torch does: it then shares its globals with the script.
    """
    main = sys.modules["__main__"]
    path, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if path is None or (spec is not None and spec.name.endswith("__main__")):
        return False
    return definition.__qualname__.partition(".")[0] in _names_outside_guard(path)


@functools.cache
def _names_outside_guard(path: str) -> frozenset[str]:
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    guarded = [s for s in statements if isinstance(s, ast.If) and "__name__" in ast.dump(s.test)]
    return _names_bound(statements) - _names_bound(guarded)


def _names_bound(statements: Iterable[ast.AST]) -> frozenset[str]:
    names: set[str] = set()
    for node in statements:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            names |= _names_bound(ast.iter_child_nodes(node))
    return frozenset(names)
