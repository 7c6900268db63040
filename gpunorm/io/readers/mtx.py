"""Matrix Market files with their names, as the pipelines write them and GEO holds them."""

import re
from pathlib import Path

import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError
from gpunorm.io.readers.assembly import Parts, Reading
from gpunorm.io.readers.features import (
    GENE_EXPRESSION,
    FeatureTypes,
    assemble_chosen,
    choose_genomes,
    join_genomes,
)
from gpunorm.io.readers.folders import files_in, find_matrices, only_matrix
from gpunorm.io.readers.genomes import genome_folders, genome_prefixes
from gpunorm.io.readers.mtx_files import companions
from gpunorm.io.readers.mtx_matrix import empty_like, read_matrix
from gpunorm.io.readers.mtx_names import read_cells, read_genes, read_names


def read_mtx(
    path: Path,
    *,
    genome: str | None = None,
    feature_types: FeatureTypes = GENE_EXPRESSION,
    cells_in_rows: bool | None = None,
    names_only: bool = False,
) -> Reading:
    """With `names_only`, the matrix is left empty."""
    matrices = find_matrices(path) if path.is_dir() else [path]
    folders = genome_folders(matrices)
    if len(folders) > 1 or genome in folders:
        matrices = [folders[name] for name in choose_genomes(folders, genome)]
        parts = [_read_files(matrix, cells_in_rows, names_only) for matrix in matrices]
        for matrix, (_, _, var, _) in zip(matrices, parts, strict=True):
            var["genome"] = matrix.parent.name
    else:
        parts = [_read_files(only_matrix(matrices), cells_in_rows, names_only)]
    X, obs, var = join_genomes([part[:3] for part in parts])
    notes = [note for part in parts for note in part[3]]
    return assemble_chosen(X, obs, var, notes, genome, feature_types)


def _read_files(matrix: Path, cells_in_rows: bool | None, names_only: bool) -> Parts:
    convention, cell_file, gene_file = companions(matrix)
    obs, var = read_cells(cell_file), _genes(gene_file)
    X = empty_like(matrix) if names_only else read_matrix(matrix)
    notes = [f"{convention.name}, {matrix}"]
    if convention.name == "alevin-fry" and _splits_by_splicing(var.index):
        n_genes = len(var) // 3
        X, var = sp.coo_matrix((X.data, (X.row, X.col % n_genes)), X.shape), var[:n_genes].copy()
        X.resize(X.shape[0], X.shape[1] // 3)
        notes.append("added up each gene's spliced, unspliced and ambiguous molecules")
    shapes = {True: (len(obs), len(var)), False: (len(var), len(obs))}
    usual = convention.cells_in_rows
    for in_rows in (usual, not usual) if cells_in_rows is None else (cells_in_rows,):
        if X.shape == shapes[in_rows]:
            return (X if in_rows else X.T).tocsr(), obs, var, notes
    raise InputError(
        f"{matrix} has {X.shape[0]:,} rows and {X.shape[1]:,} columns, but {gene_file.name} has "
        f"{len(var):,} lines and {cell_file.name} has {len(obs):,}. Remove any header or title "
        "line from these, and check that they are complete and belong to this matrix."
        + " Or leave out `cells_in_rows`."
        * (cells_in_rows is not None)
    )


def _genes(path: Path) -> pd.DataFrame:
    var = read_genes(path)
    symbols = files_in(path.parent).get(re.sub(r"\.txt(\.\w+)?$", ".names.txt", path.name.lower()))
    if symbols not in (None, path):  # as kb-python writes them
        var.index = pd.Index(read_names(symbols).iloc[:, 0].to_numpy())
    is_gene = (var["feature_types"] == GENE_EXPRESSION).to_numpy()
    if "genome" not in var and (genomes := genome_prefixes(var["gene_ids"][is_gene])) is not None:
        var["genome"] = ""
        var.loc[is_gene, "genome"] = genomes.to_numpy()
    return var


def _splits_by_splicing(names: pd.Index) -> bool:
    """alevin-fry's USA mode lists all genes three times."""
    genes = list(names[: len(names) // 3])
    return list(names) == [gene + suffix for suffix in ("", "-U", "-A") for gene in genes]
