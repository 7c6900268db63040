"""All that gpunorm takes from anndata beyond its documented interface.

tests/base/test_anndata_internals.py fails when a release of anndata changes one of these.
"""

from contextlib import suppress
from functools import cache, partial
from typing import Any


def viewed(adata: Any) -> Any:
    """The AnnData that a view looks into, or else the given one. Reading a view would copy it."""
    return adata._adata_ref if adata.is_view else adata


def replace_contents(adata: Any, other: Any) -> None:
    """Makes `adata` hold what `other` does, and detaches it from any backing file."""
    import anndata

    anndata.AnnData.__init__(adata, other)


def admit_as_matrix(*classes: type) -> None:
    """Lets an AnnData hold these in place of a matrix, as it does one that is on disk."""
    import anndata.abc

    for each in classes:
        anndata.abc.CSRDataset.register(each)


@cache
def as_csr_dataset(kind: type) -> type:
    """A subclass that anndata slices and writes as a CSR matrix on disk, through its `group`."""
    from anndata._core.sparse_dataset import _CSRDataset
    from anndata._io.specs.registry import _REGISTRY

    subclass = type(kind.__name__, (kind, _CSRDataset), {"_should_cache_indptr": True})
    for key in [key for key in _REGISTRY.write if key[1] is _CSRDataset]:
        _REGISTRY.write[key[0], subclass, *key[2:]] = _REGISTRY.write[key]
    _REGISTRY.write_specs[subclass] = _REGISTRY.write_specs[_CSRDataset]
    return subclass


def share_with_copies(matrix: Any) -> None:
    """Gives a matrix on disk the `copy` that anndata 0.12 calls in `raw`. It is only ever read."""
    with suppress(AttributeError):  # a zarr array takes no attributes
        matrix.copy = getattr(matrix, "copy", lambda: matrix)


def is_lazy_table(table: Any) -> bool:
    """Whether this is the `obs` or `var` of a lazy AnnData, which is not a pandas table."""
    return hasattr(table, "true_index")


def remove_entry(table: Any, key: str) -> None:
    """Removes a column of a table, lazy or not, or an entry of a mapping."""
    del (table.ds if is_lazy_table(table) else table)[key]


def lazily_read_from(argument: Any) -> tuple[Any, ...] | None:
    """If a task's argument is anndata's reader of blocks: its file or matrix, and their name."""
    name = getattr(argument.func, "__name__", "") if isinstance(argument, partial) else ""
    return argument.args[:2] if name == "make_dask_chunk" else None
