"""Clusters to pool within: a rough and fast kind, and the paper's."""

from gpunorm.factors.clustering.ranks.clusters import rank_clusters
from gpunorm.factors.clustering.rough import rough_clusters

__all__ = ["rank_clusters", "rough_clusters"]
