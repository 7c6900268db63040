"""Finds the files that name the rows and columns of a Matrix Market file."""

import re
from dataclasses import dataclass
from pathlib import Path

from gpunorm.base.errors import InputError
from gpunorm.io.readers.compression import plain_name
from gpunorm.io.readers.folders import files_in


@dataclass(frozen=True)
class Convention:
    name: str
    #: Patterns for the part of a file's name that tells its role. The rest must be alike.
    matrix: str
    cells: str
    genes: str
    #: For a square matrix, whose shape does not tell.
    cells_in_rows: bool


CONVENTIONS = [
    Convention("alevin-fry", "quants_mat", "quants_mat_rows", "quants_mat_cols", True),
    Convention("Parse", "count_matrix|dge", "cell_metadata", "all_genes|genes", True),
    Convention(
        "kb-python",
        r"(?<=cells_x_genes)(\.\w+)?$|(?<=cells_x_features)$|(?<=spliced)$",
        r"\.barcodes",
        r"\.genes",
        True,
    ),
    Convention(
        "Matrix Market",
        r"((raw|umi|gene)[-_.]?)?(counts?[-_.]?)?matrix|counts?|$",
        r"(cell[-_.]?)?barcodes?|cells|cell[-_.]?(names|ids)",
        r"features|genes|gene[-_.]?(names|ids)",
        False,
    ),
]


def companions(matrix: Path) -> tuple[Convention, Path, Path]:
    """The files of the cells and of the genes."""
    stem = plain_name(matrix).lower().removesuffix(".mtx")
    tables = {
        name.rpartition(".")[0]: path
        for name, path in files_in(matrix.parent).items()
        if name.endswith((".tsv", ".txt", ".csv"))
    }
    lacking = "barcodes"
    for convention in CONVENTIONS:
        if rests := _rests(stem, convention.matrix):
            # STARsolo's variants, such as UniqueAndMult-EM.mtx, share the plain barcodes.tsv.
            rests += [stem, ""] * ("matrix" not in stem and not convention.cells_in_rows)
            cells, genes = (
                _alike(rests, tables, role) for role in (convention.cells, convention.genes)
            )
            # On GEO, the samples of a series may share one list of genes.
            shared = [name for name in tables if re.match(rf"gse\d+_({convention.genes})$", name)]
            if genes is None and len(shared) == 1:
                genes = tables[shared[0]]
            if cells and genes:
                return convention, cells, genes
            lacking = "features" if cells else "barcodes"
    example = stem.replace("matrix", lacking) if "matrix" in stem else f"{stem}_{lacking}"
    raise InputError(
        f"{matrix} has no file of {lacking} beside it. Put {example}.tsv, plain or gzipped, into "
        "the same folder."
    )


def _alike(rests: list[str], tables: dict[str, Path], role: str) -> Path | None:
    matches = (
        path for rest in rests for name, path in tables.items() if rest in _rests(name, role)
    )
    return next(matches, None)


def _rests(name: str, role: str) -> list[str]:
    """What is left of the name without each mention of the role, and without marks at the cut."""
    cuts = (name[: found.start()] + "/" + name[found.end() :] for found in _mentions(name, role))
    return [re.sub(r"[-_.]*/[-_.]*", "", cut) for cut in cuts]


def _mentions(name: str, role: str) -> list[re.Match[str]]:
    pattern = re.compile(role)
    return [found for start in range(len(name) + 1) if (found := pattern.match(name, start))]
