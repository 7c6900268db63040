"""Imports run one way. docs/contributing/architecture.md describes the layers."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "gpunorm"
#: From the bottom up. A part imports from itself and from those below.
LAYERS = [
    "base",
    "device",
    "matrix",
    "stats",
    "factors",
    "embeddings",
    "methods",
    "quality",
    "simulation",
    "io",
    "pp",
    "comparison",
    "pl",
    "__init__",
    "cli",
    "__main__",
]
#: For the array functions, which are all that lies below `io`.
OPTIONAL = {
    *("anndata", "cupy", "cupyx", "dask", "faiss", "h5py"),
    *("matplotlib", "pandas", "sklearn", "zarr"),
}
SHARED = (
    "embeddings._cpu",
    "embeddings._cuda",
    "embeddings.default",
    "embeddings.fit",
    "embeddings.harmony",
    "embeddings.integration.Integration",
    "embeddings.profiles",
    "embeddings.protocol",
    "embeddings.store",
    "embeddings.log_pca.TfIdf",
    "factors.clustering.kmeans.fit_centres",
    "factors.clustering.kmeans.nearest_centre",
    "factors.pooling.auto.automatic_size_factors",
    "factors.pooling.pooled.pooled_size_factors",
    "factors.simple",
)


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE), ast.parse(path.read_text(encoding="utf-8"))


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def height(part):
    return LAYERS.index(part.removesuffix(".py"))


def own_imports():
    """Also those inside functions: the importing file, and the parts of the imported name."""
    for path, tree in modules():
        for name in imported(ast.walk(tree)):
            if (parts := name.split("."))[0] == "gpunorm":
                yield path, parts[1:] or ["__init__"]


def test_no_part_imports_from_a_higher_layer():
    found = list(own_imports())
    assert len(found) > 500
    assert [(path, name) for path, name in found if height(name[0]) > height(path.parts[0])] == []


def test_no_method_imports_another_methods_insides():
    """Methods share the modules in `SHARED`, and may call a method of size factors."""
    for path, name in own_imports():
        layer, method = path.parts[0], path.with_suffix("").parts[1:2]
        if layer in ("embeddings", "methods") and name[0] in ("factors", "embeddings", "methods"):
            is_own = name[:2] == [layer, *method] or method == ("size_factors",)
            assert is_own or ".".join(name).startswith(SHARED), (path, name)


def test_lower_layers_load_no_optional_package_and_only_by_from_imports():
    """The cache of compiled kernels follows `from gpunorm... import` to find their sources."""
    found = []
    for path, tree in modules():
        if height(path.parts[0]) <= height("simulation") and "dask" not in path.parts:
            plain = imported(node for node in tree.body if isinstance(node, ast.Import))
            found += [(path, name) for name in plain if name.startswith("gpunorm")]
            found += [(path, n) for n in imported(tree.body) if n.split(".")[0] in OPTIONAL]
    assert found == []
