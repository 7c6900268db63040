"""`obs` and `var`, which in a lazy AnnData are not pandas."""

from typing import Any

import pandas as pd


def names_of(table: Any) -> pd.Index:
    """A lazy table whose index is not loaded has numbers as its `index`."""
    if isinstance(table, pd.DataFrame):
        return table.index
    names = table.true_index
    return names.rename(None) if names.name == "_index" else names


def in_memory(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else table.to_memory()


def is_lazy_table(table: Any) -> bool:
    return hasattr(table, "true_index")
