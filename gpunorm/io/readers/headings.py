"""What the headings and names in a table of counts say about it."""

import re
from collections.abc import Sequence

import pandas as pd

from gpunorm.base.errors import InputError


def _heading(pattern: str) -> re.Pattern[str]:
    """In any case. A space in the pattern stands for any mark between words, or for none."""
    return re.compile(rf"[#\s]*({pattern.replace(' ', '[-_. ]?')})", re.IGNORECASE)


_ID = "( (ids?|names?|symbols?|index|idx|num(ber)?|label))*"
#: The headings of a column that names the genes, names the cells, or could do either.
GENE = _heading(
    rf"((ensembl|external|entrez|ncbi|hgnc|hugo|mgi) )?(genes?|features?|symbols?){_ID}"
    rf"|(ensembl|entrez|hgnc|transcript|target|tracking|probe|var){_ID}|bioproduct"
    r"|genes?[/\\]cells?"
)
CELL = _heading(
    rf"(cells?|(cell )?(barcodes?|bc)|spots?|(bc )?wells?|nucleus|beads?|obs|entity|cb){_ID}"
    r"|cells?[/\\]genes?"
)
EITHER = _heading(rf"(row|samples?|x|v1|no\.|id_ref|unnamed: 0(\.\d)?)?{_ID}")
#: The headings of numbers that describe a gene or a cell.
GENE_FACT = _heading(
    r"([a-z]* ([a-z]+ )?length|pos|stop|(gene|exon) size|base mean|n cells|gene (id )?version"
    r"|([a-z]+[-_.\s]|tx|cds|chrom)?(len|width|start|end|position|tss|strand)( pos(ition)?)?"
    r"|(chr|chrom|chromosome|seqnames?)(.scaffold)?( name)?|tpm|[fr]pkm"
    r"|([a-z]+[-_.%\s]+)*gc( (content|percent(age)?|pct|fraction|%))?)( (bp|kb)| \(.*\)|\.\.bp\.)?"
)
CELL_FACT = _heading(
    rf"(fov|field of view|slide|tile|section|region|batch|plate|sample|donor|patient){_ID}"
    rf"|((seurat )?clusters?|leiden|louvain|cell type|replicate|time point|day|age){_ID}"
    r"|(cell |nucleus )?(area|volume|width|height)|size factors?|lib(rary)? size|(umap|t sne) \d"
    r"|(center|centroid|global|local|min|max) [xyz]( .*)?|[xyz] (centroid|coord|global|local).*"
    r"|[xyz][-_.\s](um|px|pos)|(array|image) (row|col)|pxl_.*|in tissue"
    r"|n (counts?|features?|genes?|umis?)([-_.\s].*)?|total (counts|umis?|mrna.*)"
    r"|(percent|pct)[-_.\s]\D.*"  # but pct-1 is a worm's gene
)
#: The headings of the counts in a table with a line for each gene of each cell.
COUNT = _heading(r"(umi |mid |read )?counts?|(n )?umis?|n|freq|values?|(rsec adjusted )?molecules")
TOTAL = _heading(r"(grand |row |col )?(totals?|sums?|mean|average)")

BARCODE = re.compile(r"[ACGT]{12}")
GENE_ID = re.compile(r"ENS[A-Z]*[GT]\d{6}|FBgn\d|WBGene\d|^ERCC[-._]\d{5}")
COMMON_GENE = re.compile(r"actb|gapdh|malat1|b2m|mt-\w+|rp[ls]\d+|blank-\d+", re.IGNORECASE)


def heads_names(heading: str) -> bool:
    return any(kind.fullmatch(heading) for kind in (GENE, CELL, EITHER))


def axis_of_heading(heading: str) -> str | None:
    """Whether the column with this heading names or describes "genes" or "cells"."""
    if EITHER.fullmatch(heading):
        return None
    if GENE.fullmatch(heading) or GENE_FACT.fullmatch(heading):
        return "genes"
    return "cells" if CELL.fullmatch(heading) or CELL_FACT.fullmatch(heading) else None


def _axis_of_names(names: Sequence[str]) -> str | None:
    for axis, pattern in ("genes", GENE_ID), ("cells", BARCODE):
        if 2 * sum(bool(pattern.search(name)) for name in names) > len(names):
            return axis
    return "genes" if any(map(COMMON_GENE.fullmatch, names)) else None


def has_cells_in_rows(heading: str, rows: Sequence[str], columns: Sequence[str]) -> bool | None:
    """By the heading of the rows' names, and by the names. None if nothing shows it."""
    findings = [(axis, f"the heading {heading!r}")] if (axis := axis_of_heading(heading)) else []
    if axis := _axis_of_names(rows):
        findings.append((axis, f"the names of the rows, such as {rows[0]!r},"))
    if axis := _axis_of_names(columns):
        other = "cells" if axis == "genes" else "genes"
        findings.append((other, f"the names of the columns, such as {columns[0]!r},"))
    evidence = dict(findings)
    if len(evidence) > 1:
        raise InputError(
            f"By {evidence['cells']} its rows are cells, but by {evidence['genes']} they are "
            "genes. Choose with cells_in_rows=True or False (--cells-in-rows or --genes-in-rows)."
        )
    return "cells" in evidence if evidence else None


def are_numbers(column: pd.Series) -> bool:
    return bool(column.str.fullmatch(r"-?[\d.]+").all())


def are_names(column: pd.Series) -> bool:
    """Names seldom repeat, unlike types, samples and chromosomes."""
    given = column[~column.isin(["", "NA"])]
    return 2 * given.nunique() > len(given)


def is_numbering(values: Sequence[str]) -> bool:
    """As pandas and R number the rows."""
    first = int(values[0] == "1")
    return all(value == str(number) for number, value in enumerate(values, first))
