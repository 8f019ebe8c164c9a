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
# From the top down. `DataLoader` and `Pipeline` are facades, and so lie above their packages.
LAYERS = [
    "__init__ __main__",
    "launcher vision shards integrations diagnostics.diagnose",
    "wrappers",
    "loader.dataloader stages.pipeline",
    "diagnostics text",
    "loader caching",
    "stages",
    "workers storage",
    "samplers",
    "sources",
    "samplers.orders",
    "samplers.computed",
    "batches",
    "arguments extras folders seeding compat",
    "reports",
    "compat.mersenne compat.stdlib compat.tags",
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def layer_of(module):
    return module if module in DEPTHS else module.partition(".")[0]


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
    pairs = {(layer_of(a), layer_of(b)) for a, imported in graph.items() for b in imported}
    assert {(a, b) for a, b in pairs if a != b and DEPTHS[a] >= DEPTHS[b]} == set()
