"""A rough, fast clustering, good enough to pool within."""

from gpunorm.factors.clustering.rough import rough_clusters

__all__ = ["rough_clusters"]
