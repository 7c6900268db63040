"""Gamma regression on spike-ins (Ding et al. 2015)."""

from gpunorm.models.grm.fit import GrmFit, grm

__all__ = ["GrmFit", "grm"]
