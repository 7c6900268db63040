"""What a stored fit must be like before a kernel may follow its indices and lengths.

A checksum shows any change to a fit that has one. These rules also hold for those that have none.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

#: By class, its fields as `name=rule(axes)`. An axis has one length throughout a fit, or 0 if it
#: ends in "?". Besides `RULES` there are `length_of_AXIS`, `places_in_AXIS` (distinct ones) and
#: `map_to_AXIS` (each place once, and otherwise -1). Numbers that are not listed must be finite.
FIELDS = {
    "StoredFit": """scores=finite(cells comps), loadings=directions(chosen comps),
        genes=places_in_genes(chosen), gene_names=text(genes), gene_ids=any(genes),
        gene_symbols=any(genes), batch_column=text(), further_batch_columns=text(further)""",
    "Integration": """cluster_centres=nonzero(mixtures comps), cluster_sizes=amounts(mixtures),
        cluster_sums=nonzero(mixtures comps)""",
    "Model": "genes_in_totals=mask(genes), metric=text(), feature_type=text()",
    "Projection": """loadings=directions(columns comps), mean=finite(columns),
        shrinkage=amounts(comps), size_scales=amounts(scales), batches=any(batches),
        covariate_names=any(covariates), covariate_means=finite(covariates)""",
    "Sizes": """gene_shares=shares(genes), factor_per_count=positive(), n_cells=unsigned(),
        abundant=places_in_genes(abundant), moments=amounts(abundant+2 abundant+2)""",
    "Profiles": """centres=nonzero(clusters comps+1), genes=places_in_genes(kept),
        levels=amounts(clusters kept), steps=positive(kept), overall_means=amounts(genes),
        n_summed=positive(clusters), height=unsigned(), counts_per_molecule=positive()""",
    "Transform": "columns=map_to_columns(genes), n_split=zero()",
    "Affine": """coefficients=finite(batches+1 covariates+1 columns),
        scales=amounts(batches+1 columns), limits=limit(batches+1)""",
    "LogValues": "genes=places_in_genes(columns), log=mask()",
    "TfIdf": "genes=places_in_genes(columns), log=mask(), weights=amounts(2 genes)",
    "Saturation": """ceilings=amounts(columns), weights=amounts(columns), offsets=finite(columns),
        least_size=positive()""",
    "NullModel": "family=text(), theta=limit(), clip=limit(), shares=shares(batches+1 columns)",
    "Residuals": """rates=amounts(batches+1 columns), dispersions=unsigned(batches+1 columns),
        floors=unsigned(batches+1), clips=limit(batches+1), centres=finite(batches+1 columns),
        forms=zero(1 columns)""",
    "Fitted": "penalty=unsigned(), strengths=amounts(comps), batch_shares=shares(batches)",
    "Genes": """columns=map_to_columns(genes), parameters=nonzero(columns batches+whitened+comps),
        n_batches=length_of_batches(), n_comps=length_of_comps(), thetas=positive(columns?)""",
    "Design": """batch_names=any(batches), covariate_names=any(covariates),
        means=finite(batches covariates), whitening=finite(covariates whitened)""",
}
#: Each of these optional fields must be there if one of the listed classes or fields is.
NEEDED_BY = {
    "sizes": {"Projection", "batch_shares"},
    "moments": {"abundant"},
    "abundant": {"moments"},
    "mean": {"LogValues", "TfIdf", "NullModel", "Residuals"},
    "shrinkage": {"Saturation", "TfIdf"},
    "covariate_means": {"Affine"},
}
#: Several refuse an array of zeros, which is what zarr reads in place of a lost file.
RULES: dict[str, Callable[[np.ndarray], Any]] = {
    "any": lambda a: True,
    "text": lambda a: a.dtype.kind == "U",
    "mask": lambda a: a.dtype == bool and a.any(),
    "zero": lambda a: a.dtype.kind == "i" and not a.any(),
    "limit": lambda a: (a > 0).all(),
    "finite": lambda a: np.isfinite(a).all(),
    "nonzero": lambda a: np.isfinite(a).all() and a.any(),
    "positive": lambda a: np.isfinite(a).all() and (a > 0).all(),
    "unsigned": lambda a: np.isfinite(a).all() and (a >= 0).all(),
    "amounts": lambda a: RULES["unsigned"](a) and a.any(),
    "shares": lambda a: RULES["amounts"](a) and a.max() <= 1 + 1e-6,
    "directions": lambda a: a.any() and np.isin(np.linalg.norm(a, axis=0).round(2), (0, 1)).all(),
}


def check_fit(fit: Any) -> None:
    """Raises a ValueError that names the first part of a fit which breaks its rule."""
    parts, lengths = list(_parts_of(fit)), {"batches": 1, "covariates": 0, "1": 1, "2": 2}
    present = {name for name, *_ in parts}
    if lacking := [name for name in NEEDED_BY.keys() - present if NEEDED_BY[name] & present]:
        raise ValueError(f"it lacks its {min(lacking)}")
    for _, array, _, axes in parts:
        lengths |= {a: n for a, n in zip(axes, array.shape, strict=False) if a.isalpha()}
    for name, array, rule, axes in parts:
        shape = [sum(lengths.get(term, -1) for term in re.findall(r"\w+", axis)) for axis in axes]
        if rule and list(array.shape) != shape and (array.size or "?" not in "".join(axes)):
            raise ValueError(f"the shape of `{name}` does not suit the other arrays")
        if not _obeys(array, rule or ("finite" if array.dtype.kind == "f" else "any"), lengths):
            raise ValueError(f"`{name}` has impossible values")


def _parts_of(whole: Any) -> Iterator[tuple[str, np.ndarray, str, list[str]]]:
    """The names of all classes and fields within a fit, with the fields' values, rules and axes."""
    classes = [kind.__name__ for kind in type(whole).__mro__]
    yield from ((name, np.empty(0), "", []) for name in classes)
    entries = re.findall(r"(\w+)=(\w+)\((.*?)\)", " ".join(FIELDS.get(n, "") for n in classes))
    declared = {name: (rule, axes.split()) for name, rule, axes in reversed(entries)}
    for name in (each.name for each in fields(whole)):
        if (value := getattr(whole, name, None)) is not None:
            yield name, np.asarray(value), *declared.get(name, ("", []))
            yield from _parts_of(value) if is_dataclass(value) else ()


def _obeys(array: np.ndarray, rule: str, lengths: dict[str, int]) -> bool:
    if rule in RULES:
        return bool(RULES[rule](array))
    relation, _, axis = rule.split("_")
    if array.dtype.kind not in "iu":
        return False
    if relation == "length":
        return bool(array == lengths[axis])
    if relation == "map":
        return np.array_equal(np.sort(array[array != -1]), np.arange(lengths[axis]))
    is_within = ((array >= 0) & (array < lengths.get(axis, np.inf))).all()
    return bool(is_within) and len(np.unique(array)) == len(array)
