"""Places new cells in a reference's embedding, and carries labels over to them."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import as_count, as_labels, as_number
from gpunorm.device import DeviceLike
from gpunorm.embeddings.fit import NewCells, StoredFit, label_text
from gpunorm.embeddings.integration import combined
from gpunorm.embeddings.mapping import map_cells
from gpunorm.embeddings.store import load_fit, name_of_fit, score_checksums, stored_key
from gpunorm.io.gene_names import places_among
from gpunorm.matrix import Counts
from gpunorm.matrix.checks.droplets import refuse_empty_droplets
from gpunorm.pp._embed import batch_columns, column_names
from gpunorm.pp.by_type import counts_to_embed
from gpunorm.pp.options import batch_or_samples, cell_option, gene_names, holds_batches, loaded
from gpunorm.pp.raw import takes_counts
from gpunorm.pp.reading import Layer
from gpunorm.pp.writing import check_embedding_key, options_in, record, remove_key, write_scores
from gpunorm.stats.fit import cell_sizes
from gpunorm.stats.moments import as_batches

LEAST_SHARED = 0.5
UNKNOWN = "unknown"
USUAL_KEYS = {"glm_pca": "X_glmpca", "integrate": "X_integrated"}


@takes_counts
def project(
    query: AnnData,
    reference: Any,
    *,
    key: str | None = None,
    labels: str | None = None,
    n_neighbors: int = 15,
    max_novelty: float | None = 0.5,
    size_factors: Any = None,
    batch: Any = None,
    key_added: str | None = None,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Place new cells in a reference's embedding, label them, and find those that it lacks.

    Writes the scores to the query's `obsm`, under the reference's key. Genes are matched by their
    ids or names. One that the query lacks is left out, and is not taken for a zero. A cell's place
    depends on its own counts alone, so differences between protocols stay; but in `"X_integrated"`
    each batch of the query is corrected.

    Labels allow for the query's protocol under any embedding. `obs["novelty"]` runs from 0 to 1,
    and is above a half where a cell and its like have genes that no cells of the reference explain.
    It is NaN for an empty cell, and under a fit from version 0.3.0.

    Parameters
    ----------
    query
        Holds raw counts, of at least half of the genes that the embedding uses.
    reference
        An AnnData that gpunorm has embedded, or the result of `gpunorm.load_fit` for one. Its
        counts are not needed.
    key
        The embedding's key in the reference's `obsm`. By default `"X_pca"`, or else the only one.
    labels
        A column of the reference's `obs`. Each cell gets the commonest label of its neighbours in
        `obs["predicted_<labels>"]`, and their share in `obs["predicted_<labels>_confidence"]`.
        A novel cell gets `"unknown"`, with a confidence of 0.
    n_neighbors
        The number of reference cells that vote.
    max_novelty
        Cells of a higher novelty are unknown. With 1, none are. None leaves out the novelty too,
        which saves most of the time if only plain scores are wanted.
    size_factors
        For a fit that had size factors: a column of `obs` or one number a cell, on the reference's
        scale. By default they are estimated from each cell's counts, as learnt from the reference.
    batch
        A column of `obs`, a list of them, or one label a cell, for a query whose samples differ in
        protocol. By default the columns that the fit used, if the query has them; or the samples of
        a study that `gpunorm.read` joined; `False` for none. In plain scores, a new batch is taken
        to be the fitted ones' average.
    key_added
        Write to this key of `obsm` instead.

    Examples
    --------
    >>> reference, query = adata[:150].copy(), adata[150:].copy()
    >>> gn.pp.embed(reference)
    >>> gn.pp.project(query, reference, labels="label")  # obs["predicted_label"], obs["novelty"]
    """
    parameters = options_in(locals())
    check_embedding_key(key_added)
    fit, key = _fit_of(reference, key)
    model, n_neighbors = fit.model, as_count(n_neighbors, "n_neighbors")
    limit = np.inf if max_novelty is None else as_number(max_novelty, "max_novelty")
    known = None if labels is None else _labels_of(reference, labels)
    if size_factors is not None and not model.with_size_factors:
        raise InputError("The reference was fitted without `size_factors`, so leave them out.")
    counts = counts_to_embed(query, layer, device, None, model.feature_type)
    refuse_empty_droplets(counts)
    fitted_genes = _matched(query, counts, fit)
    counts = counts.restricted_to(fitted_genes >= 0)

    if size_factors is None:
        assert model.sizes is not None
        sizes = model.sizes.estimated(counts, fitted_genes)
    else:
        sizes = cell_sizes(counts, cell_option(query, size_factors, "size_factors"))
    is_named = batch is not None or fit.batch_column in query.obs
    batch, named = _batches_of(query, fit, batch)
    codes = model.batch_codes(named if is_named else None, query.n_obs)
    columns = np.where(fitted_genes >= 0, model.columns[fitted_genes], -1).astype(np.int32)
    covariates = _covariates_named(query, names) if (names := model.covariates) else None
    cells = NewCells(counts, sizes, fitted_genes, columns, codes, covariates)

    batches = as_batches(named, query.n_obs).codes
    voters, with_novelty = None if known is None else known.codes, max_novelty is not None
    mapped = map_cells(fit, cells, batches, voters, n_neighbors, with_novelty)

    _write_projected(query, key_added or key, mapped.scores, fit)
    _write_novelty(query, mapped.novelty if with_novelty else None)
    if known is not None:
        is_novel = mapped.novelty > limit
        query.obs[f"predicted_{labels}"] = _named(mapped.labels, known.dtype, is_novel)
        query.obs[f"predicted_{labels}_confidence"] = np.where(is_novel, 0, mapped.confidence)
    parameters |= {"key": key, "batch": batch}
    shared = {"n_genes": int((model.columns >= 0).sum()), "n_shared": int((columns >= 0).sum())}
    record(query, "project", parameters | shared, kind=fit.kind)


