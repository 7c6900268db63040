"""BASiCS with spike-ins (Vallejos, Marioni and Richardson 2015)."""

from gpunorm.models.basics.fit import basics
from gpunorm.models.basics.result import BasicsFit

__all__ = ["BasicsFit", "basics"]
