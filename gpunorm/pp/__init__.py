"""Functions on AnnData: each reads the counts from `X` or a layer, and writes its results."""

from gpunorm.pp._embed import embed as embed
from gpunorm.pp._embed import glm_pca as glm_pca
from gpunorm.pp._embed import integrate as integrate
from gpunorm.pp._embed import log_pca as log_pca
from gpunorm.pp._embed import residual_pca as residual_pca
from gpunorm.pp._embed import sctransform as sctransform
from gpunorm.pp._genes import highly_deviant_genes as highly_deviant_genes
from gpunorm.pp._genes import model_gene_variance as model_gene_variance
from gpunorm.pp._normalize import normalize as normalize
from gpunorm.pp._normalize import size_factors as size_factors
from gpunorm.pp._project import project as project
from gpunorm.pp._pseudobulk import pseudobulk as pseudobulk
from gpunorm.pp._qc import call_cells as call_cells
from gpunorm.pp._qc import find_doublets as find_doublets
from gpunorm.pp._qc import find_outliers as find_outliers
from gpunorm.pp._qc import qc as qc
from gpunorm.pp._to_gpu import to_gpu as to_gpu
from gpunorm.pp._to_gpu import to_host as to_host
from gpunorm.pp.dropins.highly_variable_genes import highly_variable_genes as highly_variable_genes
from gpunorm.pp.dropins.normalize import log1p as log1p
from gpunorm.pp.dropins.normalize import normalize_pearson_residuals as normalize_pearson_residuals
from gpunorm.pp.dropins.normalize import (
    normalize_pearson_residuals_pca as normalize_pearson_residuals_pca,
)
from gpunorm.pp.dropins.normalize import normalize_total as normalize_total
from gpunorm.pp.dropins.qc_metrics import calculate_qc_metrics as calculate_qc_metrics
from gpunorm.pp.dropins.qc_metrics import filter_cells as filter_cells
from gpunorm.pp.dropins.qc_metrics import filter_genes as filter_genes
from gpunorm.pp.dropins.scale_and_pca import pca as pca
from gpunorm.pp.dropins.scale_and_pca import regress_out as regress_out
from gpunorm.pp.dropins.scale_and_pca import scale as scale

__all__ = sorted(name for name, each in globals().items() if callable(each))
