"""Stores fits as nested dictionaries of plain arrays, and opens those of every earlier release.

A fit is written field by field, as it is. Format 1 is migrated, format 2 had no checksum, and
release 0.2.0 wrote pickles.
"""

import os
import pickle
import re
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from gpunorm.base import __version__
from gpunorm.base.errors import InputError, listed
from gpunorm.matrix import Transform

#: Raise it, and add a migration, when the fields of a fit change so that a reader would go wrong.
FORMAT_VERSION = 3
#: Before format 3, projected cells were not noted. This share must have a fitted cell's scores.
LEAST_FITTED = 0.02
#: The class of each `StoredFit.kind`.
FITS = {
    "embed": "gpunorm.embeddings.default:Embedding",
    "integrate": "gpunorm.embeddings.integration:Integration",
    "log_pca": "gpunorm.embeddings.log_pca:LogPCA",
    "residual_pca": "gpunorm.embeddings.residuals:ResidualPCA",
    "glm_pca": "gpunorm.embeddings.glmpca.result:GLMPCA",
    "sctransform": "gpunorm.embeddings.sctransform.fit:SctransformPCA",
}
#: The module of each transform that a fit may hold, by the name of its class.
TRANSFORMS = {
    "Affine": "gpunorm.stats.regression",
    "LogValues": "gpunorm.embeddings.log_pca",
    "NullModel": "gpunorm.embeddings.residuals",
    "Residuals": "gpunorm.embeddings.sctransform.residuals",
    "Saturation": "gpunorm.embeddings.default",
    "TfIdf": "gpunorm.embeddings.log_pca",
}
#: Today's module of each class that a pickle may hold, by its module and name in the pickle.
CLASSES = {
    ("gpunorm.pooling.fitting", "PooledFactors"): "gpunorm.factors.pooling.pooled",
    ("gpunorm.residuals.pca", "ResidualPCA"): "gpunorm.embeddings.residuals",
    ("gpunorm.glmpca.result", "GLMPCA"): "gpunorm.embeddings.glmpca.result",
    ("gpunorm.glmpca.result", "Fitted"): "gpunorm.embeddings.glmpca.result",
    ("gpunorm.glmpca.likelihood", "Genes"): "gpunorm.embeddings.glmpca.model",
    ("gpunorm.glmpca.design", "Design"): "gpunorm.embeddings.glmpca.model",
    ("numpy", "ndarray"): "numpy",
    ("numpy", "dtype"): "numpy",
    ("numpy._core.multiarray", "_reconstruct"): "numpy._core.multiarray",
    ("numpy._core.multiarray", "scalar"): "numpy._core.multiarray",
    ("numpy._core.numeric", "_frombuffer"): "numpy._core.numeric",
}


def load_fit(source: Any, *, key: str | None = None) -> Any:
    """Open a fitted embedding, which places new cells through `.transform` or `gpunorm.pp.project`.

    No file can make it run code: of pickles, it admits only gpunorm's results and NumPy's arrays.

    Parameters
    ----------
    source
        A file that `fit.save` wrote; an AnnData that gpunorm has embedded; or a pickle that version
        0.2.0 made of a result of `pooled_size_factors`, `residual_pca` or `glm_pca`.
    key
        For an AnnData: the embedding's key in `obsm`. By default `"X_pca"`, or else the only one.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.embed(adata, 10)
    >>> gn.load_fit(adata).transform(adata.X[:5]).shape
    (5, 10)
    """
    if hasattr(source, "obsm"):
        return _from_anndata(source, stored_key(source, key))
    if not isinstance(source, str | PathLike):
        raise InputError(f"`load_fit` takes a path or an AnnData, not {type(source).__name__}.")
    if Path(source).suffix.lower() in (".h5ad", ".zarr"):
        raise InputError(f"Read {source} with anndata, and pass the AnnData.")
    try:
        with Path(source).open("rb") as file:
            if file.peek(1).startswith(b"PK"):
                with _as_damage(str(source)):
                    _verified_format(stored := read_arrays(source), str(source))
                return _fit_from(stored, str(source))
            fit = _Unpickler(file).load()
        if type(fit).__name__ not in ("PooledFactors", "ResidualPCA", "GLMPCA"):
            raise InputError(f"{source} does not hold a stored fit.")
        if type(fit).__name__ != "PooledFactors":  # whose standard errors may be NaN
            check_fit(fit)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything
        raise InputError(f"Could not read {source} as a stored fit: {error}.") from error
    return fit


