"""From barcodes to good cells: cell calling, outliers and doublets."""
