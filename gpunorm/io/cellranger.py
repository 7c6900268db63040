"""Cell Ranger's h5 files, and the choice of feature types and genomes, which mtx files share."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Literal, TypeAlias

import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.io.headings import is_type_of_genes
from gpunorm.io.inputs import Reading, assemble, compact, hdf5_values
from gpunorm.matrix.checks.structure import check_indices, check_lengths, check_offsets
from gpunorm.matrix.disk.files import PARTS, read_flat

MATRIX_PARTS = {"barcodes", "data", "indices", "indptr", "shape"}
#: The columns of `var` that scanpy names otherwise than the file.
RENAMED = {"id": "gene_ids", "feature_type": "feature_types"}
#: None takes the genes, or all of a file that has none. False takes all, and suits any format.
FeatureTypes: TypeAlias = str | Sequence[str] | Literal[False] | None
#: The reader of one genome's matrix, `obs`, and `var`, with `feature_types` and any known `genome`.
Genome: TypeAlias = tuple[Callable[[], sp.csr_matrix], pd.DataFrame, pd.DataFrame]
GENE_EXPRESSION = "Gene Expression"
ALL = "all"


def read_cellranger(
    path: Path, *, genome: str | None = None, feature_types: FeatureTypes = None
) -> Reading:
    """Read an h5 file of any version of Cell Ranger."""
    with h5py.File(path, "r") as file:
        names = matrix_groups(file)
        notes = ["Cell Ranger h5"]
        if "features" not in file[names[0]] and len(names) > 1:
            names = choose_genomes(names, genome)
            notes += [f"genome {names[0]}"] * (len(names) == 1)
        parts = [_read_group(file[name]) for name in names]
    return assemble_chosen(parts, notes, genome, feature_types)


def matrix_groups(file: h5py.File) -> list[str]:
    """The file's groups with a matrix: one for each genome up to version 2, and just one since."""
    groups = {name: group for name, group in file.items() if isinstance(group, h5py.Group)}
    return [name for name, group in groups.items() if group.keys() >= MATRIX_PARTS]


def _read_group(group: h5py.Group) -> Genome:
    obs, var = pd.DataFrame(index=hdf5_values(group["barcodes"])), _features(group)
    n_genes, n_cells = map(int, group["shape"][()])
    if (n_cells, n_genes) != (len(obs), len(var)):
        raise InputError(
            f"{group.file.filename} is damaged: its matrix has {n_cells:,} cells and {n_genes:,} "
            f"features, but it names {len(obs):,} and {len(var):,}."
        )
    check_lengths(group["data"], group["indices"])
    check_offsets(group["indptr"][()], n_cells, len(group["data"]), "cell")
    return partial(_read_matrix, group.file.filename, group.name, (n_cells, n_genes)), obs, var


def _read_matrix(path: str, name: str, shape: tuple[int, int]) -> sp.csr_matrix:
    """Genes x cells in CSC is cells x genes in CSR."""
    with h5py.File(path, "r") as file:
        values, genes, offsets = (file[name][part] for part in PARTS)
        check_indices(genes := read_flat(genes, dtype=np.int32), shape[1], "gene")
        return sp.csr_matrix((compact(read_flat(values)), genes, offsets[()]), shape)


def _features(group: h5py.Group) -> pd.DataFrame:
    if "features" not in group:
        ids, names = hdf5_values(group["genes"]), hdf5_values(group["gene_names"])
        var = pd.DataFrame({"gene_ids": ids}, names)
        return var.assign(feature_types=GENE_EXPRESSION, genome=group.name.lstrip("/"))
    features = group["features"]
    columns = {
        RENAMED.get(name, name): _feature_column(dataset)
        for name, dataset in features.items()
        if getattr(dataset, "shape", None) == features["name"].shape and name != "_all_tag_keys"
    }
    return pd.DataFrame({"feature_types": GENE_EXPRESSION} | columns).set_index("name")


