"""The size factors of bulk RNA-seq: robust averages of a cell's ratios to a reference."""
