"""Cell Ranger's h5 files: a group for each genome up to version 2, and one matrix since."""

from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError
from gpunorm.io.readers.assembly import Reading, compact, hdf5_values
from gpunorm.io.readers.features import (
    GENE_EXPRESSION,
    FeatureTypes,
    assemble_chosen,
    choose_genomes,
    join_genomes,
)
from gpunorm.matrix.structure import check_indices, check_lengths, check_offsets

MATRIX_PARTS = {"barcodes", "data", "indices", "indptr", "shape"}
#: The columns of `var` that scanpy names otherwise than the file.
RENAMED = {"id": "gene_ids", "feature_type": "feature_types"}


def is_cellranger(file: h5py.File) -> bool:
    return bool(_matrix_groups(file))


def read_cellranger(
    path: Path,
    *,
    genome: str | None = None,
    feature_types: FeatureTypes = GENE_EXPRESSION,
    names_only: bool = False,
) -> Reading:
    """With `names_only`, the matrix is left empty."""
    with h5py.File(path, "r") as file:
        names = _matrix_groups(file)
        notes = ["Cell Ranger h5"]
        if "features" not in file[names[0]] and len(names) > 1:
            names = choose_genomes(names, genome)
            notes += [f"genome {names[0]}"] * (len(names) == 1)
        X, obs, var = join_genomes([_read_group(file[name], names_only) for name in names])
    return assemble_chosen(X, obs, var, notes, genome, feature_types)


def _matrix_groups(file: h5py.File) -> list[str]:
    groups = {name: group for name, group in file.items() if isinstance(group, h5py.Group)}
    return [name for name, group in groups.items() if group.keys() >= MATRIX_PARTS]


def _read_group(
    group: h5py.Group, names_only: bool
) -> tuple[sp.csr_matrix, pd.DataFrame, pd.DataFrame]:
    obs, var = pd.DataFrame(index=hdf5_values(group["barcodes"])), _features(group)
    n_genes, n_cells = map(int, group["shape"][()])
    if (n_cells, n_genes) != (len(obs), len(var)):
        raise InputError(
            f"{group.file.filename} is damaged: its matrix has {n_cells:,} cells and {n_genes:,} "
            f"features, but it names {len(obs):,} and {len(var):,}."
        )
    if names_only:
        check_lengths(group["data"], group["indices"])
        check_offsets(group["indptr"][()], n_cells, len(group["data"]), "cell")
        return sp.csr_matrix((n_cells, n_genes)), obs, var
    # Genes x cells in CSC is cells x genes in CSR.
    arrays = compact(group["data"][()]), group["indices"][()], group["indptr"][()]
    check_lengths(*arrays[:2])
    check_offsets(arrays[2], n_cells, len(arrays[0]), "cell")
    check_indices(arrays[1], n_genes, "gene")
    return sp.csr_matrix(arrays, shape=(n_cells, n_genes)), obs, var


def _features(group: h5py.Group) -> pd.DataFrame:
    if "features" not in group:
        columns = {
            "gene_ids": hdf5_values(group["genes"]),
            "feature_types": GENE_EXPRESSION,
            "genome": group.name.lstrip("/"),
        }
        return pd.DataFrame(columns, index=hdf5_values(group["gene_names"]))
    features = group["features"]
    columns = {
        RENAMED.get(name, name): _of_genes(dataset)
        for name, dataset in features.items()
        if getattr(dataset, "shape", None) == features["name"].shape and name != "_all_tag_keys"
    }
    return pd.DataFrame({"feature_types": GENE_EXPRESSION} | columns).set_index("name")


def _of_genes(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.dtype.kind != "S":
        return hdf5_values(dataset)
    return _decoded(dataset[()].tobytes(), dataset.dtype.itemsize).copy()


@lru_cache(maxsize=8)
def _decoded(texts: bytes, width: int) -> np.ndarray:
    """The samples of a study mostly have the same genes."""
    return np.array([text.decode() for text in np.frombuffer(texts, f"S{width}").tolist()], object)
