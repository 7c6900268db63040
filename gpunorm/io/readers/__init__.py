"""Reads counts from the files that people have: one format a module."""

from gpunorm.io.readers.formats import format_of, read_with_notes
from gpunorm.io.readers.reading import read

__all__ = ["format_of", "read", "read_with_notes"]
