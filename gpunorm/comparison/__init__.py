"""Scores the methods on a user's data."""

from gpunorm.comparison.table import Comparison, compare

__all__ = ["Comparison", "compare"]
