"""Finds what a command has changed in an AnnData."""

from typing import Any

from anndata import AnnData

TABLES = ("obs", "var")
MAPPINGS = ("layers", "obsm", "varm", "obsp", "varp", "uns")


class Snapshot:
    def __init__(self, adata: AnnData) -> None:
        self._columns = {path: column.copy() for path, column in _columns(adata).items()}
        self._entries = entries(adata)

    def changed(self, adata: AnnData) -> dict[str, Any]:
        """The new or changed elements, by their paths in a file."""
        columns = {
            path: column.values
            for path, column in _columns(adata).items()
            if not column.equals(self._columns.get(path))
        }
        return columns | {
            path: value
            for path, value in entries(adata).items()
            if value is not self._entries.get(path)
        }

    def removed(self, adata: AnnData) -> list[str]:
        before = self._columns.keys() | self._entries.keys()
        return sorted(before - _columns(adata).keys() - entries(adata).keys())


def entries(adata: AnnData) -> dict[str, Any]:
    return {
        f"{mapping}/{name}": getattr(adata, mapping)[name]
        for mapping in MAPPINGS
        for name in getattr(adata, mapping)
        if name is not None  # anndata 0.13 lists X as a layer
    }


def _columns(adata: AnnData) -> dict[str, Any]:
    return {
        f"{table}/{name}": column
        for table in TABLES
        for name, column in getattr(adata, table).items()
    }
