"""Tells values that were normalized, logged or scaled from counts, which may be fractional.

Each test returns what it has found, for the message, or None.
"""

import numpy as np
import scipy.sparse

# log2(1 + counts per million) cannot reach this, and other log scales stay lower still.
LARGEST_LOG = 20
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
# Totals are equal where they span less than this share. Dropping rare genes moves them less.
EQUAL_TOTALS, NEARLY_EQUAL_TOTALS = 1e-3, 0.02
# The variance of counts is at least their mean, and corrected counts keep most of that.
LEAST_VARIANCE_OF_LOGS, LEAST_VARIANCE = 0.5, 0.2
N_TOP_GENES, FEWEST_CELLS, FEWEST_GENES = 10, 10, 10


def equal_totals(totals: np.ndarray, fractional: bool) -> str | None:
    """Whole numbers with exactly equal totals are downsampled counts."""
    if spread_widely(totals, NEARLY_EQUAL_TOTALS):
        return None
    totals = totals[totals > 0]
    if totals.size < 2:
        return None
    low, middle, high = np.quantile(totals, [0.1, 0.5, 0.9])
    nearly = totals.size >= FEWEST_CELLS and high - low <= NEARLY_EQUAL_TOTALS * middle
    if fractional:
        found = np.ptp(totals) <= EQUAL_TOTALS * middle or (nearly and _is_usual_target(middle))
    else:
        found = nearly and high > low and abs(middle / 1e6 - 1) <= NEARLY_EQUAL_TOTALS
    return f"normalized: the cells all add up to about {middle:,.6g}" if found else None


def _is_usual_target(total: float) -> bool:
    return bool(np.isclose(total, [1, 1e2, 1e3, 1e4, 1e5, 1e6], NEARLY_EQUAL_TOTALS).any())


def own_units(sample: scipy.sparse.csr_matrix, share: float) -> str | None:
    """The commonest count is 1, and normalizing turns it into another value in every cell.

    The sample stands for this `share` of the cells. The smallest value of the others is 1.
    """
    units, repeats = np.transpose(
        [_unit(row) for row in np.split(sample.data, sample.indptr[1:-1])]
    )
    shares = (share * np.mean((repeats >= n) & (units != 1)) for n in (FEW_REPEATS, MANY_REPEATS))
    if next(shares) >= SHARE_WITH_FEW:
        units = units[repeats >= FEW_REPEATS]
    elif next(shares) >= SHARE_WITH_MANY:
        units = units[repeats >= MANY_REPEATS]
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
    """The smallest value, and its repeats if it can be a scaled count of 1."""
    distinct, repeats = np.unique(values, return_counts=True)
    unit, possible = distinct[0], 2 * repeats[0] >= repeats.max()
    if (distinct == distinct.round()).all():
        # Deep counts also start above 1, but go on in small steps. Rounding leaves remainders.
        possible &= (distinct % unit).any() and distinct[1] >= LEAST_STEP * unit
    return unit, repeats[0] * possible


def too_little_noise(sample: scipy.sparse.csr_matrix) -> str | None:
    """Logs calm the most abundant genes, and imputation calms all."""
    if sample.shape[0] < FEWEST_CELLS:
        return None
    means, variances = moments(sample)
    ratios = (variances / means)[np.argsort(-means)]
    if sample.max() < LARGEST_LOG and np.median(ratios[:N_TOP_GENES]) < LEAST_VARIANCE_OF_LOGS:
        kind, genes = "log-transformed or normalized", "most abundant genes"
    elif np.median(ratios) < LEAST_VARIANCE:
        kind, genes = "normalized or imputed", "genes"
    else:
        return None
    return f"{kind}: its {genes} vary far less between the cells than counts can"


def unit_variances(sample: scipy.sparse.csr_matrix) -> str | None:
    """The variance of counts grows at least as fast as their mean."""
    means, variances = moments(sample[:, sample.getnnz(axis=0) >= FEWEST_CELLS])
    if len(means) < FEWEST_GENES:
        return None
    (low, middle, high), of_means = (np.quantile(x, [0.1, 0.5, 0.9]) for x in (variances, means))
    if 0.7 < middle < 1.4 and high * of_means[0] < low * of_means[2]:
        return "scaled: rare and abundant genes alike have a variance of about 1"
    return None


