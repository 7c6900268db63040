"""Many samples as one matrix: finding them, matching their genes, and joining them."""
