"""Clusters to pool within: a rough and fast kind, and the paper's."""
