"""Ties the results that later steps take unasked to the cells that they were made for.

`anndata.concat` keeps a sample's columns and drops `uns`, so the evidence is itself a column,
`"<result>_stamp"`, which names a set of cells. It lasts through subsets, renaming and files, and
joined samples have several. Its last digit is a bit of the result's value, so that a column which
someone has written anew is known as theirs.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpunorm.base.errors import warn

FACTORS, GENES = "size_factors", "highly_variable"
#: Stamped factors keep this share of their bits through any rounding, and others about half.
LEAST_AGREEING = 0.95


def own_factors(adata: Any) -> str | None:
    """The column of size factors to take unasked, if these cells have one."""
    if FACTORS not in adata.obs:
        return None
    factors, (sets, bits) = _values(adata.obs, FACTORS), _read_stamps(adata.obs, FACTORS)
    if not sets:
        is_foreign = "size_factor_status" in adata.obs and _average_one_in_parts(factors)
    else:
        is_stamped = (bits == _bits(factors)).sum() > LEAST_AGREEING * (bits >= 0).sum()
        is_foreign = len(sets) > 1 and is_stamped
    if is_foreign:
        warn(
            f'obs["{FACTORS}"] was made for each of the joined samples alone, so the totals are '
            "used. Run gpunorm.pp.size_factors on all cells."
        )
    return None if is_foreign else FACTORS


def own_genes_column(adata: Any) -> str | None:
    """The column of chosen genes to take unasked, if these cells have one."""
    if GENES not in adata.var:
        return None
    sets, bits = _read_stamps(adata.var, GENES)
    is_stamped = sets and np.array_equal(bits == 1, _values(adata.var, GENES) == 1)
    if not is_stamped or _read_stamps(adata.obs, GENES)[0] == sets - {None}:
        return GENES
    warn(f'var["{GENES}"] was made for other cells, such as one joined sample, and is not used.')
    return None


def stamp_factors(adata: Any, totals: np.ndarray) -> None:
    """Notes that the size factors were made for the cells with these totals."""
    _stamp(adata.obs, FACTORS, [_name_of(totals)], _bits(_values(adata.obs, FACTORS)))


def stamp_samples(obs: pd.DataFrame, lengths: Sequence[int]) -> None:
    """Notes that size factors are each sample's own, unless they were made for all together."""
    sets = _read_stamps(obs, FACTORS)[0]
    if FACTORS in obs and len(lengths) > 1 and len(sets) != 1:
        numbers = np.arange(len(lengths))
        codes = np.repeat(2 * numbers, lengths) + _bits(_values(obs, FACTORS))
        _stamp(obs, FACTORS, [f"sample{n}" for n in numbers], codes)


def stamp_genes(adata: Any, totals: np.ndarray) -> None:
    """Notes that the marked genes were chosen for the cells with these totals."""
    _stamp(adata.var, GENES, names := [_name_of(totals)], _values(adata.var, GENES).astype(int))
    _stamp(adata.obs, GENES, names, np.ones(len(totals), np.int8))


def _stamp(table: Any, result: str, sets: list[str], codes: np.ndarray) -> None:
    stamps = [f"{name}-{bit}" for name in sets for bit in (0, 1)]
    table[f"{result}_stamp"] = pd.Categorical.from_codes(codes, stamps)


def _read_stamps(table: Any, result: str) -> tuple[set[str | None], np.ndarray]:
    """The sets of cells that are named, and each row's bit. A missing stamp gives None and -1."""
    if f"{result}_stamp" not in table:
        return set(), np.empty(0)
    codes, stamps = pd.factorize(_column(table, f"{result}_stamp"))
    sets = {str(each)[:-2] for each in stamps} | ({None} if (codes < 0).any() else set())
    return sets, np.array([*(str(each).endswith("1") for each in stamps), -1])[codes]


def _name_of(totals: np.ndarray) -> str:
    return f"{zlib.crc32(totals.astype(np.float32).tobytes()):08x}"


def _bits(factors: np.ndarray) -> np.ndarray:
    """One bit of a hash of each number's first three digits."""
    leading = factors.astype(np.float32).view(np.uint32) >> 14
    return (leading * np.uint32(0x9E3779B1) >> 31).astype(np.int8)


def _average_one_in_parts(factors: np.ndarray) -> bool:
    """Earlier versions left no stamp, but their factors average exactly 1 in each joined sample."""
    excess = np.cumsum(factors[(factors > 0) & (np.abs(factors - 1) > 1e-6)] - 1)
    return bool(np.count_nonzero(np.abs(excess) < 1e-8) > 1)


def _column(table: Any, name: str) -> pd.Series:
    return (table if isinstance(table, pd.DataFrame) else table[[name]].to_memory())[name]


def _values(table: Any, name: str) -> np.ndarray:
    return pd.to_numeric(_column(table, name), errors="coerce").to_numpy(float, na_value=np.nan)
