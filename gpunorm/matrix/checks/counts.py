"""Checks that a matrix holds counts, from one pass's totals and flags and a sample of its cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_matrix

from gpunorm.base.errors import NotCountsError
from gpunorm.base.settings import settings
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.checks.structure import refuse
from gpunorm.matrix.counts import Counts, sample_of_genes
from gpunorm.matrix.rows import (
    FRACTIONAL,
    GENE_OUT_OF_RANGE,
    HAS_ONE,
    MAYBE_DUPLICATE,
    N_TEMPORARIES,
    NEGATIVE,
    Rows,
    entries_of,
    tiles_of,
)

REMEDY = "Pass the raw counts"


@dataclass(frozen=True)
class Survey:
    """Each cell's total, and its flags, such as `NEGATIVE`, from one pass over the matrix."""

    totals: np.ndarray
    flags: np.ndarray
    #: The totals with antibodies and spike-ins, if `totals` leaves those out.
    full_totals: np.ndarray | None = None

    @cached_property
    def found(self) -> int:
        """The flags that any cell has."""
        return int(np.bitwise_or.reduce(self.flags))

    @property
    def may_have_duplicates(self) -> bool:
        return bool(self.found & MAYBE_DUPLICATE)


Check = Callable[[Counts, Survey], None]


def check_counts(counts: Counts, survey: Survey, *, marked_as_logs: bool = False) -> None:
    """Refuse values that are not finite, are negative, or look normalized.

    `marked_as_logs` is scanpy's note of a log, which stays when the counts are put back.
    """
    check_signs(counts, survey)
    if settings.assume_counts:
        return
    if evidence := _normalizing(counts, survey, marked_as_logs):
        raise NotCountsError(
            f"The matrix looks already {evidence}. {REMEDY} or, if these are counts after all, set "
            "gn.settings.assume_counts = True (--assume-counts on the command line)."
        )


def check_signs(counts: Counts, survey: Survey) -> None:
    check_finite(survey)
    if survey.found & NEGATIVE:
        negative = (survey.flags & NEGATIVE) != 0
        raise NotCountsError(
            f"The matrix has negative values {_where(negative)}, so it is scaled or otherwise "
            f"transformed. {REMEDY}."
        )


def check_finite(survey: Survey) -> None:
    not_finite = ~np.isfinite(survey.totals)
    if not_finite.any():
        kind = "NaN" if np.isnan(survey.totals[np.argmax(not_finite)]) else "infinite"
        raise NotCountsError(
            f"The matrix has {kind} values {_where(not_finite)}. {REMEDY}, with 0 where a gene "
            "was not seen."
        )


def check_structure(survey: Survey) -> None:
    if survey.found & GENE_OUT_OF_RANGE:
        damaged = (survey.flags & GENE_OUT_OF_RANGE) != 0
        refuse(f"column indices are out of range {_where(damaged)}")


def _where(cells: np.ndarray) -> str:
    return f"in {cells.sum():,} of {cells.size:,} cells (first in cell {np.argmax(cells)})"


def survey_of_genes(counts: Counts, of_all: Survey) -> Survey:
    """The survey without antibodies or spike-ins. Whole numbers mostly take no further pass."""
    flags = of_all.flags
    if of_all.found & (NEGATIVE | FRACTIONAL) or not _ones_are_in_genes(counts, flags):
        genes = counts.device.asarray(counts.genes)
        flags = counts.stack(lambda rows: _flags(rows, genes))
    return Survey(counts.totals, flags, of_all.totals)


def _ones_are_in_genes(counts: Counts, flags: np.ndarray) -> bool:
    """Whether the cells' 1s are in genes. An antibody's 1 must not vouch for scaled genes."""
    cells = np.flatnonzero((flags & HAS_ONE != 0) & (counts.totals > 0))
    if cells.size == 0:
        return True
    return bool((sample_of_genes(counts, cells, MOST_SAMPLED) == 1).getnnz(axis=1).all())


def _flags(rows: Rows, genes: np.ndarray) -> np.ndarray:
    device, xp = rows.device, rows.device.xp

    def of_tile(tile: slice) -> np.ndarray:
        entries, lengths = entries_of(rows[tile]), rows.ends[tile] - rows.starts[tile]
        values, ends = entries.values * genes[entries.genes], xp.cumsum(lengths)
        masked = Rows(device, rows.n_genes, values, entries.genes, ends - lengths, ends)
        return device.kernels(_cpu, _cuda).survey_rows(masked)[1]

    return xp.concatenate([of_tile(tile) for tile in tiles_of(rows, n_arrays=N_TEMPORARIES)])


