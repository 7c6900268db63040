"""Counts in a Dask array. Imported only once one is met."""

from gpunorm.counts.dask.blocks import checked_with_known_shape
from gpunorm.counts.dask.source import DaskSource

__all__ = ["DaskSource", "checked_with_known_shape"]
