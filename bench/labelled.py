"""The labelled samples and studies on which embeddings are scored."""

from collections.abc import Iterator

import anndata as ad
import numpy as np

import gpunorm as gn
from bench.grown import DATA

Named = Iterator[tuple[str, ad.AnnData]]

SAMPLES = {
    "3k PBMCs": "pbmc3k",
    "sorted PBMCs": "pbmc_facs",
    "pancreas, one donor": "pancreas_baron_donor1",
    "RNA mixtures": "mixology_rnamix_celseq2",
    "osmFISH": "osmfish_cortex",
    "worm neurons": "worm_neurons",
    "Xenium": "xenium_breast",
}
UNLABELLED = ["unassigned", "Excluded", "unknown", "?", "Ambiguous"]
#: What the three PBMC sets' own labels have in common, as patterns.
LINEAGES = {"myeloid": "mono|mnp|^dc", "NK": "^nk", "B": r"^b\b", "CD4": "cd4", "CD8": "cd8"}
#: The study of three chemistries has no labels. A cell gets the first whose genes exceed the count.
GATES = {
    "myeloid": (["LYZ", "S100A8"], 8),
    "B": (["MS4A1", "CD79A"], 2),
    "cytotoxic": (["NKG7", "GNLY", "CCL5"], 5),
    "T": (["CD3E", "CD3D", "IL7R"], 1),
}
#: The three PBMC sets, and the lineages that each loses for the study with missing types.
DROPPED = {"pbmc3k": ["myeloid", "NK"], "pbmc4k_with_soup": ["CD8", "NK"], "citeseq_bremsc": ["B"]}
CELLS_PER_SAMPLE, CELLS_PER_BLOOD_SET, CELLS_PER_STUDY = 3000, 1500, 10_000


def samples() -> Named:
    for title, name in SAMPLES.items():
        yield title, tidy(read(name))


def studies() -> Named:
    """Their batches come from different protocols, and share their types."""
    study = gn.read(DATA / "pbmc_study")
    study = study[study.X.getnnz(axis=1) >= 200, study.var["measured_in_all"]].copy()
    passed = [totals(study[:, genes].X) > least for genes, least in GATES.values()]
    study.obs["label"] = np.select(passed, list(GATES), "unknown")
    study.obs["batch"] = study.obs["sample"]
    yield "three chemistries", tidy(study)
    yield "three PBMC sets", blood_sets()
    yield "pancreas, two protocols", tidy(read("pancreas_baron_segerstolpe"), CELLS_PER_STUDY)


def uneven_studies() -> Named:
    """Their batches lack types, which tempts a method to overcorrect."""
    blood = blood_sets()
    kept = [label not in DROPPED[batch] for label, batch in blood.obs[["label", "batch"]].values]
    yield "types missing", tidy(blood[kept], CELLS_PER_STUDY)
    sorted_cells = read("pbmc_facs")
    sorted_cells.obs["batch"] = sorted_cells.obs["lineage"]
    yield "one lineage a batch", tidy(sorted_cells)


def with_distinct_types() -> Named:
    sorted_cells = read("pbmc_facs")
    sorted_cells.obs["label"] = sorted_cells.obs["lineage"]
    yield "sorted PBMCs, by lineage", tidy(sorted_cells)
    yield "pancreas, one donor", tidy(read("pancreas_baron_donor1"))


def blood_sets() -> ad.AnnData:
    sets = {}
    for name in DROPPED:
        labels = (adata := read(name)).obs["label"].astype(str).str.lower()
        found = [labels.str.contains(pattern).to_numpy(bool) for pattern in LINEAGES.values()]
        adata.obs["label"] = np.select(found, list(LINEAGES), "unknown")
        sets[name] = tidy(adata, CELLS_PER_BLOOD_SET)
    return tidy(ad.concat(sets, label="batch", index_unique="_"), CELLS_PER_STUDY)


def read(name: str) -> ad.AnnData:
    return ad.read_h5ad(DATA / f"{name}.h5ad")


def tidy(adata: ad.AnnData, most_cells: int = CELLS_PER_SAMPLE) -> ad.AnnData:
    """Some of the labelled cells and their own genes, with no columns but `label` and `batch`."""
    genes = ~adata.var_names.duplicated()
    if "feature_types" in adata.var:
        genes &= adata.var["feature_types"].to_numpy() == "Gene Expression"
    if "spike_in" in adata.var:
        genes &= ~adata.var["spike_in"].to_numpy()
    adata, labels = adata[:, genes], adata.obs["label"]
    cells = np.flatnonzero((totals(adata.X) > 20) & labels.notna() & ~labels.isin(UNLABELLED))
    adata = adata[np.sort(np.random.default_rng(0).permutation(cells)[:most_cells])]
    adata = adata[:, adata.X.getnnz(axis=0) >= 3]
    obs = adata.obs.filter(["label", "batch"]).astype(str).astype("category")
    return ad.AnnData(adata.X.tocsr().astype(np.float32), obs, adata.var[[]])


def totals(X) -> np.ndarray:
    return np.asarray(X.sum(axis=1), float).ravel()
