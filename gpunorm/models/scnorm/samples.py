"""The form in which the quantile regressions take their points."""

from dataclasses import dataclass

import numpy as np

from gpunorm.device import Array, Device

#: A fit that has not settled after this many exchanges is given up. Most take under 30.
MOST_EXCHANGES = 2000
#: An edge descends if its slope, over the sum of its points' speeds, is below minus this.
FLAT = 1e-12


@dataclass(frozen=True)
class Samples:
    """A sample is runs, by ascending x. A run is the distinct values at one x, ascending.

    The cost of a fit then follows the number of cells, however many genes are pooled.
    """

    device: Device
    #: Where each sample's runs start, and the last one's end. On the host.
    offsets: np.ndarray
    #: For each run.
    x: Array
    #: Where each run's values start, and the last one's end. No run is empty.
    runs: Array  # int64
    values: Array
    #: The number of points before each value, and in all.
    ranks: Array  # int64
