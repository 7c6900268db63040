"""Reads counts from the files that people have: one format a module."""

from gpunorm.io.readers.formats import format_of, read, read_with_notes

__all__ = ["format_of", "read", "read_with_notes"]
