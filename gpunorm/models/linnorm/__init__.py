"""Linnorm: a power law for each cell, fitted to stable genes."""

from gpunorm.models.linnorm.normalize import LinnormFit, linnorm

__all__ = ["LinnormFit", "linnorm"]
