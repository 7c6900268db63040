"""`gn.compare`: its options, its table, and the verdict that follows from the scores."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.base.options import (
    Seed,
    as_cell_values,
    as_count,
    as_gene_indices,
    as_gene_mask,
    as_generator,
    as_labels,
    as_switch,
    on_host,
)
from gpunorm.base.progress import progress
from gpunorm.comparison.scores import choose_contrast, overlaps
from gpunorm.comparison.trial import (
    FEWEST_CELLS,
    Candidate,
    Counted,
    Findings,
    Trial,
    as_candidates,
    copy_of_cells,
)
from gpunorm.device import Device, DeviceLike, on_gpu_of_data, resolve_device
from gpunorm.matrix import Counts
from gpunorm.matrix.checks.counts import check_signs
from gpunorm.matrix.checks.droplets import refuse_empty_droplets
from gpunorm.pp.options import (
    aligned,
    cell_option,
    concentration_option,
    gene_option,
    spike_in_option,
)
from gpunorm.pp.raw import raw_counts
from gpunorm.pp.reading import counts_of
from gpunorm.stats.deviance import gene_deviance, most_deviant

FEWEST_GENES = 4
TRUE_FACTORS = "true_size_factors"
# From this mixing on, depth hardly matters. Below the second, it makes clusters of its own.
GOOD_MIXING, POOR_MIXING = 0.85, 0.6
# Methods that are this near the best are as good.
MIXING_MARGIN, KAPPA_MARGIN, OVERLAP_RATIO, ERROR_RATIO = 0.05, 0.05, 0.8, 1.25
# Rare labels have few cells, so their recall is noisy.
RARE_MARGIN = 0.15
# Sound methods come within a few percent of the genes of one another.
CLEAR_OFFSET_GAIN = 0.1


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
    "rare_recall": Score(
        "Rare-type recall",
        "The share of a rare label's cells that their nearest neighbours vote into it, averaged "
        "over the labels with at least 10 cells and under 2.5% of all. Kappa hardly notices when "
        "these are lost. Higher is better.",
        2,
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

    #: The numbers of cells and genes in the whole input.
    shape: tuple[int, int]
    #: The number of its cells without counts, which are never compared.
    n_empty: int
    #: The compared cells: `library_size`, `zero_share`, and `label` and `true_factor` if given.
    cells: pd.DataFrame
    #: The number of genes that are embedded.
    n_embedded: int
    #: Each method's embedding, as cells x components.
    components: dict[str, np.ndarray]
    #: The size factors, as cells x the methods that have them.
    size_factors: pd.DataFrame
    #: The two labels of the test, if there was one.
    groups: tuple[str, str] | None
    #: Tested genes x methods: 1 where higher in the first group, -1 where lower, and otherwise 0.
    de_calls: pd.DataFrame
    #: The share of those calls on which two methods agree, as methods x methods.
    de_overlaps: pd.DataFrame
    #: The names of the table's rows.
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


@on_gpu_of_data
def compare(
    adata: AnnData,
    *,
    methods: Any = None,
    labels: Any = None,
    groups: Any = None,
    true_factors: Any = None,
    max_cells: int = 5000,
    n_top_genes: int = 2000,
    n_comps: int = 20,
    rng: Seed = 0,
    layer: str | None = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> Comparison:
    """Find out which methods suit your data: run each on a copy of the counts, and score it.

    Parameters
    ----------
    adata
        Holds raw counts, and is not changed.
    methods
        Names: `"none"` (log(1 + count)), those of `gpunorm.pp.normalize`, `"embed"`,
        `"residual_pca"` and `"glm_pca"`. By default all. Or a mapping from the rows' names to
        options, as in
        `{"pooled": {"batch": "plate"}, "wsp": {"method": "tmm", "variant": "tmmwsp"}}`.
    labels
        A column of `obs`, or one label a cell: the known groups.
    groups
        The two labels to test for differential expression. By default the largest two.
    true_factors
        A column of `obs`, or one number a cell; 0 or NaN if it is not known. By default
        `obs["true_size_factors"]`, if that exists.
    max_cells
        Of more cells, a random sample of this many is compared.
    n_top_genes, n_comps
        Every method embeds the same genes, those of highest deviance, in this many components.
        Only `"embed"` chooses as many in its own way.
    rng
        The seed of the sample and the splits.
    use_raw
        The counts are in `raw.X`. All of raw's genes are compared, and options refer to those.
    device
        `"auto"`, `"cpu"` or `"cuda"`, for the methods. Scores are computed on the host.

    Returns
    -------
    A DataFrame with a row a method, for `gpunorm.pl`. Scores that do not apply are NaN. `reason`
    says why a method could not run, and `notes` holds its warnings.

    Examples
    --------
    >>> table = gn.compare(adata, methods=["none", "library"], labels="label", max_cells=40)
    >>> list(table["kappa"].index)
    ['none', 'library']
    """
    candidates, device, rng = as_candidates(methods), resolve_device(device), as_generator(rng)
    max_cells = as_count(max_cells, "max_cells", FEWEST_CELLS)
    n_top_genes = as_count(n_top_genes, "n_top_genes", FEWEST_GENES)
    n_comps = as_count(n_comps, "n_comps", 2)
    if groups is not None and labels is None:
        raise InputError("`groups` names two of the `labels`, which were not given.")
    if not isinstance(adata, AnnData):
        raise InputError(f"`compare` takes an AnnData, not {type(adata).__name__}.")
    if as_switch(use_raw, "use_raw"):
        adata, layer = raw_counts(adata, layer)
    known = _known_of_cells(adata, labels, true_factors)
    counts = counts_of(adata, layer, device)
    refuse_empty_droplets(counts)
    chosen = _choose_cells(counts, max_cells, rng)
    with warnings.catch_warnings():
        # Every copy of the tables would repeat it.
        warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")
        sample, own = copy_of_cells(adata, counts, chosen), counts.genes
        candidates = {name: _for_sample(c, adata, chosen, sample) for name, c in candidates.items()}
        cells = _describe_cells(sample, counts, chosen, known)
        has_labels = labels is not None
        contrast = choose_contrast(sample.X, own, cells["label"], groups) if has_labels else None
        whole = Counted(sample, _most_deviant(sample, n_top_genes, device))
        trial = Trial(whole, own, cells, contrast, n_comps, int(rng.integers(2**31)), device)
        findings = {}
        with progress("Comparing", len(candidates), "methods") as advance:
            for name, candidate in candidates.items():
                findings[name] = trial.of(candidate)
                advance(1)
    return _table(findings, trial, counts)


def _known_of_cells(adata: AnnData, labels: Any, true_factors: Any) -> dict[str, Any]:
    known = {}
    if labels is not None:
        found = as_labels(cell_option(adata, labels, "labels"), adata.n_obs, "labels")
        codes, names = pd.factorize(np.array([str(name) for name in found.names], object))
        known["label"] = pd.Categorical.from_codes(codes[found.codes], names)
    if true_factors is None and TRUE_FACTORS in adata.obs:
        true_factors = TRUE_FACTORS
    if true_factors is not None:
        values = cell_option(adata, true_factors, "true_factors")
        values = np.where(pd.isna(values := on_host(values)), 0, values)
        known["true_factor"] = as_cell_values(values, adata.n_obs, "true_factors")
    return known


def _choose_cells(counts: Counts, max_cells: int, rng: np.random.Generator) -> np.ndarray:
    """The sorted row numbers of a random sample of the cells that have counts."""
    cells = np.flatnonzero(counts.totals > 0)
    if len(cells) < FEWEST_CELLS:
        raise InputError(
            f"A comparison needs at least {FEWEST_CELLS} cells with counts, and there are "
            f"{len(cells)}. Matrices are cells x genes."
        )
    return np.sort(rng.choice(cells, min(max_cells, len(cells)), replace=False))


def _for_sample(
    candidate: Candidate, adata: AnnData, chosen: np.ndarray, sample: AnnData
) -> Candidate:
    """Cut options for cells to the `chosen` ones, and make those for genes columns of `var`."""
    given = candidate.options
    sized = {name: value for name, value in given.items() if hasattr(value, "__len__")}
    arrays = {name: value for name, value in sized.items() if not isinstance(value, str | Mapping)}
    changed = {}
    for name in arrays.keys() & {name for name, axis in candidate.axes.items() if axis == "cells"}:
        if len(values := aligned(arrays[name], adata.obs_names)) == adata.n_obs:
            is_table = isinstance(values, pd.Series | pd.DataFrame)
            changed[name] = values.iloc[chosen] if is_table else on_host(values)[chosen]

    def add_column(name: str, values: np.ndarray) -> None:
        changed[name] = column = f"{name} (column {sample.var.shape[1]} of the comparison)"
        sample.var[column] = values

    if "genes" in arrays:
        add_column("genes", as_gene_mask(gene_option(adata, arrays["genes"]), adata.n_vars))
    has_arrays = arrays.keys() & {"spike_ins", "spike_concentration"}
    if has_arrays and (spike_ins := spike_in_option(adata, given.get("spike_ins"))) is not None:
        columns = as_gene_indices(spike_ins, adata.n_vars, "spike_ins")
        add_column("spike_ins", as_gene_mask(columns, adata.n_vars))
        if "spike_concentration" in arrays:
            amounts = on_host(concentration_option(adata, arrays["spike_concentration"], columns))
            if amounts.shape == columns.shape:
                amounts = pd.Series(amounts, columns).reindex(range(adata.n_vars)).to_numpy()
            if amounts.shape == (adata.n_vars,):
                add_column("spike_concentration", amounts)
    return replace(candidate, options={**given, **changed})


def _describe_cells(
    sample: AnnData, counts: Counts, chosen: np.ndarray, known: dict[str, Any]
) -> pd.DataFrame:
    seen = counts.genes & (sample.X.getnnz(axis=0) > 0)
    cells = pd.DataFrame({name: values[chosen] for name, values in known.items()}, sample.obs_names)
    cells["library_size"] = counts.totals[chosen]
    cells["zero_share"] = 1 - sample.X[:, seen].getnnz(axis=1) / seen.sum()
    if "label" in cells:
        cells["label"] = cells["label"].cat.remove_unused_categories()
        if not 2 <= (n_labels := cells["label"].nunique()) <= len(cells) // 2:
            raise InputError(
                f"`labels` must sort the cells into groups, but the {len(cells):,} compared cells "
                f"have {n_labels:,} distinct. Choose a column such as the cell type, or none."
            )
    return cells


def _most_deviant(sample: AnnData, n_top_genes: int, device: Device) -> np.ndarray:
    deviance = gene_deviance(counts_of(sample, None, device, check=check_signs))
    top = most_deviant(deviance, n_top_genes)
    if len(top) < FEWEST_GENES:
        raise InputError(
            f"A comparison needs at least {FEWEST_GENES} genes that vary between the cells, and "
            f"there are {len(top)}."
        )
    return np.isin(np.arange(sample.n_vars), top)


def _table(findings: dict[str, Findings], trial: Trial, counts: Counts) -> Comparison:
    def by_method(field: str) -> dict[str, Any]:
        values = {name: getattr(found, field) for name, found in findings.items()}
        return {name: value for name, value in values.items() if value is not None}

    contrast, genes = trial.contrast, trial.whole.adata.var_names
    calls = pd.DataFrame(by_method("de_calls"), genes[contrast.genes] if contrast else [])
    shared = overlaps(calls)
    rows = [found.row for found in findings.values()]
    table = Comparison(rows, pd.Index(findings, name="method"), list(SCORES), dtype=float)
    table["de_overlap"] = shared.mask(np.eye(len(shared), dtype=bool)).mean()
    table["reason"] = [row.get("reason", "") for row in rows]
    table["notes"] = [" ".join(found.notes) for found in findings.values()]
    table.details = Details(
        methods=tuple(findings),
        shape=(counts.n_cells, counts.n_genes),
        n_empty=int(np.count_nonzero(counts.totals == 0)),
        cells=trial.cells,
        n_embedded=int(trial.whole.embedded.sum()),
        components=by_method("components"),
        size_factors=pd.DataFrame(by_method("size_factors"), trial.cells.index),
        groups=contrast.groups if contrast else None,
        de_calls=calls,
        de_overlaps=shared,
        choices=by_method("choice"),
    )
    return table


# The verdict, which says in plain sentences what the scores show.


def verdict(table: pd.DataFrame, details: Details) -> list[str]:
    """The sentences on which methods suit the data, for any rows and columns of the table."""
    return [*_on_embeddings(table), *_on_rare_types(table), *_on_size_factors(table, details)]


def could_not_run(table: pd.DataFrame) -> str:
    """A line with the methods that failed and the start of their reasons; empty if all ran."""
    methods = defaultdict(list)
    for method, reason in table.get("reason", {}).items():
        if reason:
            cause = re.split(r"\.(?: |$)", reason)[0]
            cause = re.sub(r"^The method '\w+' ", "", cause)
            methods[cause[0].lower() + cause[1:]].append(method)
    causes = "; ".join(f"{_joined(names)} ({cause})" for cause, names in methods.items())
    return f"Could not run: {causes}." if causes else ""


def _on_embeddings(table: pd.DataFrame) -> Iterator[str]:
    mixing = _scores(table, "mixing").sort_values(ascending=False)
    if mixing.empty:
        return
    # Noise alone would mix perfectly, so a method must also keep the cells' structure.
    sound, measure, kept = _keeping_structure(table.loc[mixing.index])
    least = min(GOOD_MIXING, mixing[sound].max() - MIXING_MARGIN)
    suited = mixing[sound & (mixing >= least)]
    if suited.max() >= GOOD_MIXING:
        suited = suited[suited >= GOOD_MIXING]
        opening = "For clustering these cells, use {}: like cells stay neighbours whatever "
        opening += "their depth"
    else:
        opening = "No method both removes depth and keeps the structure of these cells. The best "
        opening += "for clustering is {}, with the least effect of depth"
    opening = f"{opening.format(_joined(suited.index, 'or'))} ({_span(suited)})"
    if measure:
        scores = table.loc[suited.index, measure]
        opening += f", and {kept} about as well as by any method ({_span(scores)})"
    yield f"{opening}."

    others = mixing.drop(suited.index)
    is_good, is_poor = others >= GOOD_MIXING, others < POOR_MIXING
    for scores, fault in [
        (others[is_good], "Free of depth, but with less of the cells' structure"),
        (others[~is_good & ~is_poor], "Components that partly follow depth"),
        (others[is_poor], "Components whose clusters would follow depth"),
    ]:
        if not scores.empty:
            yield f"{fault}: {_joined(scores.index)} ({_span(scores)})."


def _on_rare_types(table: pd.DataFrame) -> Iterator[str]:
    recall = _scores(table, "rare_recall").sort_values(ascending=False)
    if not (worse := recall[recall < recall.max() - RARE_MARGIN]).empty:
        best = recall.drop(worse.index)
        yield (
            f"Rare labels are kept better by {_joined(best.index)} ({_span(best)}) than by "
            f"{_joined(worse.index)} ({_span(worse)})."
        )


def _keeping_structure(table: pd.DataFrame) -> tuple[pd.Series, str, str]:
    """The mask of the methods that keep the cells' structure, its score, and what that shows."""
    if not (kappa := _scores(table, "kappa")).empty:
        sound = table["kappa"] >= kappa.max() - KAPPA_MARGIN
        return sound, "kappa", "the labels are told apart"
    if not (overlap := _scores(table, "neighbour_overlap")).empty:
        sound = table["neighbour_overlap"] >= OVERLAP_RATIO * overlap.max()
        return sound, "neighbour_overlap", "neighbours are found again from other genes"
    return pd.Series(True, table.index), "", ""


