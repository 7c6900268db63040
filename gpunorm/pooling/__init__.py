"""Pooled size factors (Lun, Bach and Marioni 2016)."""

from gpunorm.pooling.factors import pooled_size_factors
from gpunorm.pooling.fitting import PooledFactors

__all__ = ["PooledFactors", "pooled_size_factors"]