# The signs that values were normalized, logged or scaled. Counts may be fractional.
# Each test looks for one sign, and returns what it has found, for the message, or None.

# The evidence is a sample of this many cells. With too few cells or genes, most tests say nothing.
MOST_SAMPLED, FEWEST_CELLS, FEWEST_GENES = 300, 10, 10

# Totals are equal where they span less than this share. Dropping rare genes moves them less.
EQUAL_TOTALS, NEARLY_EQUAL_TOTALS = 1e-3, 0.02
# Rounding moves the totals by up to this share. Sequenced cells differ severalfold.
EVEN_TOTALS = 0.3
# This many totals give a first guess at the quantiles of all.
N_SAMPLED_TOTALS = 1000

# A cell's smallest value is a unit if it repeats this often, and half as often as any other value.
# A few repeats can be chance, and so must show in a large share of the cells.
FEW_REPEATS, MANY_REPEATS = 3, 10
SHARE_WITH_FEW, SHARE_WITH_MANY = 0.3, 0.02
# Units differ where they span this ratio. Corrections for ambient RNA move them less.
LEAST_UNIT_RATIO = 1.25
# Fewer different units belong to whole samples, within which the values are still counts.
FEWEST_UNITS = 4
# A scaled and rounded count of 2 is at least this many times that of 1.
LEAST_STEP = 1.75

# Logs have one of these bases. log2(1 + counts per million) stays below the bound, as do the rest.
BASES, LARGEST_LOG = (np.e, 2.0, 10.0), 20
# Beyond the smallest values, logs of whole numbers lie too close together to prove anything.
N_SMALLEST = 100
# These are the relative errors of logs that were computed in float32, or stored as float16.
EXACT, HALF_PRECISION = 1e-5, 2.0**-10

# The variance of counts is at least their mean, and corrected counts keep most of that. Logs bring
# the top genes below the first share of it, and imputation brings most genes below the second.
N_TOP_GENES, LEAST_VARIANCE_OF_LOGS, LEAST_VARIANCE = 10, 0.5, 0.2
# Genes with moderate means show the noise of counting, and little else. Once scaled down, their
# variance is below this share of their mean, by so many standard errors.
MODERATE_MEANS, VARIANCE_WHEN_SCALED, STANDARD_ERRORS = (0.5, 2), 0.9, 4
# Without any abundant gene, the values are flags or made up, and no scaled counts.
LEAST_TOP_VALUE = 20

# For TPM, this many pairs of cells are compared, and this share of them must show a common ratio.
MOST_PAIRS, SHARE_OF_PAIRS = 50, 0.2
# Log ratios agree this closely in float32, after rounding to some decimals, and in rounded logs.
TOLERANCES = (4e-6, 2e-4, 2e-3, 1.5e-2)
# More genes share the ratio, by this many, than lie within so many tolerances on either side.
FEWEST_TIES, FLANK = 4, 10
# Counts themselves share ratios such as 2 or 3/2.
DENOMINATORS = np.arange(1, 7)
# Corrected counts crowd around whole numbers by more than this, from 0 (not at all) to 1 (wholly).
CROWDING = 0.25


def _normalizing(counts: Counts, survey: Survey, marked_as_logs: bool) -> str | None:
    fractional = bool(survey.found & FRACTIONAL)
    for totals in counts.totals, survey.full_totals:
        if totals is not None and (found := _equal_totals(totals, fractional)):
            return found
    has_counts = counts.totals > 0
    # Whole numbers that include a 1 are counts, which spares most matrices any further look.
    doubtful = has_counts & (survey.flags & (FRACTIONAL | HAS_ONE) != HAS_ONE)
    doubtful = has_counts if marked_as_logs else doubtful
    share = float(doubtful.sum() / max(int(has_counts.sum()), 1))
    if share >= SHARE_WITH_MANY:
        sample = sample_of_genes(counts, np.flatnonzero(doubtful), MOST_SAMPLED)
        if found := _in_sample(sample, share, fractional, marked_as_logs):
            return found
    if fractional or not _has_even_totals(counts.totals):
        return None
    return _scaled_and_rounded(sample_of_genes(counts, np.flatnonzero(has_counts), MOST_SAMPLED))


