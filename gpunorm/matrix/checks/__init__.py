"""The checks of input, one a file, in the order in which they run.

- `structure`: the offsets and indices of a sparse matrix are sound.
- `counts`: its values are finite and not negative, and have not been normalized, logged or scaled.
- `droplets`: its barcodes are cells, and not mostly empty droplets.
"""
