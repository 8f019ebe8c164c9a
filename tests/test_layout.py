"""Whole packages import one way."""

import ast
import graphlib
from pathlib import Path

import seqloader

PACKAGE = Path(seqloader.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}
# From the top down.
LAYERS = [
    *("__main__", "__init__", "launcher", "integrations", "dataloader", "pipeline"),
    *("diagnostics", "wrappers", "vision", "text", "series", "shards", "caching", "loader"),
    *("stages", "workers", "samplers", "arrays", "reading", "batches", "orders", "base", "compat"),
]


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            assert not any(each.name.startswith("seqloader") for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "seqloader":
            for name in (each.name for each in node.names):
                path = [*node.module.split(".")[1:], name]
                candidates = path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"]
                yield next(each for each in map(".".join, candidates) if each in MODULES)


def depth_of(module):
    return LAYERS.index(module.partition(".")[0])


def test_imports_go_one_way():
    graph = {module: set(imports_of(module)) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()
    pairs = ((module, each) for module, imported in graph.items() for each in imported)
    assert [(a, b) for a, b in pairs if depth_of(a) > depth_of(b)] == []