def _batches_of(query: AnnData, fit: StoredFit, batch: Any) -> tuple[Any, Any]:
    """What to record of the query's batches, and a label for each cell or None."""
    if batch is None and fit.model.batch_names is not None and fit.batch_column in query.obs:
        batch = fit.batch_column
    elif batch is None:
        further = () if fit.further_batch_columns is None else fit.further_batch_columns.tolist()
        batch = [n for n in (fit.batch_column, *further) if holds_batches(query, n)] or None
    batch = batch_or_samples(query, batch)
    names = [] if batch is None else column_names(query, batch)
    if len(names) > 1:
        return ", ".join(names), combined(batch_columns(query, names)).codes
    batch = names[0] if names else batch
    return batch, cell_option(query, batch, "batch")


def check_reference(reference: Any, key: str | None, labels: str | None) -> None:
    """Raises what `project` would, for a caller that has yet to read the query."""
    _fit_of(reference, key)
    if labels is not None:
        _labels_of(reference, labels)


def _fit_of(reference: Any, key: str | None) -> tuple[StoredFit, str]:
    """The fit, and its key in `obsm`."""
    if isinstance(reference, AnnData):
        key = stored_key(reference, key)
        return load_fit(reference, key=key), key
    if not isinstance(reference, StoredFit):
        raise InputError(
            f"`reference` must be an AnnData or a fit, not {type(reference).__name__}."
        )
    if reference.gene_names is None:
        raise InputError(
            "The fit was made from a matrix, so it has no gene names. Use `.transform`."
        )
    return reference, key or USUAL_KEYS.get(reference.kind, "X_pca")


def _write_projected(query: AnnData, key: str, scores: np.ndarray, fit: Any) -> None:
    """The query's own fit goes with its scores, unless it is the one that gave the new ones.

    The scores are noted as this fit's, so that the cells can be joined to the reference.
    """
    name, checksums = name_of_fit(fit.loadings), score_checksums(scores)
    own = query.uns.get("gpunorm", {}).get("models", {}).get(key, {})
    if name_of_fit(own.get("loadings", ())) == name:
        query.obsm[key] = scores
    else:
        write_scores(query, key, scores)
    notes = query.uns.get("gpunorm", {})
    # Each query has an entry of its own, since `anndata.concat` merges no arrays.
    projected = dict(notes.get("projected", {}))
    projected[name] = {**projected.get(name, {}), f"{checksums.sum():x}": checksums}
    query.uns["gpunorm"] = {**notes, "projected": projected}