def _feature_column(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.dtype.kind != "S":
        return hdf5_values(dataset)
    return _decoded(dataset[()].tobytes(), dataset.dtype.itemsize).copy()


@lru_cache(maxsize=8)
def _decoded(texts: bytes, width: int) -> np.ndarray:
    """Decode texts of a fixed width. The samples of a study mostly have the same genes."""
    return np.array([text.decode() for text in np.frombuffer(texts, f"S{width}").tolist()], object)


def assemble_chosen(
    parts: Sequence[Genome], notes: list[str], genome: str | None, feature_types: FeatureTypes
) -> Reading:
    """Join Cell Ranger 1 and 2's part for each genome, and keep the chosen genome and types."""
    readers, (obs, *others), genes = zip(*parts, strict=True)
    if not all(obs.index.equals(each.index) for each in others):
        raise InputError("The genomes have different cells, so they cannot be joined. Choose one.")
    var = pd.concat(genes)
    of_genes = var["feature_types"].isin(filter(is_type_of_genes, var["feature_types"].unique()))
    var["feature_types"] = var["feature_types"].mask(of_genes, GENE_EXPRESSION)
    kept = _of_types(var["feature_types"], feature_types)
    left_out = var["feature_types"][~kept].value_counts()
    notes = [*notes, *(f"left out {n:,} {kind} features" for kind, n in left_out.items())]
    measured = [kind for kind in left_out.index if not re.search("Control|Codeword", kind)]
    if measured and feature_types is None:
        warn(
            f"Only the genes were read, and no features of the type {listed(measured)}. Choose "
            f"{ALL!r} or {GENE_EXPRESSION!r} with feature_types= (--feature-types in a command)."
        )
    if "genome" in var:
        # Antibodies and guides belong to no genome, or to a placeholder.
        is_gene = (var["feature_types"] == GENE_EXPRESSION).to_numpy() & (var["genome"] != "")
        present = list(var["genome"][kept & is_gene].unique())
        chosen = choose_genomes(present, genome)
        kept = kept & (~is_gene | var["genome"].isin(chosen)).to_numpy()
        if len(present) > 1:
            notes.append(f"genome {', '.join(chosen)}")
    elif genome not in (None, ALL):
        raise InputError(f"The genome {genome!r} was asked for, but the files name no genomes.")
    var = var if kept.all() else var[kept].copy()
    reading = assemble(sp.csr_matrix((len(obs), len(var))), obs, var, notes)
    return reading._replace(read_matrix=partial(_read_chosen, readers, kept))


def _read_chosen(readers: Sequence[Callable[[], sp.csr_matrix]], kept: np.ndarray) -> sp.csr_matrix:
    X = sp.hstack([read() for read in readers], format="csr") if readers[1:] else readers[0]()
    return X if kept.all() else X[:, kept]


def choose_genomes(present: Collection[str], genome: str | None) -> list[str]:
    if genome is None and len(present) > 1:
        raise InputError(
            f"There are several genomes: {listed(present)}. Choose one, or {ALL!r}, with genome= "
            "(--genome on the command line)."
        )
    if genome is None or genome == ALL:
        return list(present)
    if genome not in present:
        raise InputError(f"There is no genome {genome!r}. The genomes are: {listed(present)}.")
    return [genome]


def _of_types(types: pd.Series, wanted: FeatureTypes) -> np.ndarray:
    if wanted is None or wanted is False:
        wanted = GENE_EXPRESSION if wanted is None and (types == GENE_EXPRESSION).any() else ALL
    wanted = [wanted] if isinstance(wanted, str) else list(wanted)
    if wanted == [ALL]:
        return np.ones(len(types), bool)
    present = list(types.unique())
    if (missing := [kind for kind in wanted if kind not in present]) or not wanted:
        raise InputError(
            f"There are no features of the type {listed(missing)}, only of {listed(present)}. "
            f"Choose among those, or {ALL!r}, with feature_types= (--feature-types on the command "
            "line)."
        )
    return types.isin(wanted).to_numpy()
