"""Chooses among the feature types and genomes of a Cell Ranger matrix."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed
from gpunorm.io.readers.assembly import Reading, assemble

GENE_EXPRESSION = "Gene Expression"
ALL = "all"

FeatureTypes: TypeAlias = str | Sequence[str]


def assemble_chosen(
    X: Any,
    obs: pd.DataFrame,
    var: pd.DataFrame,
    notes: list[str],
    genome: str | None,
    feature_types: FeatureTypes,
) -> Reading:
    """`var` has the column `feature_types`, and `genome` where that is known."""
    kept = _of_types(var["feature_types"], feature_types)
    left_out = var["feature_types"][~kept].value_counts()
    notes = [*notes, *(f"left out {n:,} {kind} features" for kind, n in left_out.items())]
    if "genome" in var:
        # Antibodies and guides belong to no genome, or to a placeholder.
        is_gene = (var["feature_types"] == GENE_EXPRESSION).to_numpy() & (var["genome"] != "")
        present = list(var["genome"][kept & is_gene].unique())
        chosen = choose_genomes(present, genome)
        kept = kept & (~is_gene | var["genome"].isin(chosen)).to_numpy()
        if len(present) > 1:
            notes.append(f"genome {', '.join(chosen)}")
    elif genome not in (None, ALL):
        raise InputError(f"The genome {genome!r} was asked for, but the files name no genomes.")
    if not kept.all():
        X, var = X.tocsr()[:, kept], var[kept].copy()
    return assemble(X, obs, var, notes)


def choose_genomes(present: Collection[str], genome: str | None) -> list[str]:
    if genome is None and len(present) > 1:
        raise InputError(
            f"There are several genomes: {listed(present)}. Choose one, or {ALL!r}, with genome= "
            "(--genome on the command line)."
        )
    if genome is None or genome == ALL:
        return list(present)
    if genome not in present:
        raise InputError(f"There is no genome {genome!r}. The genomes are: {listed(present)}.")
    return [genome]


def join_genomes(parts: Sequence[tuple[Any, pd.DataFrame, pd.DataFrame]]) -> tuple[Any, ...]:
    """One (X, obs, var) from those that Cell Ranger 1 and 2 keep for each genome."""
    if len(parts) == 1:
        return parts[0]
    matrices, cells, genes = zip(*parts, strict=True)
    if not all(obs.index.equals(cells[0].index) for obs in cells):
        raise InputError("The genomes have different cells, so they cannot be joined. Choose one.")
    return sp.hstack(matrices, format="csr"), cells[0], pd.concat(genes)


def _of_types(types: pd.Series, wanted: FeatureTypes) -> np.ndarray:
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if wanted == [ALL]:
        return np.ones(len(types), bool)
    present = list(types.unique())
    if (missing := [kind for kind in wanted if kind not in present]) or not wanted:
        raise InputError(
            f"There are no features of the type {listed(missing)}, only of {listed(present)}. "
            f"Choose among those, or {ALL!r}, with feature_types= (--feature-types on the command "
            "line)."
        )
    return types.isin(wanted).to_numpy()