def _write_novelty(query: AnnData, novelty: np.ndarray | None) -> None:
    """Without a new one, that of an earlier projection goes with its scores."""
    earlier = query.uns.get("gpunorm", {}).get("project", {}).get("params", {})
    if "max_novelty" in earlier:
        remove_key(query, "obs/novelty")
    elif novelty is not None and "novelty" in query.obs:
        warn('obs["novelty"] is a result of `project`, so the column of that name is replaced.')
    if novelty is not None:
        query.obs["novelty"] = novelty


def _labels_of(reference: Any, labels: Any) -> pd.Categorical:
    if not isinstance(reference, AnnData) or not isinstance(labels, str):
        raise InputError("`labels` must name a column of obs, in a reference that is an AnnData.")
    known = pd.Categorical(cell_option(reference, labels, "labels"))
    if (known.codes < 0).all():
        raise InputError(f"No cell of the reference has a label in obs[{labels!r}].")
    return known


def _named(codes: np.ndarray, kind: pd.CategoricalDtype, is_novel: np.ndarray) -> pd.Categorical:
    """Labels of the reference's own type. Where that is not text, a novel cell's is missing."""
    names = list(kind.categories)
    if not all(isinstance(name, str) for name in names):
        codes = np.where(is_novel, -1, codes)
    elif is_novel.any():
        names += [UNKNOWN] * (UNKNOWN not in names)
        codes = np.where(is_novel, names.index(UNKNOWN), codes)
        kind = pd.CategoricalDtype(names, kind.ordered)
    return pd.Categorical.from_codes(codes, dtype=kind)


def _matched(query: AnnData, counts: Counts, fit: StoredFit) -> np.ndarray:
    """For each of the query's genes, its column in the fit; or -1 if either leaves it out."""
    others = {"gene_ids": fit.gene_ids, "gene_symbols": fit.gene_symbols}
    others = {column: each for column, each in others.items() if each is not None}
    fitted = pd.DataFrame(others, fit.gene_names)
    places, used = places_among(loaded(query.var), fitted), fit.model.columns >= 0
    places = np.where(counts.genes & fit.model.genes_in_totals[places], places, -1)
    if (n_shared := used[places[places >= 0]].sum()) < LEAST_SHARED * used.sum():
        raise InputError(
            f"The query has only {n_shared:,} of the {used.sum():,} genes that the reference's "
            f"embedding uses. Its genes are named like {listed(gene_names(query), 3)}, and the "
            f"reference's like {listed(np.asarray(fit.gene_names).tolist(), 3)}. Name them alike, "
            "or embed the reference on the genes that both have."
        )
    return places


def _covariates_named(query: AnnData, names: list[str]) -> pd.DataFrame:
    """The columns that `covariate_table` gave these names in the reference."""
    columns, present = {}, list(map(str, query.obs.columns))
    for name in names:
        # A column's name may itself hold a "=", and so may a label.
        sources = [each for each in present if f"{name}=".startswith(f"{each}=")]
        source = max(sources, key=len, default=name.rpartition("=")[0] or name)
        label = None if source == name else name[len(source) + 1 :]
        if source not in query.obs:
            raise InputError(
                f"The reference was fitted with obs[{source!r}], so the query needs it too."
            )
        column = cell_option(query, source, "covariates")
        if label is not None:
            labels = as_labels(column, query.n_obs, f"obs[{source!r}]")
            is_label = [label in (str(each), label_text(each)) for each in labels.names]
            columns[name] = np.array(is_label)[labels.codes]
        elif pd.api.types.is_numeric_dtype(column):
            columns[name] = column.to_numpy(float, na_value=np.nan)
        else:
            raise InputError(f"obs[{source!r}] must hold numbers, as it did in the reference.")
    return pd.DataFrame(columns, range(query.n_obs))
