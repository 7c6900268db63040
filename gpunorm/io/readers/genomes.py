"""Tells the genomes of a Cell Ranger matrix, which its mtx files do not declare."""

import re
from pathlib import Path

import pandas as pd

from gpunorm.io.readers.folders import files_in
from gpunorm.io.readers.mtx_names import read_genes

SPECIES = "hg|mm|rn|dm|ce|GRC[a-z]|Rnor_|BDGP|WBcel|danRer|galGal"
ASSEMBLY = re.compile(rf"({SPECIES})\d")
# Symbols, as in ACTB_ENSG00000075624, are shared by far fewer genes than a genome's name is.
LEAST_GENES = 50


def genome_prefixes(ids: pd.Series) -> pd.Series | None:
    """With several genomes, Cell Ranger starts every id with one, as in mm10___EGFP."""
    padded = ids.str.extract(r"^(.+?_+)ENS[A-Z]*G\d")[0].value_counts()
    known = [start for start, n in padded.items() if n >= LEAST_GENES or ASSEMBLY.match(start)]
    known = known or list(ids.str.extract(rf"^((?:{SPECIES})\d+_+)")[0].dropna().unique())
    if not known:
        return None
    # A genome without Ensembl's ids, such as a virus, is padded to the same width.
    starts = ids.str.extract(rf"^({'|'.join(map(re.escape, known))}|.{{{len(known[0]) - 1}}}_)")[0]
    return None if starts.isna().any() or starts.nunique() < 2 else starts.str.rstrip("_")


def genome_folders(matrices: list[Path]) -> dict[str, Path]:
    """Cell Ranger 1 and 2 write a folder with a genes.tsv for each genome, and name it so."""
    folders = {matrix.parent.name: matrix for matrix in matrices}
    are_siblings = len({matrix.parent.parent for matrix in matrices}) == 1
    are_old = all("genes.tsv" in files_in(matrix.parent) for matrix in matrices)
    if not (are_siblings and are_old and len(folders) == len(matrices)):
        return {}
    return folders if len(folders) == 1 or _are_genomes(folders) else {}


def _are_genomes(folders: dict[str, Path]) -> bool:
    """Samples are also called mm10_WT and mm10_KO, or dm1 and dm2, but share a species."""
    species = {found[1] for name in folders if (found := ASSEMBLY.match(name))}
    if len(species) == len(folders) and not re.search("[-_ ][A-Za-z]", "".join(folders)):
        return True
    files = {name: files_in(matrix.parent)["genes.tsv"] for name, matrix in folders.items()}
    return all(
        read_genes(file)["gene_ids"].str.startswith(f"{name}_").all()
        for name, file in files.items()
    )