def moments(sample: scipy.sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Of the genes that have any values."""
    n_cells = sample.shape[0]
    sums, squares = (np.bincount(sample.indices, sample.data**power) for power in (1, 2))
    means, squares = sums[sums > 0] / n_cells, squares[sums > 0] / n_cells
    return means, squares - means**2


# Recognizes logs by what undoing them gives.


BASES = (np.e, 2.0, 10.0)
# Beyond the smallest values, logs of whole numbers lie too close together to prove anything.
N_SMALLEST = 100
# Relative errors: of logs that were computed in float32, and of those stored as float16.
EXACT, HALF_PRECISION = 1e-5, 2.0**-10


def logs_of_counts(sample: scipy.sparse.csr_matrix) -> str | None:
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
        if any(
            (values.round(decimals).astype(kind) == values).all() for kind in ("f2", "f4", "f8")
        ):
            return 0.5 * 10.0**-decimals
    return 0.0


def logs_of_normalized(sample: scipy.sparse.csr_matrix) -> str | None:
    if sample.max() >= LARGEST_LOG or sample.shape[0] < FEWEST_CELLS:
        return None
    for base in BASES:
        undone = (sample * np.log(base)).expm1()
        if _spread(undone) <= NEARLY_EQUAL_TOTALS < _spread(sample):
            total = np.median(undone.sum(axis=1).A1)
            return f"normalized and log-transformed: without the log, cells add up to {total:,.3g}"
        if not near_whole_numbers(sample) and (found := per_length(undone)):
            return f"log-transformed, and before that {found}"
    return None


def _spread(sample: scipy.sparse.csr_matrix) -> float:
    low, middle, high = np.quantile(sample.sum(axis=1).A1, [0.1, 0.5, 0.9])
    return float((high - low) / middle)


# Recognizes values that were scaled to one total, and then rounded to small whole numbers.
# Downsampled counts have even totals too, so those only raise the suspicion.


# Rounding moves the totals by up to this share. Sequenced cells differ severalfold.
EVEN_TOTALS = 0.3
# Genes with such means show the noise of counting, and little else.
MODERATE_MEANS = (0.5, 2)
# Counts have a variance of at least their mean. Scaled ones are clearly below this share of it.
VARIANCE_WHEN_SCALED, STANDARD_ERRORS = 0.9, 4
# Without any abundant gene, the values are flags or made up, and no scaled counts.
LEAST_TOP_VALUE = 20


def has_even_totals(totals: np.ndarray) -> bool:
    if spread_widely(totals, EVEN_TOTALS):
        return False
    totals = totals[totals > 0]
    if totals.size < FEWEST_CELLS:
        return False
    low, middle, high = np.quantile(totals, [0.1, 0.5, 0.9])
    return bool(0 < high - low <= EVEN_TOTALS * middle)


def scaled_and_rounded(sample: scipy.sparse.csr_matrix) -> str | None:
    """For whole numbers with even totals."""
    if _some_were_scaled_up(sample):
        sign = "in some of them 1 is the commonest value, and in others it never occurs"
    elif _were_scaled_down(sample):
        sign = "the genes vary less between them than counts can"
    else:
        return None
    return f"normalized and rounded: the cells have nearly equal totals, but {sign}"


def _some_were_scaled_up(sample: scipy.sparse.csr_matrix) -> bool:
    rows = np.split(sample.data, sample.indptr[1:-1])
    units = np.array([_commonest_if_smallest(row) for row in rows])
    return bool(min(np.mean(units == 1), np.mean(units > 1)) >= SHARE_WITH_MANY)


def _commonest_if_smallest(values: np.ndarray) -> float:
    distinct, repeats = np.unique(values, return_counts=True)
    return distinct[0] if repeats[0] >= max(MANY_REPEATS, repeats.max()) else 0


def _were_scaled_down(sample: scipy.sparse.csr_matrix) -> bool:
    # Copies of a cell say nothing of the noise.
    sample = sample[
        np.unique(sample @ np.sqrt(np.arange(sample.shape[1]) + 2), return_index=True)[1]
    ]
    if sample.shape[0] < FEWEST_CELLS:
        return False
    n_cells, (means, variances) = sample.shape[0], moments(sample)
    moderate = (means >= MODERATE_MEANS[0]) & (means <= MODERATE_MEANS[1])
    if moderate.sum() < FEWEST_GENES or sample.max() < LEAST_TOP_VALUE:
        return False
    ratios = variances[moderate] / means[moderate] * n_cells / (n_cells - 1)
    by_chance = STANDARD_ERRORS * np.sqrt(2 / (n_cells - 1) / len(ratios))
    return bool(np.median(ratios) < VARIANCE_WHEN_SCALED - by_chance)


# Recognizes TPM and FPKM: a cell's factor times a gene's factor times a whole number.
# The gene's factor cancels between two cells. So all genes with equal counts in both have exactly
# one ratio, that of the cells' factors, although their values differ.


MOST_PAIRS, SHARE_OF_PAIRS = 50, 0.2
# How closely log ratios agree: in float32, after rounding to some decimals, and in rounded logs.
TOLERANCES = (4e-6, 2e-4, 2e-3, 1.5e-2)
# More genes share the ratio, by this many, than lie within so many tolerances on either side.
FEWEST_TIES, FLANK = 4, 10
# Counts themselves share ratios such as 2 or 3/2.
DENOMINATORS = np.arange(1, 7)
# From 0, where all fractional parts are equally common, to 1, where all are the same.
CROWDING = 0.25


def per_length(sample: scipy.sparse.csr_matrix) -> str | None:
    if sample.shape[0] < FEWEST_CELLS or near_whole_numbers(sample):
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


def near_whole_numbers(sample: scipy.sparse.csr_matrix) -> bool:
    """Whether fractional values crowd around whole numbers, as corrected counts do."""
    values = sample.data[sample.data > 0.5]
    if (values == values.round()).all():
        return False
    return bool(abs(np.exp(2j * np.pi * values[:: len(values) // 10_000 + 1]).mean()) > CROWDING)


def _log_ratios(sample: scipy.sparse.csr_matrix, first: int, second: int) -> np.ndarray:
    """Ascending, and once for each pair of values."""
    (genes, values), (other_genes, others) = (
        _with_gene_factors(sample, i) for i in (first, second)
    )
    _, here, there = np.intersect1d(genes, other_genes, assume_unique=True, return_indices=True)
    pairs = np.unique(values[here] + 1j * others[there])
    return np.sort(np.log(pairs.real / pairs.imag))


def _with_gene_factors(sample: scipy.sparse.csr_matrix, cell: int) -> tuple[np.ndarray, np.ndarray]:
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
            return _is_of_cell_factors(np.exp(abs(start + tolerance / 2)), tolerance)
    return False


def _is_of_cell_factors(ratio: float, tolerance: float) -> bool:
    multiples = ratio * DENOMINATORS
    # With a wide tolerance, nearly any ratio is close to some fraction.
    simple = np.abs(np.log(multiples.round() / multiples)) <= tolerance
    simple &= (DENOMINATORS <= 2) | (multiples * DENOMINATORS * tolerance < 0.1)
    return bool(ratio >= LEAST_UNIT_RATIO and not simple.any())


# Tells quickly that the cells' totals differ as those of raw counts do.


N_SAMPLED = 1000


def spread_widely(totals: np.ndarray, share: float) -> bool:
    """True only if the 10% and 90% quantiles of the positive totals are further apart than that
    share of their median. Counting around a sample's is many times faster than finding them."""
    sample = totals[:: len(totals) // N_SAMPLED + 1]
    if not (sample > 0).any():
        return False
    low, high = np.quantile(sample[sample > 0], [0.2, 0.8])
    n_positive = np.count_nonzero(totals > 0)
    n_beyond = n_positive - np.count_nonzero(totals > low), np.count_nonzero(totals >= high)
    return bool(high - low > share * high and min(n_beyond) > n_positive / 10 + 2)
