"""The PCA of the variable genes' residuals, with what it takes to place new cells."""

from dataclasses import replace

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels
from gpunorm.embeddings.fit import PCAFit, Projection, Sizes
from gpunorm.embeddings.sctransform.fit import SampleModels
from gpunorm.embeddings.sctransform.residuals import Residuals
from gpunorm.matrix import Counts
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.subset import restricted_view
from gpunorm.stats.pca.components import components_of
from gpunorm.stats.regression import Regressors, regressed, regressed_apart, with_average


class SctransformPCA(PCAFit):
    """The fit of `gpunorm.pp.sctransform`, as `load_fit` returns it.

    Its batches are the samples or, with one sample, the labels that were regressed out.
    """

    kind = "sctransform"


def fit_pca(
    counts: Counts,
    samples: Labels,
    models: SampleModels,
    variable: np.ndarray,
    n_comps: int | None,
    regressors: Regressors | None,
    rng: np.random.Generator,
) -> SctransformPCA:
    """The PCA of those `variable` genes that every sample keeps."""
    genes = np.sort(variable[~np.isnan(models.theta[:, variable]).any(axis=0)])
    if not len(genes):
        raise InputError(
            f"None of the {len(variable):,} variable genes is detected in 5 cells of every sample "
            "of `batch`. Drop the smallest samples, or raise `n_top_genes`."
        )
    values, apart = models.residuals(counts, samples.codes).taking(genes), len(samples.names) > 1
    values = restricted_view(values, genes)
    design = regressors or Regressors.none(counts.n_cells)
    design = _within(samples, design) if apart else design
    if regressors is not None:
        values = (regressed_apart if apart else regressed)(values, design.values, design.groups)
    found = components_of(values, n_comps, rng)

    n_cells = np.bincount(design.groups.codes)
    sample_of_batch = np.arange(len(n_cells)) * apart
    tables = 1 / models.theta[:, genes], models.intercept[:, genes], models.centres[:, genes]
    averaged = (with_average(table[sample_of_batch], n_cells) for table in (*tables, models.floors))
    dispersions, intercept, centres, floors = averaged
    with np.errstate(divide="ignore"):
        residuals = Residuals.of(1 / dispersions, intercept, floors, models.clip)
    residuals = replace(residuals, columns=columns_of(genes, counts.n_genes), centres=centres)
    model = Projection.of(counts, Sizes(models.gene_shares), found, transform=residuals)
    return SctransformPCA.of(found, genes, model.regressed_as(values, design, apart))


def _within(samples: Labels, design: Regressors) -> Regressors:
    """The design with the samples as its groups, and its former groups as indicators."""
    codes, labels = design.groups.codes, design.groups.names
    values = np.column_stack([design.values, codes[:, None] == np.arange(1, len(labels))])
    names = [*design.names, *(f"{design.grouping}={label}" for label in labels[1:])]
    return Regressors(values, names, samples, None)
