"""Says in plain sentences what the scores of a comparison show."""

import re
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from gpunorm.comparison.result import Details

# From this mixing on, depth hardly matters. Below the second, it makes clusters of its own.
GOOD_MIXING, POOR_MIXING = 0.85, 0.6
# Methods that are this near the best are as good.
MIXING_MARGIN, KAPPA_MARGIN, OVERLAP_RATIO, ERROR_RATIO = 0.05, 0.05, 0.8, 1.25
# Sound methods come within a few percent of the genes of one another.
CLEAR_OFFSET_GAIN = 0.1


def verdict(table: pd.DataFrame, details: Details) -> list[str]:
    """For any rows and columns of the table."""
    return _on_embeddings(table) + _on_size_factors(table, details)


def could_not_run(table: pd.DataFrame) -> str:
    """One line, with the first sentence of each reason; empty if all methods ran."""
    methods = defaultdict(list)
    for method, reason in table.get("reason", {}).items():
        if reason:
            cause = re.split(r"\.(?: |$)", reason)[0]
            cause = re.sub(r"^The method '\w+' ", "", cause)
            methods[cause[0].lower() + cause[1:]].append(method)
    causes = "; ".join(f"{_joined(names)} ({cause})" for cause, names in methods.items())
    return f"Could not run: {causes}." if causes else ""


def _on_embeddings(table: pd.DataFrame) -> list[str]:
    mixing = _scores(table, "mixing").sort_values(ascending=False)
    if mixing.empty:
        return []
    # Noise alone would mix perfectly, so a method must also keep the cells' structure.
    sound, measure, kept = _keeping_structure(table.loc[mixing.index])
    least = min(GOOD_MIXING, mixing[sound].max() - MIXING_MARGIN)
    suited = mixing[sound & (mixing >= least)]
    if suited.max() >= GOOD_MIXING:
        suited = suited[suited >= GOOD_MIXING]
        opening = f"For clustering these cells, use {_joined(suited.index, 'or')}: like cells stay "
        opening += "neighbours whatever their depth"
    else:
        opening = "No method both removes depth and keeps the structure of these cells. The best "
        opening += (
            f"for clustering is {_joined(suited.index, 'or')}, with the least effect of depth"
        )
    opening += f" ({_span(suited)})"
    if measure:
        scores = table.loc[suited.index, measure]
        opening += f", and {kept} about as well as by any method ({_span(scores)})"
    sentences = [f"{opening}."]

    others = mixing.drop(suited.index)
    for scores, fault in [
        (others[others >= GOOD_MIXING], "Free of depth, but with less of the cells' structure"),
        (
            others[others.between(POOR_MIXING, GOOD_MIXING, "left")],
            "Components that partly follow depth",
        ),
        (others[others < POOR_MIXING], "Components whose clusters would follow depth"),
    ]:
        if not scores.empty:
            sentences.append(f"{fault}: {_joined(scores.index)} ({_span(scores)}).")
    return sentences


def _keeping_structure(table: pd.DataFrame) -> tuple[pd.Series, str, str]:
    """The mask of such methods, the score that tells, and what that score shows."""
    if not (kappa := _scores(table, "kappa")).empty:
        sound = table["kappa"] >= kappa.max() - KAPPA_MARGIN
        return sound, "kappa", "the labels are told apart"
    if not (overlap := _scores(table, "neighbour_overlap")).empty:
        sound = table["neighbour_overlap"] >= OVERLAP_RATIO * overlap.max()
        return sound, "neighbour_overlap", "neighbours are found again from other genes"
    return pd.Series(True, table.index), "", ""


def _on_size_factors(table: pd.DataFrame, details: Details) -> list[str]:
    sentences = []
    if not (errors := _scores(table, "factor_error").sort_values()).empty:
        best = errors[errors <= ERROR_RATIO * errors.min()]
        sentences.append(
            f"The size factors nearest to the truth are those of {_joined(best.index)} "
            f"({_span(best)})."
        )
    gains = _scores(table, "offset_gain").sort_values(ascending=False)
    for clear, word in (
        (gains >= CLEAR_OFFSET_GAIN, "better"),
        (gains <= -CLEAR_OFFSET_GAIN, "worse"),
    ):
        if clear.any():
            sentences.append(
                f"Within the largest label, the size factors of {_joined(gains[clear].index)} fit "
                f"the counts {word} than library sizes do ({_span(gains[clear])})."
            )
    for name, choice in (details.choices or {}).items():
        if name in table.index:
            sentences.append(
                f"For size factors, and so for markers and plots, {name} chose {choice}."
            )
    return sentences


def _scores(table: pd.DataFrame, name: str) -> pd.Series:
    return table[name].dropna() if name in table else pd.Series(dtype=float)


def _span(scores: pd.Series) -> str:
    ends = dict.fromkeys(f"{end:.2f}" for end in (scores.min(), scores.max()))
    return f"{str(scores.name).replace('_', ' ')} {' to '.join(ends)}"


def _joined(names: Iterable[object], word: str = "and") -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} {word} {last}" if others else last
