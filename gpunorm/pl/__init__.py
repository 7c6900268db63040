"""Plots of the chosen genes, and of the methods that are left in a table of `gpunorm.compare`."""

from gpunorm.pl.genes import gene_deviance, gene_variance
from gpunorm.pl.methods import de_overlap, pca, scores, size_factors, tsne
from gpunorm.pl.pages import report

__all__ = [
    "de_overlap",
    "gene_deviance",
    "gene_variance",
    "pca",
    "report",
    "scores",
    "size_factors",
    "tsne",
]
