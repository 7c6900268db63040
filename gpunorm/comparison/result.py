"""The table that `compare` returns, and what it carries for the plots."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Score:
    title: str
    meaning: str
    decimals: int = 3


SCORES = {
    "mixing": Score(
        "Depth mixing",
        "A random half of the cells are thinned to a quarter of their counts, and all are embedded "
        "together. This is twice the share of neighbours from the other half: 1 if depth is gone, "
        "and 0 if it decides everything.",
        2,
    ),
    "kappa": Score(
        "Kappa",
        "Cohen's kappa between the labels and a vote of the nearest neighbours, averaged over "
        "random splits into training and test cells. Higher is better.",
    ),
    "kappa_sd": Score(
        "Kappa's spread",
        "Its standard deviation over the splits. Differences well within it mean little.",
    ),
    "silhouette": Score(
        "Silhouette",
        "How much nearer a cell is to its own label than to the next, from -1 to 1. Higher is "
        "better.",
    ),
    "depth_correlation": Score(
        "Depth correlation",
        "The largest absolute correlation of one of the first three components with the log of "
        "the library size. It misses depth that acts within each type, and is high wherever the "
        "types differ in size, so prefer the mixing.",
    ),
    "zeros_correlation": Score("Zeros correlation", "The same, with a cell's share of zeros."),
    "neighbour_overlap": Score(
        "Neighbour overlap",
        "The share of a cell's nearest neighbours on which two random halves of the genes agree, "
        "each normalized alone, after one is thinned to unrelated depths. Higher is better.",
    ),
    "factor_noise": Score(
        "Factor noise",
        "The standard deviation of the log2 ratio of size factors from two random halves of "
        "every count. Lower is better, but factors that ignore depth also have little noise.",
    ),
    "factor_error": Score(
        "Factor error",
        "The standard deviation of log2(size factor / true factor). Lower is better.",
    ),
    "offset_misfit": Score(
        "Offset misfit",
        "Within the largest label, the share of genes whose counts still follow the library size "
        "when the size factors are the offsets of a count model. Lower is better.",
    ),
    "offset_gain": Score(
        "Offset gain",
        "How much larger that share is when the two swap roles. Above 0, the factors describe "
        "these cells better than their library sizes do.",
    ),
    "de_up": Score(
        "Genes up",
        "Genes that are higher in the first of two labels, by Welch's t-test on the log values at "
        "a false discovery rate of 5%.",
        0,
    ),
    "de_down": Score("Genes down", "Those that are lower.", 0),
    "de_overlap": Score(
        "Gene overlap",
        "Of the genes that this method or another finds, the share that both find in the same "
        "direction, averaged over the other methods.",
    ),
    "seconds": Score(
        "Seconds", "The method's own time, after a first use and without the scoring.", 2
    ),
}


@dataclass(frozen=True, eq=False)
class Details:
    """What the table of `compare` carries for the plots."""

    #: Of the whole input.
    shape: tuple[int, int]
    #: Its cells without counts, which are never compared.
    n_empty: int
    #: The compared cells: `library_size`, `zero_share`, and `label` and `true_factor` if given.
    cells: pd.DataFrame
    #: The number of genes that are embedded.
    n_embedded: int
    #: By method: cells x components.
    components: dict[str, np.ndarray]
    #: Cells x the methods that have them.
    size_factors: pd.DataFrame
    #: The two labels of the test, if there was one.
    groups: tuple[str, str] | None
    #: Tested genes x methods: 1 where higher in the first group, -1 where lower, and otherwise 0.
    de_calls: pd.DataFrame
    #: Methods x methods.
    de_overlaps: pd.DataFrame
    #: The names of the rows.
    methods: tuple[str, ...]
    #: For the rows that ran `method="auto"`: the method that it chose, and why.
    choices: dict[str, str] | None = None

    @property
    def scope(self) -> str:
        """Which cells were compared, in words."""
        n_cells, n_compared = self.shape[0], len(self.cells)
        if n_compared < n_cells - self.n_empty:
            text = f"A random sample of {n_compared:,} of the {n_cells:,} cells was compared."
        else:
            text = f"All {n_compared:,} cells{' with counts' * bool(self.n_empty)} were compared."
        return text + f" Empty cells were left out: {self.n_empty:,}." * bool(self.n_empty)


class Comparison(pd.DataFrame):
    """A DataFrame whose `details` outlast sorting and the choice of rows or columns."""

    # Not in `attrs`, which pandas copies at every step and tries to write to Parquet.
    _metadata: ClassVar[list[str]] = ["details"]
    details: Details

    @property
    def _constructor(self) -> type["Comparison"]:
        return Comparison
