"""Counts in h5ad and zarr files, streamed within a memory budget."""
