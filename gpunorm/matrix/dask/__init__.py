"""Counts in a Dask array. Imported only once one is met."""

from gpunorm.matrix.dask.blocks import checked_with_known_shape
from gpunorm.matrix.dask.source import DaskSource

__all__ = ["DaskSource", "checked_with_known_shape"]
