"""What the headings and names in a table of text say about its rows and columns."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from gpunorm.base.errors import InputError, listed

#: Beyond this, a table with the headings of genes and of cells has a column a gene after all.
MOST_COLUMNS_WHEN_LONG = 10


def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    """A test for headings in any case. A space stands for any mark between words, or for none."""
    return re.compile(rf"[#\s]*({pattern.replace(' ', '[-_. ]?')})", re.IGNORECASE).fullmatch


_ID = "( (ids?|names?|symbols?|index|idx|num(ber)?|label))*"
#: The headings of a column that names the genes, names the cells, or could do either.
names_genes = _matcher(
    rf"((ensembl|external|entrez|ncbi|hgnc|hugo|mgi) )?(genes?|features?|symbols?){_ID}"
    rf"|(ensembl|entrez|hgnc|transcript|target|tracking|probe|var){_ID}|bioproduct"
    r"|genes?[/\\]cells?"
)
names_cells = _matcher(
    rf"(cells?|(cell )?(barcodes?|bc)|spots?|(bc )?wells?|nucleus|beads?|obs|entity|cb){_ID}"
    r"|cells?[/\\]genes?"
)
names_either = _matcher(rf"(row|samples?|x|v1|no\.|id_ref|unnamed: 0(\.\d)?)?{_ID}")
#: The headings of numbers that describe a gene or a cell.
describes_genes = _matcher(
    r"([a-z]* ([a-z]+ )?length|pos|stop|(gene|exon) size|base mean|n cells|gene (id )?version"
    r"|([a-z]+[-_.\s]|tx|cds|chrom)?(len|width|start|end|position|tss|strand)( pos(ition)?)?"
    r"|(chr|chrom|chromosome|seqnames?)(.scaffold)?( name)?|tpm|[fr]pkm"
    r"|([a-z]+[-_.%\s]+)*gc( (content|percent(age)?|pct|fraction|%))?)( (bp|kb)| \(.*\)|\.\.bp\.)?"
)
describes_cells = _matcher(
    rf"(fov|field of view|slide|tile|section|region|batch|plate|sample|donor|patient){_ID}"
    rf"|((seurat )?clusters?|leiden|louvain|cell type|replicate|time point|day|age){_ID}"
    r"|(cell |nucleus )?(area|volume|width|height)|size factors?|lib(rary)? size|(umap|t sne) \d"
    r"|(center|centroid|global|local|min|max) [xyz]( .*)?|[xyz] (centroid|coord|global|local).*"
    r"|[xyz][-_.\s](um|px|pos)|(array|image) (row|col)|pxl_.*|in tissue"
    r"|n (counts?|features?|genes?|umis?)([-_.\s].*)?|total (counts|umis?|mrna.*)"
    r"|(percent|pct)[-_.\s]\D.*"  # but pct-1 is a worm's gene
)
#: The headings of the counts in a table with a line for each gene of each cell.
is_count = _matcher(
    r"(umi |mid |read )?counts?|(n )?umis?|n|freq|values?|(rsec adjusted )?molecules"
)
is_total = _matcher(r"(grand |row |col )?(totals?|sums?|mean|average)")
#: The type of a feature that is a gene, as one without a type is.
is_type_of_genes = _matcher(r"gene\W?( expression)?|gex|rna|<?n/?a>?|nan|none|unknown|")

#: Names that show by themselves that they are those of cells, or of genes.
BARCODE = re.compile(r"[ACGT]{12}")
GENE_ID = re.compile(r"ENS[A-Z]*[GT]\d{6}|FBgn\d|WBGene\d|^ERCC[-._]\d{5}")
COMMON_GENE = re.compile(r"actb|gapdh|malat1|b2m|mt-\w+|rp[ls]\d+|blank-\d+", re.IGNORECASE)
#: Names that only hint at it. A symbol's group is its stem.
SYMBOL = re.compile(r"([A-Za-z]{2,})[-.A-Za-z\d]{0,8}")
_hints_at_gene = _matcher(r"(g|genes?|features?|peaks?|markers?|probes?|chr[a-z]?) \d.*")
_hints_at_cell = _matcher(r"(c|s|v|srr|err|gsm) \d.*|.*(cell|spot|well|sample|plate|\.bam).*")
#: A table whose orientation is in doubt may be a panel's, if it has so many rows and fewer columns.
ROWS_OF_A_PANEL = range(10, 5000)
CHOICE_OF_ROWS = "Choose with cells_in_rows=True or False (--cells-in-rows or --genes-in-rows)."


def names_an_axis(heading: str) -> bool:
    return bool(names_genes(heading) or names_cells(heading))


def heads_names(heading: str) -> bool:
    return bool(names_an_axis(heading) or names_either(heading))


def axis_of_heading(heading: str) -> str | None:
    """Whether the column with this heading names or describes "genes" or "cells"."""
    if names_either(heading):
        return None
    if names_genes(heading) or describes_genes(heading):
        return "genes"
    return "cells" if names_cells(heading) or describes_cells(heading) else None


def has_cells_in_rows(heading: str, rows: Sequence[str], columns: Sequence[str]) -> bool | None:
    """Whether the rows are cells, by their heading and the names. None if nothing shows it."""
    findings = [(axis, f"the heading {heading!r}")] if (axis := axis_of_heading(heading)) else []
    if axis := axis_of_names(tuple(rows)):
        findings.append((axis, f"the names of the rows, such as {rows[0]!r},"))
    if axis := axis_of_names(tuple(columns)):
        other = "cells" if axis == "genes" else "genes"
        findings.append((other, f"the names of the columns, such as {columns[0]!r},"))
    evidence = dict(findings)
    if len(evidence) > 1:
        raise InputError(
            f"By {evidence['cells']} its rows are cells, but by {evidence['genes']} they are "
            f"genes. {CHOICE_OF_ROWS}"
        )
    return "cells" in evidence if evidence else None


def may_describe_cells(header: Sequence[str], rows: Sequence[str]) -> bool:
    """Whether the names of a few rows, or the first headings, are like those of cells' metadata."""
    is_headed = any(axis_of_heading(heading) == "cells" for heading in header[:3])
    return is_headed or all(BARCODE.search(name) or _hints_at_cell(name) for name in rows)


