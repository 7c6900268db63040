"""What a row holds, as bits. kernels/counts.cu has the same values."""

NEGATIVE = 1
FRACTIONAL = 2
GENE_OUT_OF_RANGE = 4
MAYBE_DUPLICATE = 8
HAS_ONE = 16
