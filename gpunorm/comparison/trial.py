"""Puts one method after another to the same tests."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import ConvergenceError, GpunormWarning, InputError
from gpunorm.comparison import scores
from gpunorm.comparison.candidates import Candidate, Counted, Outcome
from gpunorm.comparison.expression import Contrast
from gpunorm.comparison.halves import GeneHalves, gene_halves
from gpunorm.comparison.offsets import OneType, largest_type
from gpunorm.comparison.sample import copy_of_cells
from gpunorm.comparison.thinning import TwoDepths, two_depths
from gpunorm.device import Device
from gpunorm.matrix.resampling import split_counts
from gpunorm.matrix.validation import check_signs
from gpunorm.pp.reading import counts_of

FAILURES = (InputError, ConvergenceError, MemoryError)


@dataclass
class Findings:
    row: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    components: np.ndarray | None = None
    size_factors: np.ndarray | None = None
    de_calls: np.ndarray | None = None
    choice: str | None = None


@dataclass(frozen=True)
class Trial:
    whole: Counted
    #: The mask of the genes that are not spike-ins.
    own: np.ndarray
    #: As in `Details`.
    cells: pd.DataFrame
    contrast: Contrast | None
    n_comps: int
    seed: int
    device: Device

    def of(self, candidate: Candidate) -> Findings:
        found = Findings()
        # First, so that the timed run finds its kernels compiled.
        with _optional(found, "neighbour overlap"):
            halves = self.gene_halves
            first, second = (
                candidate.run(half, self.n_comps, self.device).components[halves.scored]
                for half in (halves.as_measured, halves.thinned)
            )
            found.row["neighbour_overlap"] = scores.neighbour_overlap(first, second)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", GpunormWarning)
                outcome = candidate.run(self.whole, self.n_comps, self.device)
        except FAILURES as error:
            return Findings({"reason": _in_words(error)})
        found.notes[:0] = dict.fromkeys(str(each.message) for each in caught)
        found.choice = outcome.choice
        self._score_components(outcome, found)
        with _optional(found, "mixing", "thinned cells"):
            depths = self.two_depths
            components = candidate.run(depths.counted, self.n_comps, self.device).components
            found.row["mixing"] = scores.mixing(
                components[depths.scored], depths.shallow[depths.scored]
            )
        if outcome.size_factors is not None:
            self._score_factors(candidate.as_in(outcome), outcome.size_factors, found)
        if self.contrast is not None and outcome.values is not None:
            found.de_calls = calls = self.contrast.calls(outcome.values)
            found.row |= {"de_up": (calls > 0).sum(), "de_down": (calls < 0).sum()}
        return found

    def _score_components(self, outcome: Outcome, found: Findings) -> None:
        found.components = components = outcome.components
        depths, zeros = np.log(self.cells["library_size"]), self.cells["zero_share"]
        found.row |= {
            "depth_correlation": scores.leading_correlation(components, depths.to_numpy()),
            "zeros_correlation": scores.leading_correlation(components, zeros.to_numpy()),
            "seconds": outcome.seconds,
        }
        if "label" in self.cells:
            labels = self.cells["label"].cat.codes.to_numpy()
            found.row |= scores.label_scores(components, labels, self.seed)

    def _score_factors(self, candidate: Candidate, factors: np.ndarray, found: Findings) -> None:
        found.size_factors = factors
        if "true_factor" in self.cells:
            truth = self.cells["true_factor"].to_numpy()
            found.row["factor_error"] = scores.log_ratio_spread(factors, truth)
        if "label" in self.cells:
            found.row |= self.one_type.scores(factors)
        with _optional(found, "factor noise"):
            halves = (candidate.size_factors(half, self.device) for half in self.count_halves)
            found.row["factor_noise"] = scores.log_ratio_spread(*halves)

    @cached_property
    def gene_halves(self) -> GeneHalves:
        return gene_halves(self.whole, self.own, np.random.default_rng(self.seed))

    @cached_property
    def two_depths(self) -> TwoDepths:
        return two_depths(self.whole, self.own, np.random.default_rng(self.seed))

    @cached_property
    def one_type(self) -> OneType:
        return largest_type(self.whole.adata.X, self.own, self.cells, self.seed)

    @cached_property
    def count_halves(self) -> list[AnnData]:
        adata = self.whole.adata
        halves = split_counts(counts_of(adata, None, self.device, check=check_signs), self.seed)
        return [copy_of_cells(adata, half, np.arange(adata.n_obs)) for half in halves]


@contextmanager
def _optional(found: Findings, score: str, part: str = "half of the data") -> Iterator[None]:
    """A method may suit the data but not half of it, and its warnings there would mislead."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except FAILURES as error:
        found.notes.append(f"No {score}, since it failed on {part}: {_in_words(error)}")


def _in_words(error: Exception) -> str:
    return f"Out of memory. {error}".strip() if isinstance(error, MemoryError) else str(error)
