"""The package's structure: which way imports go."""

import ast
import graphlib
from pathlib import Path

import seqloader

PACKAGE = Path(seqloader.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            assert not any(each.name.startswith("seqloader") for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "seqloader":
            for name in (each.name for each in node.names):
                assert not name.startswith("_")
                path = [*node.module.split(".")[1:], name]
                candidates = path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"]
                yield next(each for each in map(".".join, candidates) if each in MODULES)


def test_imports_go_one_way():
    graph = {module: set(imports_of(module)) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()
