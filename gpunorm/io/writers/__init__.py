"""Writes an AnnData, or a changed copy of a file, a block at a time."""
