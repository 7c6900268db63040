"""Leading eigenvectors, and the conventions that all embeddings share."""

from gpunorm.stats.conventions import as_n_comps, with_fixed_signs
from gpunorm.stats.eigen import leading_by_passes, leading_of_matrix

__all__ = ["as_n_comps", "leading_by_passes", "leading_of_matrix", "with_fixed_signs"]
