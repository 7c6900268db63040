"""Functions on AnnData: each reads the counts from `X` or a layer, and writes its results."""

from gpunorm.pp.deviant_genes import highly_deviant_genes
from gpunorm.pp.dropins import (
    highly_variable_genes,
    log1p,
    normalize_pearson_residuals,
    normalize_pearson_residuals_pca,
    normalize_total,
    pca,
    regress_out,
    scale,
)
from gpunorm.pp.embeddings import embed, glm_pca, residual_pca
from gpunorm.pp.log_components import log_pca
from gpunorm.pp.projecting import project
from gpunorm.pp.scaling import normalize, size_factors

__all__ = [
    "embed",
    "glm_pca",
    "highly_deviant_genes",
    "highly_variable_genes",
    "log1p",
    "log_pca",
    "normalize",
    "normalize_pearson_residuals",
    "normalize_pearson_residuals_pca",
    "normalize_total",
    "pca",
    "project",
    "regress_out",
    "residual_pca",
    "scale",
    "size_factors",
]
