"""What a method returns, and the conventions of size factors: their mean, genes and empty cells.

A fit holds plain arrays, whose types say where each goes in an AnnData:

@dataclass(frozen=True)
class Example(FactorFit):
    slope: InObs          # obs["<method>_slope"]; obsm if it has two dimensions
    stable: InVar         # var["<method>_stable"]; varm if it has two dimensions
    degree: InUns[int]    # uns["gpunorm"]["fits"]["<method>"]["degree"]
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_type_hints

import numpy as np

from gpunorm.base.errors import InputError, warn
from gpunorm.base.options import as_cell_values, as_gene_indices, as_gene_mask, require_positive
from gpunorm.matrix import Counts, View
from gpunorm.matrix.checks.droplets import describe_empty_droplets
from gpunorm.matrix.counts import NO_GENE_LEFT

Value = TypeVar("Value")
#: A host array with an entry or a row for every cell.
InObs: TypeAlias = Annotated[np.ndarray, "obs"]
#: A host array with an entry or a row for every column of the counts, spike-ins included.
InVar: TypeAlias = Annotated[np.ndarray, "var"]
#: A number, a string, a host array, or a dictionary of such.
InUns: TypeAlias = Annotated[Value, "uns"]
# Among fewer cells, or over a narrower spread of log totals, composition can outweigh depth.
FEWEST_CELLS_FOR_TREND, LEAST_SPREAD_FOR_TREND = 20, 0.2


class Fit:
    def stored_in(self, place: str) -> dict[str, Any]:
        """The fields that are marked for "obs", "var" or "uns", unless they are None."""
        return {
            name: getattr(self, name)
            for name, hint in get_type_hints(type(self), include_extras=True).items()
            if any(place in getattr(each, "__metadata__", ()) for each in (hint, *get_args(hint)))
            and getattr(self, name) is not None
        }

    def factor_columns(self) -> dict[str, Any]:
        """The columns of `obs` that all methods with size factors share."""
        return {}

    def chosen_options(self) -> dict[str, Any]:
        """The options that the method chose itself, where the user left them open."""
        return {}

    def notes(self) -> dict[str, str]:
        """The method's reasons for those choices, which are recorded beside them."""
        return {}


@dataclass(frozen=True)
class FactorFit(Fit):
    """The result of a method that divides each cell by one factor."""

    size_factors: np.ndarray

    def factor_columns(self) -> dict[str, Any]:
        return {"size_factors": self.size_factors}


@dataclass(frozen=True)
class ValueFit(Fit):
    """The result of a method with a transform of its own. Such a method takes the option `log`."""

    normalized: View


@dataclass(frozen=True)
class FactorAndValueFit(FactorFit, ValueFit):
    """The result of a method with both. Among its fields, the size factors follow the values."""


def in_genes(counts: Counts, genes: Any) -> Counts:
    """The counts, restricted to the genes that the option `genes` selects."""
    return counts if genes is None else counts.restricted_to(as_gene_mask(genes, counts.n_genes))


def chosen_genes(counts: Counts, genes: Any) -> np.ndarray:
    """The column numbers of the chosen genes in the caller's order, without spike-ins."""
    chosen = np.arange(counts.n_genes) if genes is None else as_gene_indices(genes, counts.n_genes)
    if not counts.genes[chosen].any():
        raise InputError(NO_GENE_LEFT)
    return chosen[counts.genes[chosen]]


def cell_sizes(counts: Counts, size_factors: Any) -> np.ndarray:
    """The given size factors, or else the totals."""
    if size_factors is None:
        return counts.totals
    sizes = as_cell_values(size_factors, counts.n_cells, "size_factors")
    require_positive(sizes, counts.totals > 0, "size_factors")
    return sizes


def cells_with_counts(counts: Counts, *, get_factors: bool = True) -> np.ndarray:
    """The cells that are normalized. Warns of the others, and of empty droplets."""
    require_any_counts(counts)
    if description := describe_empty_droplets(counts):
        warn(description)
    cells = np.flatnonzero(counts.totals > 0)
    if n_empty := counts.n_cells - cells.size:
        warn(
            f"{n_empty:,} of {counts.n_cells:,} cells are empty, with no counts{_where(counts)}. "
            f"They get {'a size factor of 0, and ' * get_factors}normalized values of 0."
        )
    return cells


def require_any_counts(counts: Counts) -> None:
    if not counts.totals.any():
        raise InputError(f"No cell has any counts{_where(counts)}.")


def _where(counts: Counts) -> str:
    return "" if counts.genes.all() else " in the genes used"


def centred(factors: np.ndarray) -> np.ndarray:
    """The factors, scaled so that the positive ones average 1."""
    positive = factors[factors > 0]
    if positive.size == 0:
        raise InputError(
            "No size factor is positive, because most genes are absent from most pools. Raise "
            "`min_mean`, or leave `positive=True`."
        )
    return factors / positive.mean()


def warn_if_depth_is_left(
    factors: np.ndarray, totals: np.ndarray, method: str, place: str = ""
) -> None:
    """Warns if factors miss most of the depth, since shallow cells' non-zeros are all near 1."""
    has_counts = totals > 0
    depths = np.log(totals[has_counts])
    if len(depths) < FEWEST_CELLS_FOR_TREND or depths.std() < LEAST_SPREAD_FOR_TREND:
        return
    left = 1 - np.polyfit(depths, np.log(factors[has_counts]), 1)[0]
    if left > 0.5:
        warn(
            f"The method {method!r} leaves {min(left, 1):.0%} of the differences in log depth "
            f"between the cells{place}. It does so where most non-zero counts are small, since it "
            'skips zeros. method="pooled" is made for such counts.'
        )
