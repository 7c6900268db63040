"""One number a cell: library sizes, pooling and its clustering, ratios and spike-ins."""
