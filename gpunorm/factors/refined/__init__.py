"""Size factors with pooling's correction for composition, and about the precision of totals."""

from gpunorm.factors.refined.factors import refined_size_factors

__all__ = ["refined_size_factors"]
