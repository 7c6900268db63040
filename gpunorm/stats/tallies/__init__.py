"""What quality control adds up for each cell and gene, of any values, in one pass."""

from gpunorm.stats.tallies.request import Request
from gpunorm.stats.tallies.tally import Tallies, tally

__all__ = ["Request", "Tallies", "tally"]