def _in_sample(sample: csr_matrix, share: float, fractional: bool, marked: bool) -> str | None:
    found = _own_units(sample, share) or _per_length(sample)
    if found or not (fractional or marked):
        return found
    if marked and fractional and sample.max() < LARGEST_LOG:
        return 'log-transformed: its values are small and fractional, and uns["log1p"] exists'
    found = _logs_of_counts(sample) or _logs_of_normalized(sample)
    return found or _too_little_noise(sample) or _unit_variances(sample)


def _equal_totals(totals: np.ndarray, fractional: bool) -> str | None:
    """Find cells scaled to one total. Whole numbers that hit it exactly are downsampled counts."""
    if spread_widely(totals, NEARLY_EQUAL_TOTALS):
        return None
    totals = totals[totals > 0]
    if totals.size < 2:
        return None
    low, middle, high = np.quantile(totals, [0.1, 0.5, 0.9])
    nearly = totals.size >= FEWEST_CELLS and high - low <= NEARLY_EQUAL_TOTALS * middle
    if fractional:
        is_usual = np.isclose(middle, [1, 1e2, 1e3, 1e4, 1e5, 1e6], NEARLY_EQUAL_TOTALS).any()
        found = np.ptp(totals) <= EQUAL_TOTALS * middle or (nearly and is_usual)
    else:
        found = nearly and high > low and abs(middle / 1e6 - 1) <= NEARLY_EQUAL_TOTALS
    return f"normalized: the cells all add up to about {middle:,.6g}" if found else None


def _has_even_totals(totals: np.ndarray) -> bool:
    """Whether totals are as even as after scaling and rounding, but also after downsampling."""
    if spread_widely(totals, EVEN_TOTALS):
        return False
    totals = totals[totals > 0]
    if totals.size < FEWEST_CELLS:
        return False
    low, middle, high = np.quantile(totals, [0.1, 0.5, 0.9])
    return bool(0 < high - low <= EVEN_TOTALS * middle)


