"""Pooled size factors (Lun, Bach and Marioni 2016)."""

from gpunorm.factors.pooling.factors import pooled_size_factors
from gpunorm.factors.pooling.fitting import PooledFactors

__all__ = ["PooledFactors", "pooled_size_factors"]