def stored_key(adata: Any, key: str | None) -> str:
    """The key of `obsm` whose model is meant."""
    keys = [name for name in adata.uns.get("gpunorm", {}).get("models", ()) if name in adata.obsm]
    if not keys:
        raise InputError(
            "The AnnData holds no stored fit, or its embedding has been replaced. Embed it with "
            "gpunorm.pp.embed, log_pca, residual_pca, glm_pca or sctransform, or `gpunorm "
            "preprocess`. Version 0.2.0 stored none."
        )
    key = (keys[0] if len(keys) == 1 else "X_pca") if key is None else key
    if key not in keys:
        raise InputError(f"There is no stored fit for {key!r}. Choose a `key` from {listed(keys)}.")
    return key


def _from_anndata(adata: Any, key: str) -> Any:
    """The fit, if every cell of `obsm[key]` was fitted or projected by it."""
    notes, scores = adata.uns["gpunorm"], np.asarray(adata.obsm[key])
    stored = notes["models"][key]
    with _as_damage("The AnnData"):
        is_current = _verified_format(stored, "The AnnData") >= 3
        known = [stored["score_checksums"]] if "score_checksums" in stored else []
        known += notes.get("projected", {}).get(name_of_fit(stored["loadings"]), {}).values()
        found = [score_checksums(scores)]
        found += [] if is_current else [score_checksums(scores[:, [0, -1]])]  # all that were summed
        is_known = np.isin(found, np.concatenate(known)).any(axis=0) if known else np.ones(1, bool)
    if is_known.sum() < (1 if is_current else LEAST_FITTED) * is_known.size:
        raise InputError(
            f"obsm[{key!r}] has been replaced or damaged since gpunorm fitted it, in "
            f"{np.count_nonzero(~is_known):,} cells; as by joining samples that were embedded "
            "apart. Embed it again, and keep corrected or shortened scores under another key."
        )
    return _fit_from({**stored, "scores": scores}, "The AnnData")


def _verified_format(stored: Mapping[str, Any], place: str) -> int:
    """The number of the format, once the checksum is found right."""
    if "format_version" not in stored:
        raise InputError(f"{place} does not hold a stored fit, or only part of one.")
    if (number := int(np.asarray(stored["format_version"]))) <= FORMAT_VERSION:
        has_checksum = "checksum" in stored or number not in (1, 2)
        if has_checksum and str(np.asarray(stored["checksum"])) != sealed(stored)["checksum"]:
            raise ValueError("it does not match its checksum")
    if number > FORMAT_VERSION or str(stored["kind"]) not in FITS:
        raise InputError(
            f"{place} holds a fit in a newer format, from gpunorm {stored.get('version')}. Upgrade "
            "gpunorm to open it."
        )
    return number


def _fit_from(stored: Mapping[str, Any], place: str) -> Any:
    with _as_damage(place):
        if int(stored["format_version"]) == 1 and "model" in stored:
            stored = {**stored, "model": _from_format_1(str(stored["kind"]), stored["model"])}
        check_fit(fit := from_arrays(resolve_name(FITS[str(stored["kind"])]), stored))
    return fit


@contextmanager
def _as_damage(place: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except InputError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"it lacks its {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{place} holds a damaged fit ({cause}). Embed the cells again."
        ) from error


