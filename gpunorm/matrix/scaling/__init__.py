"""Transforms that multiply each cell by a number, and take logarithms."""
