"""Counts in a Dask array. Imported only once one is met."""
