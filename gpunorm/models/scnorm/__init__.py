"""SCnorm: factors for groups of genes whose counts grow alike with depth."""

from gpunorm.models.scnorm.normalize import ScnormFit, scnorm

__all__ = ["ScnormFit", "scnorm"]
