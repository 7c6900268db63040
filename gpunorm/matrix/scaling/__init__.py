"""What all size factors share, library sizes, and dividing counts by the factors."""
