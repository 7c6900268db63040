"""Functions with scanpy's arguments, keys and in-place behaviour."""
