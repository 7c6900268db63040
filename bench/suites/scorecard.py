"""The default embedding, integration and mapping on labelled cells, beside scanpy and harmonypy.

docs/performance.md explains the measures. All methods give 30 components, and 15 neighbours vote.
"""

import warnings
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse
from sklearn.neighbors import KNeighborsClassifier

import gpunorm as gn
from bench import labelled
from bench.grown import DATA
from bench.labelled import totals
from tests.embeddings.measures import N_NEIGHBOURS, mixing, neighbours
from tests.matrices import thinned

N_GENES, N_COMPS = 2000, 30
# Types of fewer cells are not scored, and those below this share are rare.
FEWEST_CELLS, RARE_SHARE = 10, 0.025
PLANTED_CELLS, PLANTED_GENES, PLANTED_COUNTS = 30, 10, 3
# A type whose cells are nearly all of one batch says nothing about mixing.
LEAST_IDEAL_MIXING = 0.05
# Each of the largest types with enough cells is left out of a reference of this share of the cells.
MOST_ABSENT_TYPES, FEWEST_ABSENT_CELLS, REFERENCE_SHARE = 5, 60, 0.7


def run():
    if not DATA.is_dir():
        print(f"It needs the data sets in {DATA}, or under GPUNORM_SHARED.")
        return
    warnings.simplefilter("ignore")
    studies = list(labelled.studies())
    for title, measure, data_sets in [
        ("One sample", of_sample, labelled.samples()),
        ("Integration", of_study, [*studies, *labelled.uneven_studies()]),
        ("Mapping", of_mapping, studies),
        ("Absent types", of_absent_types, labelled.with_distinct_types()),
    ]:
        scores = table(measure, data_sets)
        print(title, scores.round(3).to_string(), means(scores).round(3), "", sep="\n\n")


def table(measure, data_sets):
    rows = {(name, way): row for name, adata in data_sets for way, row in measure(adata).items()}
    return pd.DataFrame(rows).T.rename_axis(["data", "method"])


def means(scores):
    return scores.groupby(level="method", sort=False).mean()


# The methods. Each leaves its input as it is, and gives the cells' scores.


def embed(adata):
    gn.pp.embed(adata := adata.copy(), device="cpu")
    return adata.obsm["X_pca"]


def scanpy(adata, scaled=False, batch=None):
    adata = ad.AnnData(adata.X.astype(np.float32), adata.obs.copy())
    sc.pp.normalize_total(adata, target_sum=1e4 if scaled else None)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(N_GENES, adata.n_vars), batch_key=batch)
    adata = adata[:, adata.var["highly_variable"]].copy()
    if scaled:
        sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, min(N_COMPS, adata.n_vars - 1))
    return adata.obsm["X_pca"]


def integrate(adata):
    gn.pp.integrate(adata := adata.copy(), "batch", device="cpu")
    return adata.obsm["X_integrated"]


def then_harmonypy(embedding, adata):
    import harmonypy

    return harmonypy.run_harmony(embedding(adata), adata.obs, "batch", verbose=False).Z_corr


EMBEDDINGS = {"embed": embed, "scanpy": scanpy, "scanpy, scaled": partial(scanpy, scaled=True)}
INTEGRATIONS = {
    "integrate": integrate,
    "embed, harmonypy": partial(then_harmonypy, embed),
    "scanpy, harmonypy": partial(then_harmonypy, partial(scanpy, batch="batch")),
    "scaled, harmonypy": partial(then_harmonypy, partial(scanpy, scaled=True, batch="batch")),
}


# One sample.


def of_sample(adata, plant=True):
    labels = labels_of(adata)
    shares = pd.Series(labels).value_counts(normalize=True)
    mixed, shallow = at_two_depths(adata)
    # The planted markers are as strong as real ones only in droplets of ordinary depth.
    is_ordinary = 1000 < np.median(totals(adata.X)) < 5000 and adata.n_vars > 5000
    rows = {}
    for name, method in EMBEDDINGS.items():
        recall = recalls(labels, voted(method(adata), labels))
        rows[name] = {
            "recall": recall.mean(),
            "rare": recall.filter(shares.index[shares < RARE_SHARE]).mean(),
            "planted": planted_recall(adata, method) if plant and is_ordinary else np.nan,
            "depth": mixing(method(mixed), shallow),
        }
    return rows


def at_two_depths(adata):
    """The cells with a random half thinned to a quarter of their counts, and that half's mask."""
    shallow = np.random.default_rng(1).random(adata.n_obs) < 0.5
    X = thinned(adata.X, np.where(shallow, 0.25, 1), 0)
    left = totals(X) > 0
    return ad.AnnData(X[left]), shallow[left]


