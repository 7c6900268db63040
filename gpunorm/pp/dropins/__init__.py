"""Functions with scanpy 1.12's arguments, keys and in-place behaviour."""

from gpunorm.pp.dropins.components import pca
from gpunorm.pp.dropins.filters import filter_cells, filter_genes
from gpunorm.pp.dropins.quality import calculate_qc_metrics
from gpunorm.pp.dropins.residuals import (
    normalize_pearson_residuals,
    normalize_pearson_residuals_pca,
)
from gpunorm.pp.dropins.scaling import log1p, normalize_total
from gpunorm.pp.dropins.standardizing import regress_out, scale
from gpunorm.pp.dropins.variable_genes import highly_variable_genes

__all__ = [
    "calculate_qc_metrics",
    "filter_cells",
    "filter_genes",
    "highly_variable_genes",
    "log1p",
    "normalize_pearson_residuals",
    "normalize_pearson_residuals_pca",
    "normalize_total",
    "pca",
    "regress_out",
    "scale",
]
