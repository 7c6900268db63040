"""Joins the samples' tables of cells and of genes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from gpunorm.io.study.genes import Matching
from gpunorm.io.study.samples import SAMPLE, Sample

#: The column of `var` that is True for the genes that every sample measured.
MEASURED = "measured_in_all"


def joined_obs(
    samples: Sequence[Sample], tables: Sequence[pd.DataFrame], notes: list[str]
) -> pd.DataFrame:
    codes = np.repeat(np.arange(len(samples)), [len(table) for table in tables])
    names = [sample.name for sample in samples]
    own = {
        heading: _joined([table.get(heading) for table in tables], list(map(len, tables)))
        for heading in dict.fromkeys(heading for table in tables for heading in table)
    }
    ours = {SAMPLE: pd.Series(pd.Categorical.from_codes(codes, names))}
    for heading in dict.fromkeys(heading for sample in samples for heading in sample.facts):
        facts = storable(pd.Series([sample.facts.get(heading) for sample in samples], dtype=object))
        ours[heading] = facts.take(codes).reset_index(drop=True)
    cells = pd.Index(np.concatenate([table.index.astype(str) for table in tables]), object)
    if not cells.is_unique:
        ours.setdefault("original_name", pd.Series(cells, dtype=object))
        renamed = [f"{cell}_{names[code]}" for cell, code in zip(cells, codes, strict=True)]
        cells = make_index_unique(pd.Index(renamed, object))
        notes.append("some cells have the same name, so every cell's name got its sample's")
    for heading in [heading for heading in own if heading in ours]:
        column = own.pop(heading)
        if not column.astype(object).equals(ours[heading].astype(object)):
            new = f"{heading}_in_file"
            while new in own or new in ours:
                new += "_"
            own[new] = column
            notes.append(f"the files' own column {heading!r} is kept as {new!r}")
    return pd.DataFrame(ours | own).set_axis(cells)


def _joined(parts: list[pd.Series | None], lengths: list[int]) -> pd.Series:
    """A sample without the column gets missing values."""
    if all(part is not None and part.dtype == getattr(parts[0], "dtype", None) for part in parts):
        column = pd.concat(parts, ignore_index=True)
        return storable(column) if column.dtype == object else column
    values = [
        np.full(length, None) if part is None else part.to_numpy(object)
        for part, length in zip(parts, lengths, strict=True)
    ]
    return storable(pd.Series(np.concatenate(values), dtype=object))


def storable(column: pd.Series) -> pd.Series:
    """Objects in a type that a file can hold, with their missing values."""
    kind, is_whole = pd.api.types.infer_dtype(column.dropna()), column.notna().all()
    if kind == "boolean":
        return column.astype(bool if is_whole else "boolean")
    if kind == "integer":
        return column.astype("int64" if is_whole else "Int64")
    if kind in ("floating", "mixed-integer-float"):
        return pd.to_numeric(column.where(column.notna(), np.nan))
    return column.map(str, na_action="ignore").astype(object).astype("category")


def measured_genes(tables: Sequence[pd.DataFrame], matching: Matching) -> np.ndarray:
    """Genes x samples. An input that was itself joined may have measured only some of its own."""
    measured = np.zeros((len(matching.names), len(tables)), bool)
    for sample, (table, columns) in enumerate(zip(tables, matching.columns, strict=True)):
        measured[columns, sample] = table[MEASURED].to_numpy(bool) if MEASURED in table else True
    return measured


def joined_var(
    tables: Sequence[pd.DataFrame], matching: Matching, in_all: np.ndarray, notes: list[str]
) -> pd.DataFrame:
    """Keeps the columns on which the samples agree, unlike each one's own statistics."""
    names = pd.Index(matching.names, object)
    distinct = {id(table): (table, at) for table, at in zip(tables, matching.columns, strict=True)}
    var = pd.DataFrame(index=pd.RangeIndex(len(names)))
    headings = dict.fromkeys(heading for table in tables for heading in table)
    differing = []
    for heading in (each for each in headings if each not in ("original_name", MEASURED)):
        values, agree = _merged(heading, list(distinct.values()), len(names))
        if heading == "spike_in":
            var[heading] = values == True  # noqa: E712
        elif agree or heading.startswith(("feature_", "gene_ids", "genome")):
            var[heading] = storable(pd.Series(values, dtype=object))
        else:
            differing.append(heading)
    if differing:
        notes.append(f"left out of var, since the samples differ in them: {', '.join(differing)}")
    if matching.by_id and matching.ids != matching.names:
        var["gene_ids"] = pd.Series([each or "" for each in matching.ids], dtype=object)
    # Scaling by spike-ins must not take one that a sample lacks for a zero.
    spike_ins = np.asarray(var.get("spike_in", names.str.match(r"(.+_)?ERCC[-._]\d{5}")), bool)
    if (spike_ins & ~in_all).any():
        var["spike_in"] = spike_ins & in_all
    if not names.is_unique:
        var["original_name"], names = names, make_index_unique(names)
    return var.assign(**{MEASURED: in_all}).set_axis(names)


def _merged(
    heading: str, tables: list[tuple[pd.DataFrame, np.ndarray]], n_genes: int
) -> tuple[Any, bool]:
    """Each gene's first value, and whether all others equal it."""
    values, is_set, agree = np.full(n_genes, None), np.zeros(n_genes, bool), True
    for table, columns in tables:
        if heading in table:
            given = table[heading].notna().to_numpy()
            own, at = table[heading].to_numpy(object)[given], columns[given]
            values[at[~is_set[at]]] = own[~is_set[at]]
            is_set[at] = True
            agree = agree and bool((values[at] == own).all())
    return values, agree