@lru_cache(maxsize=2)  # the files of a plate list the same genes
def axis_of_names(names: tuple[str, ...]) -> str | None:
    for axis, pattern in ("genes", GENE_ID), ("cells", BARCODE):
        if 2 * sum(bool(pattern.search(name)) for name in names) > len(names):
            return axis
    return "genes" if any(map(COMMON_GENE.fullmatch, names)) else None


def require_genes_in_rows(rows: Sequence[str], columns: Sequence[str]) -> None:
    """Without sure signs, the rows are genes as usual only if their names or their number fit."""
    lead = _likeness_to_genes(rows) - _likeness_to_genes(columns)
    if lead < 0 or (lead == 0 and len(rows) in ROWS_OF_A_PANEL and len(rows) > len(columns) > 1):
        raise InputError(
            f"Nothing shows for sure whether its rows ({listed(rows, 3)}) or its columns "
            f"({listed(columns, 3)}) are the cells. {CHOICE_OF_ROWS}"
        )


def _likeness_to_genes(names: Sequence[str]) -> int:
    """From -1 to 1. Symbols differ in stem and length, whereas cells are named by a pattern."""
    names = names[:: len(names) // 500 + 1]
    for likeness, hints in (1, _hints_at_gene), (-1, _hints_at_cell):
        if 2 * sum(bool(hints(name)) for name in names) > len(names):
            return likeness
    stems = [found[1] for name in names if (found := SYMBOL.fullmatch(name))]
    return int(2 * len(stems) > len(names) and len(set(stems)) > 2 and len({*map(len, names)}) > 1)
