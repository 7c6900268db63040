"""Plots of quality control, the chosen genes, and the methods in a table of `gpunorm.compare`."""

from gpunorm.pl.genes import gene_deviance, gene_variance
from gpunorm.pl.methods import de_overlap, pca, scores, size_factors, tsne
from gpunorm.pl.pages import report
from gpunorm.pl.quality import qc

__all__ = ["de_overlap", "pca", "report", "scores", "size_factors", "tsne"]
__all__ += ["gene_deviance", "gene_variance", "qc"]
