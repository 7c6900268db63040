"""SCnorm: factors for groups of genes whose counts grow alike with depth."""