def planted_recall(adata, method):
    """Of a few cells of the largest type, which are given genes of their own."""
    rng, labels = np.random.default_rng(0), labels_of(adata)
    cells = np.flatnonzero(labels == pd.Series(labels).mode()[0])
    cells = rng.choice(cells, PLANTED_CELLS, replace=False)
    means = PLANTED_COUNTS * (depths := totals(adata.X)[cells]) / np.median(depths)
    markers = np.zeros((adata.n_obs, PLANTED_GENES), np.float32)
    markers[cells], labels[cells] = rng.poisson(means, (PLANTED_GENES, len(cells))).T, "planted"
    marked = ad.AnnData(scipy.sparse.hstack([adata.X, scipy.sparse.csr_matrix(markers)], "csr"))
    return recalls(labels, voted(method(marked), labels))["planted"]


# Several batches.


def of_study(adata):
    batches, labels = adata.obs["batch"].cat.codes.to_numpy(), labels_of(adata)
    return {name: across_batches(f(adata), batches, labels) for name, f in INTEGRATIONS.items()}


def across_batches(scores, batches, labels):
    near, mixings, transfers = neighbours(scores), [], []
    for cells in (labels == label for label in np.unique(labels)):
        ideal = 1 - np.sum((np.bincount(batches[cells]) / cells.sum()) ** 2)
        if ideal > LEAST_IDEAL_MIXING:
            mixings.append(min((batches[near[cells]] != batches[cells, None]).mean() / ideal, 1))
    for others in (batches != batch for batch in np.unique(batches)):
        if (cells := ~others & np.isin(labels, labels[others])).any():
            called = classified(scores[others], labels[others], scores[cells])
            transfers.append(recalls(labels[cells], called).mean())
    purities = pd.Series((labels[near] == labels[:, None]).mean(axis=1)).groupby(labels).mean()
    found = {"mixing": mixings, "transfer": transfers, "purity": purities}
    return {name: pd.Series(values, dtype=float).mean() for name, values in found.items()}


# Mapping.


def of_mapping(adata):
    """Each batch is labelled from the next. A cell that is called unknown counts as wrong."""
    names, rows = adata.obs["batch"].cat.categories, []
    methods = {
        "project": projected,
        "scanpy": mapped_by_scanpy,
        "scanpy, scaled": partial(mapped_by_scanpy, scaled=True),
    }
    for pair in zip(names, np.roll(names, 1), strict=True):
        reference, query = (adata[adata.obs["batch"] == name].copy() for name in pair)
        rows.append(
            [recalls(labels_of(query), f(reference, query)).mean() for f in methods.values()]
        )
    return {name: {"recall": x} for name, x in zip(methods, np.mean(rows, axis=0), strict=True)}


def of_absent_types(adata):
    """The shares of cells that are called unknown: of the absent type, and of the others."""
    labels, rows = labels_of(adata), []
    sizes = pd.Series(labels).value_counts()
    drawn = np.random.default_rng(0).random(adata.n_obs) < REFERENCE_SHARE
    for label in sizes.index[sizes >= FEWEST_ABSENT_CELLS][:MOST_ABSENT_TYPES]:
        known = drawn & (labels != label)
        unknown, is_new = projected(adata[known], adata[~known]) == "unknown", labels == label
        rows.append([unknown[is_new[~known]].mean(), unknown[~is_new[~known]].mean()])
    return {"project": dict(zip(("found", "false alarms"), np.mean(rows, axis=0), strict=True))}


def projected(reference, query):
    gn.pp.embed(reference := reference.copy(), device="cpu")
    gn.pp.project(query := query.copy(), reference, labels="label", device="cpu")
    return query.obs["predicted_label"].to_numpy(str)


def mapped_by_scanpy(reference, query, scaled=False):
    """The query's log values on the reference's components. Scaled, each gets its own z-scores."""
    both = reference.copy(), query.copy()
    for adata in both:
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(both[0], n_top_genes=min(N_GENES, reference.n_vars))
    known, new = (adata[:, both[0].var["highly_variable"]].X.toarray() for adata in both)
    if scaled:
        known, new = (sc.pp.scale(values, max_value=10) for values in (known, new))
    axes = sc.pp.pca(known, N_COMPS, return_info=True)[1].T
    return classified(known @ axes, labels_of(reference), new @ axes)


# Votes.


def labels_of(adata):
    return adata.obs["label"].to_numpy(object, copy=True)


def voted(scores, labels):
    """The commonest label among each cell's neighbours."""
    codes, names = pd.factorize(labels)
    return names[[np.bincount(row).argmax() for row in codes[neighbours(scores)]]]


def classified(known, labels, new):
    return KNeighborsClassifier(N_NEIGHBOURS).fit(known, labels).predict(new)


def recalls(truth, called):
    """The share of each type's cells that are called rightly."""
    hits = pd.Series(truth == called).groupby(truth)
    return hits.mean()[hits.size() >= FEWEST_CELLS]
