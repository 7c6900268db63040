"""Imports run one way. docs/architecture.md describes the layers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "gpunorm"
#: Stands for every folder that is not named here, so that a new method needs no entry.
METHODS = "any method"
#: From the bottom up. A part imports from its own layer and from those below.
LAYERS = [
    {"caches", "errors", "version"},
    {"batching", "density", "fitted", "options", "progress", "settings", "threads"},
    {"device"},
    {"counts"},
    {"components", "scaling"},
    {METHODS},
    {"factors", "methods", "reading", "simulation"},
    {"pp"},
    {"comparison"},
    {"pl"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
#: For the array functions, which are all that lies below `methods`.
OPTIONAL = {"anndata", "cupy", "cupyx", "dask", "h5py", "matplotlib", "pandas", "sklearn", "zarr"}


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE), ast.parse(path.read_text(encoding="utf-8"))


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def part_of(path):
    return path.parts[0].removesuffix(".py")


def height(part):
    named = part if any(part in layer for layer in LAYERS) else METHODS
    return next(number for number, layer in enumerate(LAYERS) if named in layer)


def imports_by_part():
    """Also those inside functions."""
    graph = {}
    for path, tree in modules():
        names = [name.split(".") for name in imported(ast.walk(tree))]
        parts = {[*name, "__init__"][1] for name in names if name[0] == "gpunorm"}
        graph.setdefault(part_of(path), set()).update(parts - {part_of(path)})
    return graph


def test_no_part_imports_from_a_higher_layer():
    graph = imports_by_part()
    assert "pooling" in graph["refined"]
    assert [(a, b) for a in graph for b in graph[a] if height(b) > height(a)] == []


def test_the_methods_and_all_other_parts_form_no_cycle():
    order = list(TopologicalSorter(imports_by_part()).static_order())
    assert order.index("clustering") < order.index("pooling") < order.index("refined")


def test_lower_layers_load_no_optional_package_and_only_by_from_imports():
    """The cache of compiled kernels follows `from gpunorm... import` to find their sources."""
    found = []
    for path, tree in modules():
        if height(part_of(path)) <= height(METHODS) and "dask" not in path.parts:
            plain = imported(node for node in tree.body if isinstance(node, ast.Import))
            found += [(path, name) for name in plain if name.startswith("gpunorm")]
            found += [(path, n) for n in imported(tree.body) if n.split(".")[0] in OPTIONAL]
    assert found == []