def _on_size_factors(table: pd.DataFrame, details: Details) -> Iterator[str]:
    if not (errors := _scores(table, "factor_error").sort_values()).empty:
        best = errors[errors <= ERROR_RATIO * errors.min()]
        names = _joined(best.index)
        yield f"The size factors nearest to the truth are those of {names} ({_span(best)})."
    gains = _scores(table, "offset_gain").sort_values(ascending=False)
    for sign, word in (1, "better"), (-1, "worse"):
        if not (clear := gains[sign * gains >= CLEAR_OFFSET_GAIN]).empty:
            yield (
                f"Within the largest label, the size factors of {_joined(clear.index)} fit the "
                f"counts {word} than library sizes do ({_span(clear)})."
            )
    for name, choice in (details.choices or {}).items():
        if name in table.index:
            yield f"For size factors, and so for markers and plots, {name} chose {choice}."


def _scores(table: pd.DataFrame, name: str) -> pd.Series:
    return table[name].dropna() if name in table else pd.Series(dtype=float)


def _span(scores: pd.Series) -> str:
    ends = dict.fromkeys(f"{end:.2f}" for end in (scores.min(), scores.max()))
    return f"{str(scores.name).replace('_', ' ')} {' to '.join(ends)}"


def _joined(names: Iterable[object], word: str = "and") -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} {word} {last}" if others else last