def _from_format_1(kind: str, model: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 kept the parts of a PCA's transform among the other fields of its model.

    Fields that no class has any longer are ignored, as are the fingerprints of fitted cells.
    """
    old: dict[str, Any] = dict(model)
    old |= {name: np.asarray(each) for name, each in old.items() if not isinstance(each, Mapping)}
    if kind == "embed":
        transform = {**old["saturation"], "class": "Saturation", "least_size": old["least_size"]}
        return old | {"transform": transform, "size_scales": np.array([1 / old["median_size"]])}
    inner: dict[str, Any] = {"columns": old["gene_columns"]}
    if kind == "residual_pca":
        transform = old | inner | {"class": "NullModel"}
        return old | {"transform": transform, "size_scales": old["trials"], "metric": "cosine"}
    if kind == "log_pca":
        genes = np.argsort(inner["columns"])[-len(old["mean"]) :]
        inner |= {"class": "LogValues", "genes": genes, "log": True}
        shifts = np.array([np.vstack([old["slopes"], each]) for each in old["intercepts"]])
        old["size_scales"] = np.array([old["divisor_per_size"]])
    else:
        shifts, forms = old["shifts"], np.zeros((1, len(old["mean"])), np.int32)
        inner |= {"class": "Residuals", "floors": old["floors"], "centres": old["centres"]}
        inner |= {"rates": np.exp(old["intercept"]), "dispersions": 1 / old["theta"]}
        inner |= {"clips": np.full(len(shifts), old["clip"]), "forms": forms}
    transform = {"class": "Affine", "inner": inner, "coefficients": shifts}
    transform["scales"] = np.ones_like(shifts[:, 0]) * old.get("scales", 1)
    transform["limits"] = np.full(len(shifts), old.get("limit", np.inf))
    return old | {"transform": transform}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in CLASSES:
            raise InputError(f"The file holds {module}.{name}, which is no part of a stored fit.")
        return resolve_name(f"{CLASSES[module, name]}:{name}")


def as_arrays(fit: Any) -> dict[str, Any]:
    header = {"kind": fit.kind, "format_version": FORMAT_VERSION, "version": __version__}
    return header | _plain(fit)


def sealed(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays with a checksum of their names, shapes and values, but not of their dtypes."""
    checksum = 0
    for name, value in sorted(dict(_flat(arrays), checksum=0).items()):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            content = array.astype("<f8").tobytes()
        else:
            content = "\0".join(map(str, array.ravel().tolist())).encode(errors="replace")
        checksum = zlib.crc32(content, zlib.crc32(f"{name}{array.shape}".encode(), checksum))
    return {**arrays, "checksum": f"crc32:{checksum:08x}"}


def name_of_fit(loadings: Any) -> str:
    """A name under which the cells that a fit has projected are noted."""
    return f"{zlib.crc32(np.asarray(loadings, '<f8').tobytes()):08x}"


def _plain(value: Any) -> Any:
    """A value as it is stored. None is left out, and labels that are not numbers become text."""
    if is_dataclass(value):
        parts = {each.name.lstrip("_"): getattr(value, each.name) for each in fields(value)}
        parts["class"] = type(value).__name__ if isinstance(value, Transform) else None
        return {name: _plain(part) for name, part in parts.items() if part is not None}
    if isinstance(value, list | np.ndarray):
        array = np.asarray(value, object if isinstance(value, list) else None)
        return array if array.dtype.kind in "biuf" else np.array([str(each) for each in array], str)
    return value.item() if isinstance(value, np.generic) else value


def from_arrays(kind: Any, arrays: Any) -> Any:
    """Undoes `_plain`. `kind` is a dataclass, or the type of one of its fields."""
    if get_origin(kind) is list:
        return [str(each) for each in np.asarray(arrays)]  # which loads a lazy one
    kind = next(iter(get_args(kind)), kind)  # as in `float | None`
    if kind is Transform:
        name = from_arrays(str, arrays["class"])
        kind = resolve_name(f"{TRANSFORMS[name]}:{name}")
    if not is_dataclass(kind):
        array = np.asarray(arrays)
        if array.dtype.kind in "OT":  # text from h5ad or zarr
            array = array.astype(object).astype(str)
        return array if array.ndim else array.item()
    hints, values = get_type_hints(kind), {}
    for name in (each.name for each in fields(kind)):
        if (key := name.lstrip("_")) in arrays:
            values[name] = from_arrays(hints[name], arrays[key])
        elif type(None) in get_args(hints[name]):
            values[name] = None
    return kind(**values)  # type: ignore[operator]


def score_checksums(scores: Any) -> np.ndarray:
    """A number for each cell, by which fitted scores are known after cells are dropped or moved."""
    bits = np.asarray(scores, np.float32).view(np.uint32)
    multipliers = np.uint32(0x9E3779B1) ** np.arange(bits.shape[1], dtype=np.uint32)
    return np.einsum("ij,j->i", bits, multipliers[::-1].copy())


def write_arrays(arrays: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes an npz file, whole or not at all, and under exactly that name."""
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise InputError(f"`path` must be the name of a file, not {path!r}.")
    partial = Path(path).with_name(f".gpunorm-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, **dict(_flat(arrays)))
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Could not write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def _flat(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    with np.load(path, allow_pickle=False) as file:
        for key in file:
            *groups, name = key.split("/")
            group = nested
            for each in groups:
                group = group.setdefault(each, {})
            group[name] = file[key]
    return nested


# What a stored fit must be like before a kernel may follow its indices and lengths.
# A checksum shows any change to a fit that has one. These rules also hold for those that have none.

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