def spread_widely(totals: np.ndarray, share: float) -> bool:
    """Tell quickly that totals differ as raw ones do, by counting around a sample's quantiles.

    True only if the 10% and 90% quantiles of the positive totals are further apart than this
    `share` of their median. Finding those would take many times as long.
    """
    sample = totals[:: len(totals) // N_SAMPLED_TOTALS + 1]
    if not (sample > 0).any():
        return False
    low, high = np.quantile(sample[sample > 0], [0.2, 0.8])
    n_positive = np.count_nonzero(totals > 0)
    n_beyond = n_positive - np.count_nonzero(totals > low), np.count_nonzero(totals >= high)
    return bool(high - low > share * high and min(n_beyond) > n_positive / 10 + 2)


def _own_units(sample: csr_matrix, share: float) -> str | None:
    """Find that the commonest count, 1, has been turned into another value in every cell.

    The sample stands for this `share` of the cells. The smallest value of the others is 1.
    """
    rows = np.split(sample.data, sample.indptr[1:-1])
    units, repeats = np.transpose([_unit(row) for row in rows])
    few, many = repeats >= FEW_REPEATS, repeats >= MANY_REPEATS
    if share * np.mean(few & (units != 1)) >= SHARE_WITH_FEW:
        units = units[few]
    elif share * np.mean(many & (units != 1)) >= SHARE_WITH_MANY:
        units = units[many]
    else:
        return None
    low, high = np.quantile(units, [0.02, 0.98])
    if share <= 1 - SHARE_WITH_MANY:
        low, high = min(low, 1), max(high, 1)
    if high < LEAST_UNIT_RATIO * low or len(np.unique(units)) < min(FEWEST_UNITS, len(units)):
        return None
    kind = "log-transformed or normalized" if sample.max() < LARGEST_LOG else "normalized"
    return (
        f"{kind}: a cell's smallest value repeats many times, as a count of 1 would, but runs from "
        f"{low:.3g} in some cells to {high:.3g} in others"
    )


def _unit(values: np.ndarray) -> tuple[float, int]:
    """A cell's smallest value, and its repeats if it can be a scaled count of 1."""
    distinct, repeats = np.unique(values, return_counts=True)
    unit, possible = distinct[0], 2 * repeats[0] >= repeats.max()
    if (distinct == distinct.round()).all():
        # Deep counts also start above 1, but go on in small steps. Rounding leaves remainders.
        possible &= (distinct % unit).any() and distinct[1] >= LEAST_STEP * unit
    return unit, repeats[0] * possible


def _per_length(sample: csr_matrix) -> str | None:
    """Find TPM and FPKM: a cell's factor times a gene's factor times a whole number.

    The gene's factor cancels between two cells. So all genes with equal counts in both have exactly
    one ratio, that of the cells' factors, although their values differ.
    """
    if sample.shape[0] < FEWEST_CELLS or _near_whole_numbers(sample):
        return None
    # Cells with few genes are paired with cells with many, so that their factors differ.
    order, half = np.argsort(sample.getnnz(axis=1), kind="stable"), sample.shape[0] // 2
    firsts = np.arange(0, half, -(-half // MOST_PAIRS))
    shared = [_share_a_ratio(_log_ratios(sample, order[i], order[i + half])) for i in firsts]
    if sum(shared) < max(SHARE_OF_PAIRS * len(shared), 2):
        return None
    return (
        "normalized by depth and gene length, as TPM and FPKM are: between two cells, many genes "
        "with different values have exactly the same ratio"
    )


def _near_whole_numbers(sample: csr_matrix) -> bool:
    """Whether fractional values crowd around whole numbers, as corrected counts do."""
    values = sample.data[sample.data > 0.5]
    if (values == values.round()).all():
        return False
    return bool(abs(np.exp(2j * np.pi * values[:: len(values) // 10_000 + 1]).mean()) > CROWDING)


def _log_ratios(sample: csr_matrix, first: int, second: int) -> np.ndarray:
    """The sorted log ratios of two cells' values, once for each distinct pair of values."""
    genes, values = _with_gene_factors(sample, first)
    other_genes, others = _with_gene_factors(sample, second)
    _, here, there = np.intersect1d(genes, other_genes, assume_unique=True, return_indices=True)
    pairs = np.unique(values[here] + 1j * others[there])
    return np.sort(np.log(pairs.real / pairs.imag))


def _with_gene_factors(sample: csr_matrix, cell: int) -> tuple[np.ndarray, np.ndarray]:
    """The cell's genes and values, except whole multiples of its smallest value."""
    row = slice(*sample.indptr[cell : cell + 2])
    genes, values = sample.indices[row], sample.data[row]
    multiples = values / values.min()
    kept = np.abs(multiples - multiples.round()) > TOLERANCES[0] * multiples
    # Where most values are such multiples, the rest differs from them by rounding or sharing.
    kept &= kept.mean() > 0.5
    return genes[kept], values[kept]


def _share_a_ratio(ratios: np.ndarray) -> bool:
    if len(ratios) < FEWEST_TIES:
        return False
    for tolerance in TOLERANCES:
        n_tied = np.searchsorted(ratios, ratios + tolerance) - np.arange(len(ratios))
        start, ties = ratios[n_tied.argmax()], n_tied.max()
        around = np.searchsorted(ratios, start + tolerance * np.array([-FLANK, FLANK + 1]))
        if ties >= FEWEST_TIES + (around[1] - around[0] - ties):
            ratio = np.exp(abs(start + tolerance / 2))
            return not _is_simple_fraction(ratio, tolerance) and ratio >= LEAST_UNIT_RATIO
    return False


def _is_simple_fraction(ratio: float, tolerance: float) -> bool:
    multiples = ratio * DENOMINATORS
    # With a wide tolerance, nearly any ratio is close to some fraction.
    simple = np.abs(np.log(multiples.round() / multiples)) <= tolerance
    simple &= (DENOMINATORS <= 2) | (multiples * DENOMINATORS * tolerance < 0.1)
    return bool(simple.any())


def _logs_of_counts(sample: csr_matrix) -> str | None:
    values, repeats = np.unique(sample.data, return_counts=True)
    if len(values) < FEW_REPEATS or values[-1] >= LARGEST_LOG:
        return None
    values, rounding = values[:N_SMALLEST], _rounding(values)
    for base in BASES:
        whole = (base**values).round()
        misses = np.abs(np.log(whole) / np.log(base) - values)
        exact = whole[1] < 1000 and (misses <= EXACT * values).all()
        # Rounded values fit more easily, so they must also begin as counts do: with 1, and mostly.
        rounded = (misses <= rounding + HALF_PRECISION * values).all()
        if exact or (rounded and list(whole[:2]) == [2, 3] and repeats[0] > repeats[1]):
            return "log-transformed: its values are the logs of whole numbers"
    return None


def _rounding(values: np.ndarray) -> float:
    """The most by which the values were moved, if they have only a few decimals."""
    for decimals in range(1, 5):
        rounded = values.round(decimals)
        if any((rounded.astype(kind) == values).all() for kind in ("f2", "f4", "f8")):
            return 0.5 * 10.0**-decimals
    return 0.0


def _logs_of_normalized(sample: csr_matrix) -> str | None:
    if sample.max() >= LARGEST_LOG or sample.shape[0] < FEWEST_CELLS:
        return None
    for base in BASES:
        undone = (sample * np.log(base)).expm1()
        if _spread(undone) <= NEARLY_EQUAL_TOTALS < _spread(sample):
            total = np.median(undone.sum(axis=1).A1)
            return f"normalized and log-transformed: without the log, cells add up to {total:,.3g}"
        if not _near_whole_numbers(sample) and (found := _per_length(undone)):
            return f"log-transformed, and before that {found}"
    return None


def _spread(sample: csr_matrix) -> float:
    low, middle, high = np.quantile(sample.sum(axis=1).A1, [0.1, 0.5, 0.9])
    return float((high - low) / middle)


def _too_little_noise(sample: csr_matrix) -> str | None:
    """Find logs, which calm the most abundant genes, or imputation, which calms all."""
    if sample.shape[0] < FEWEST_CELLS:
        return None
    means, variances = _moments(sample)
    ratios = (variances / means)[np.argsort(-means)]
    if sample.max() < LARGEST_LOG and np.median(ratios[:N_TOP_GENES]) < LEAST_VARIANCE_OF_LOGS:
        kind, genes = "log-transformed or normalized", "most abundant genes"
    elif np.median(ratios) < LEAST_VARIANCE:
        kind, genes = "normalized or imputed", "genes"
    else:
        return None
    return f"{kind}: its {genes} vary far less between the cells than counts can"


def _unit_variances(sample: csr_matrix) -> str | None:
    """Find scaled genes, whose variance does not grow with their mean as that of counts does."""
    means, variances = _moments(sample[:, sample.getnnz(axis=0) >= FEWEST_CELLS])
    if len(means) < FEWEST_GENES:
        return None
    (low, middle, high), of_means = (np.quantile(x, [0.1, 0.5, 0.9]) for x in (variances, means))
    if 0.7 < middle < 1.4 and high * of_means[0] < low * of_means[2]:
        return "scaled: rare and abundant genes alike have a variance of about 1"
    return None


def _moments(sample: csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """The means and variances of the genes that have any values."""
    n_cells = sample.shape[0]
    sums, squares = (np.bincount(sample.indices, sample.data**power) for power in (1, 2))
    means, squares = sums[sums > 0] / n_cells, squares[sums > 0] / n_cells
    return means, squares - means**2


def _scaled_and_rounded(sample: csr_matrix) -> str | None:
    """Find that whole numbers with even totals were scaled up or down, and then rounded."""
    rows = np.split(sample.data, sample.indptr[1:-1])
    units = np.array([_commonest_if_smallest(row) for row in rows])
    if min(np.mean(units == 1), np.mean(units > 1)) >= SHARE_WITH_MANY:
        sign = "in some of them 1 is the commonest value, and in others it never occurs"
    elif _were_scaled_down(sample):
        sign = "the genes vary less between them than counts can"
    else:
        return None
    return f"normalized and rounded: the cells have nearly equal totals, but {sign}"


def _commonest_if_smallest(values: np.ndarray) -> float:
    distinct, repeats = np.unique(values, return_counts=True)
    return distinct[0] if repeats[0] >= max(MANY_REPEATS, repeats.max()) else 0


def _were_scaled_down(sample: csr_matrix) -> bool:
    # Copies of a cell say nothing of the noise.
    signatures = sample @ np.sqrt(np.arange(sample.shape[1]) + 2)
    sample = sample[np.unique(signatures, return_index=True)[1]]
    if sample.shape[0] < FEWEST_CELLS:
        return False
    n_cells, (means, variances) = sample.shape[0], _moments(sample)
    moderate = (means >= MODERATE_MEANS[0]) & (means <= MODERATE_MEANS[1])
    if moderate.sum() < FEWEST_GENES or sample.max() < LEAST_TOP_VALUE:
        return False
    ratios = variances[moderate] / means[moderate] * n_cells / (n_cells - 1)
    by_chance = STANDARD_ERRORS * np.sqrt(2 / (n_cells - 1) / len(ratios))
    return bool(np.median(ratios) < VARIANCE_WHEN_SCALED - by_chance)
