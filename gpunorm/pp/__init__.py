"""Functions on AnnData: each reads the counts from `X` or a layer, and writes its results."""

from gpunorm.pp._embed import embed, glm_pca, log_pca, residual_pca, sctransform
from gpunorm.pp._genes import highly_deviant_genes, model_gene_variance
from gpunorm.pp._integrate import integrate
from gpunorm.pp._normalize import normalize, size_factors
from gpunorm.pp._project import project
from gpunorm.pp._pseudobulk import pseudobulk
from gpunorm.pp._qc import call_cells, find_doublets, find_outliers, qc
from gpunorm.pp._to_gpu import to_gpu, to_host
from gpunorm.pp.dropins.highly_variable_genes import highly_variable_genes
from gpunorm.pp.dropins.normalize import (
    log1p,
    normalize_pearson_residuals,
    normalize_pearson_residuals_pca,
    normalize_total,
)
from gpunorm.pp.dropins.qc_metrics import calculate_qc_metrics, filter_cells, filter_genes
from gpunorm.pp.dropins.scale_and_pca import pca, regress_out, scale

__all__ = [
    "calculate_qc_metrics",
    "call_cells",
    "embed",
    "filter_cells",
    "filter_genes",
    "find_doublets",
    "find_outliers",
    "glm_pca",
    "highly_deviant_genes",
    "highly_variable_genes",
    "integrate",
    "log1p",
    "log_pca",
    "model_gene_variance",
    "normalize",
    "normalize_pearson_residuals",
    "normalize_pearson_residuals_pca",
    "normalize_total",
    "pca",
    "project",
    "pseudobulk",
    "qc",
    "regress_out",
    "residual_pca",
    "scale",
    "sctransform",
    "size_factors",
    "to_gpu",
    "to_host",
]
