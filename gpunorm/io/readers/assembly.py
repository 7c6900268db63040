"""What every reader returns, and how its parts are put together."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from anndata.utils import make_index_unique

from gpunorm.base.errors import InputError
from gpunorm.io.readers.headings import CELL_FACT, GENE_FACT

#: The values of a dense table that are held at a time.
BLOCK_ENTRIES = 1 << 22
#: The arguments of `assemble`.
Parts: TypeAlias = tuple[Any, pd.DataFrame, pd.DataFrame, list[str]]


@dataclass(frozen=True)
class Reading:
    adata: AnnData
    #: For the user: how the file was understood, and what was left out or renamed.
    notes: list[str]


def assemble(X: Any, obs: pd.DataFrame, var: pd.DataFrame, notes: list[str]) -> Reading:
    """Repeated names get a suffix, and a column `original_name` keeps them as they were."""
    notes = list(notes)
    for table, noun in (obs, "cell"), (var, "gene"):
        if len(table) == 0:
            raise InputError(f"The file holds no {noun}s.")
        table.index = table.index.astype(str).rename(None)
        if n_repeated := table.index.duplicated().sum():
            table["original_name"] = table.index
            table.index = make_index_unique(table.index)
            notes.append(f"{n_repeated:,} repeated {noun} names got a suffix")
    X = sp.csr_matrix(X)
    X.data = compact(X.data)
    X.sum_duplicates()
    return Reading(AnnData(X, obs=obs, var=var), notes)


def annotations(table: pd.DataFrame, names: pd.Series) -> pd.DataFrame:
    """Columns of text by these names. Numbers become numbers, unless they are ids."""
    result = pd.DataFrame(index=pd.Index(names.to_numpy()))
    # In an h5ad file, a slash would start a group.
    headings = pd.Index([heading.replace("/", "_") or "id" for heading in table], dtype=object)
    for heading, (_, column) in zip(make_index_unique(headings), table.items(), strict=True):
        is_measure = GENE_FACT.fullmatch(heading) or CELL_FACT.fullmatch(heading)
        numbers = pd.to_numeric(column, errors="coerce") if is_measure else column
        result[heading] = (column if numbers.isna().any() else numbers).to_numpy()
    return result


def compact(values: np.ndarray) -> np.ndarray:
    """As float32, which scanpy's readers give and GPUs take, unless that would round a value."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32, copy=False)
    return single if (single == values).all() else values.astype(np.float64, copy=False)


def sparse_rows(blocks: Iterable[np.ndarray]) -> sp.csr_matrix:
    """Dense blocks of rows, stacked, of which only one is held at a time."""
    parts = []
    for block in blocks:
        parts.append(sp.csr_matrix(block, dtype=np.float64))
        parts[-1].data = compact(parts[-1].data)
    return sp.vstack(parts, format="csr")


def hdf5_values(dataset: Any) -> np.ndarray:
    """A dataset's values, with text as strings."""
    return dataset.asstr("utf-8")[()] if dataset.dtype.kind in "SO" else dataset[()]
