"""Functions with scanpy 1.12's arguments, keys and in-place behaviour."""
