"""Counts in h5ad and zarr files, streamed within a memory budget."""

from gpunorm.matrix.disk.elements import is_on_disk
from gpunorm.matrix.disk.source import DiskSource

__all__ = ["DiskSource", "is_on_disk"]
