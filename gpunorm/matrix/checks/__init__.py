"""The checks of input: that a matrix is whole, holds counts, and that these are of cells."""
