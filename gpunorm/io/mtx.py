"""Matrix Market files with their names, as the pipelines write them and GEO holds them."""

import codecs
import io
import re
from functools import partial
from itertools import product
from pathlib import Path
from typing import IO, Any, NamedTuple

import pandas as pd
import scipy.io
import scipy.sparse as sp
from anndata.utils import make_index_unique

from gpunorm.base.errors import InputError
from gpunorm.io import headings, inputs
from gpunorm.io.cellranger import GENE_EXPRESSION, FeatureTypes, assemble_chosen, choose_genomes
from gpunorm.io.inputs import Parts, Reading, annotations, files_in, plain_name
from gpunorm.io.text_layout import are_names, are_numbers, fields_of, is_numbering, read_lines

#: The columns of genes as Cell Ranger orders them, and what a header may call them.
GENE_COLUMNS = {"gene_ids": r"ids?$", "name": r"name|symbol", "feature_types": r"^feature.?types?$"}
TYPE_OF_GENES = r"(?i)gene\Wexpression"
#: The names of genome assemblies start with one of these, and go on with a number.
SPECIES = "hg|mm|rn|dm|ce|GRC[a-z]|Rnor_|BDGP|WBcel|danRer|galGal"
ASSEMBLY = re.compile(rf"({SPECIES})\d")
# Symbols, as in ACTB_ENSG00000075624, are shared by far fewer genes than a genome's name is.
LEAST_GENES = 50
#: The last table of genes, by its file's content. Samples mostly repeat it, and it parses slowly.
_last_genes: dict[tuple[bytes, bool], pd.DataFrame] = {}


class Convention(NamedTuple):
    """How a pipeline names its matrix, and the files of its cells and genes."""

    name: str
    #: Patterns for the part of a file's name that tells its role. The rest must be alike.
    matrix: str
    cells: str
    genes: str
    #: Its orientation decides for a square matrix, whose shape does not tell.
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


def read_mtx(
    path: Path,
    *,
    genome: str | None = None,
    feature_types: FeatureTypes = None,
    cells_in_rows: bool | None = None,
) -> Reading:
    """Read an mtx file or a pipeline's folder."""
    matrices = inputs.find_matrices(path) if path.is_dir() else [path]
    folders = genome_folders(matrices)
    if by_genome := len(folders) > 1 or genome in folders:
        matrices = [folders[name] for name in choose_genomes(folders, genome)]
    parts, notes = [], []
    for matrix in matrices if by_genome else [inputs.only_matrix(matrices)]:
        read, obs, var, own = _read_files(matrix, cells_in_rows)
        parts.append((read, obs, var.assign(genome=matrix.parent.name) if by_genome else var))
        notes += own
    return assemble_chosen(parts, notes, genome, feature_types)


def _read_files(matrix: Path, cells_in_rows: bool | None) -> Parts:
    convention, cell_file, gene_file = companions(matrix)
    obs, var = _read_cells(cell_file), _gene_table(gene_file)
    with inputs.open_bytes(matrix) as file:
        shape = scipy.io.mminfo(io.BytesIO(_head(file, matrix)))[:2]
    if sorted(shape) != sorted([len(obs), len(var)]):  # a first name may look like a header
        tables = product([obs, _read_cells(cell_file, False)], [var, _gene_table(gene_file, False)])
        obs, var = next((t for t in tables if sorted(map(len, t)) == sorted(shape)), (obs, var))
    notes = [f"{convention.name}, {matrix}"]
    # alevin-fry's USA mode lists every gene three times.
    genes = var.index[: len(var) // 3] if convention.name == "alevin-fry" else ()
    tripled = [gene + end for end in ("", "-U", "-A") for gene in genes]
    if is_tripled := len(var) == len(tripled) and list(var.index) == tripled:
        shape, var = (shape[0], shape[1] // 3), var[: len(genes)].copy()
        notes.append("added up each gene's spliced, unspliced and ambiguous molecules")
    shapes = {True: (len(obs), len(var)), False: (len(var), len(obs))}
    usual = convention.cells_in_rows
    for in_rows in (usual, not usual) if cells_in_rows is None else (cells_in_rows,):
        if shape == shapes[in_rows]:
            return partial(_read_matrix, matrix, in_rows, is_tripled), obs, var, notes
    hint = "" if cells_in_rows is None else " Or leave out `cells_in_rows`."
    raise InputError(
        f"{matrix} has {shape[0]:,} rows and {shape[1]:,} columns, but {gene_file.name} has "
        f"{len(var):,} lines and {cell_file.name} has {len(obs):,}. Remove any header or title "
        f"line from these, and check that they are complete and belong to this matrix.{hint}"
    )


def _read_matrix(path: Path, cells_in_rows: bool, is_tripled: bool) -> sp.csr_matrix:
    """Read the values with SciPy, which must be kept from dropping part of a number."""
    with inputs.open_bytes(path) as file:
        entries = _Entries(_head(file, path), file, path)
        try:
            X = sp.coo_matrix(scipy.io.mmread(io.BufferedReader(entries, 1 << 20), spmatrix=False))
        finally:
            if entries.failure is not None:
                raise entries.failure
    X.data = inputs.compact(X.data)
    if is_tripled:
        X = sp.coo_matrix((X.data, (X.row, X.col % (n := X.shape[1] // 3))), (X.shape[0], n))
    return (X if cells_in_rows else X.T).tocsr()


def _head(file: IO[bytes], path: Path) -> bytes:
    """The file's banner, size and first entry, checked and made fit for SciPy."""
    banner = file.readline(1000).removeprefix(codecs.BOM_UTF8)
    words = banner.lower().split()
    if len(words) != 5 or words[0].lstrip(b"%") != b"matrixmarket" or b"complex" in words:
        raise InputError(
            f"{path} must start with a line like '%%MatrixMarket matrix coordinate integer "
            f"general', in plain ASCII, but starts with {banner[:60]!r}."
        )
    lines = (line for line in file if line.strip() and not line.lstrip().startswith(b"%"))
    size, entry = next(lines, b""), next(lines, b"")
    if len(entry.split()) > 3 or b"," in entry:
        raise InputError(
            f"An entry of {path} must be a row, a column and one plain number, but the first is "
            f"{entry.strip()[:60]!r}."
        )
    # Asked for integers, SciPy reads both 1.5 and R's 1e+05 as 1.
    words[0], words[3] = b"%%MatrixMarket", b"pattern" if words[3] == b"pattern" else b"real"
    return b" ".join(words) + b"\n" + size + entry


class _Entries(io.RawIOBase):
    """The head, the file's rest and a line end. It keeps any failure from SciPy's C++ code."""

    failure: Exception | None = None

    def __init__(self, head: bytes, rest: IO[bytes], path: Path) -> None:
        self._parts, self._path = [io.BytesIO(head), rest, io.BytesIO(b"\n")], path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = b""
        try:
            while self._parts and not (piece := self._parts[0].read(len(buffer))):
                del self._parts[0]
            if b"," in piece:
                raise InputError(f"{self._path} has numbers with commas. Write them as 1234.5.")
        except Exception as error:
            self.failure, self._parts = error, self._parts[-1:]
            return self.readinto(buffer)
        buffer[: len(piece)] = piece
        return len(piece)


# The files that name the cells and the genes.


def companions(matrix: Path) -> tuple[Convention, Path, Path]:
    """The naming convention that a matrix follows, and the files of its cells and of its genes."""
    stem = plain_name(matrix).lower().removesuffix(".mtx")
    # Among thousands of files, only those with the matrix's first number, or none, are compared.
    number = re.sub(r"\D*(\d*).*", r"\1", stem, count=1)
    files = files_in(matrix.parent, rf"gse|\D*({number}|(bz2)?$)")
    tables = {name[:-4]: files[name] for name in files if name.endswith((".tsv", ".txt", ".csv"))}
    lacking = "barcodes"
    for convention in CONVENTIONS:
        if rests := _rests(stem, convention.matrix):
            # STARsolo's variants, such as UniqueAndMult-EM.mtx, share the plain barcodes.tsv.
            rests += [stem, ""] * ("matrix" not in stem and not convention.cells_in_rows)
            cells = _alike(rests, tables, convention.cells)
            genes = _alike(rests, tables, convention.genes)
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
    """The first table whose name mentions the role, and is otherwise like that of the matrix."""
    found = (path for rest in rests for name, path in tables.items() if rest in _rests(name, role))
    return next(found, None)


def _rests(name: str, role: str) -> list[str]:
    """What is left of the name without each mention of the role, and without marks at the cut."""
    mentions = (re.compile(role).match(name, start) for start in range(len(name) + 1))
    cuts = (name[: found.start()] + "/" + name[found.end() :] for found in mentions if found)
    return [re.sub(r"[-_.]*/[-_.]*", "", cut) for cut in cuts]


def _read_cells(path: Path, may_have_header: bool = True) -> pd.DataFrame:
    table = _read_names(path, may_have_header, r'\s*("|\d+\s+\S+$)')
    names = _best_names(table)
    return annotations(table.drop(columns=names.name), names)


def _gene_table(path: Path, may_have_header: bool = True) -> pd.DataFrame:
    """The table of genes, with the symbols of a separate file, and the genomes that ids show."""
    with inputs.open_bytes(path) as file:
        key = file.read(), may_have_header
    if (known := _last_genes.get(key)) is None:
        known = _with_genomes(_read_genes(path, may_have_header))
        _last_genes.clear()
        _last_genes[key] = known
    var = known.copy()
    name = plain_name(path).lower().removesuffix(".txt") + ".names.txt"  # as kb-python writes it
    if symbols := files_in(path.parent, re.escape(name)).get(name):
        var.index = pd.Index(_read_names(symbols, False).iloc[:, 0].to_numpy())
    return var


def _with_genomes(var: pd.DataFrame) -> pd.DataFrame:
    is_gene = (var["feature_types"] == GENE_EXPRESSION).to_numpy()
    if "genome" not in var and (genomes := _genome_prefixes(var["gene_ids"][is_gene])) is not None:
        var["genome"] = ""
        var.loc[is_gene, "genome"] = genomes.to_numpy()
    return var


def _read_genes(path: Path, may_have_header: bool = True) -> pd.DataFrame:
    table = _read_names(path, may_have_header, r'\s*("|\d+\s|\w*\d[\w.]*\s)')
    if table.columns[0] == "column_1":
        table = _by_place(table)
    for ours, pattern in GENE_COLUMNS.items():
        found = [name for name in table if re.search(pattern, name, re.IGNORECASE)]
        found = [name for name in found if not headings.describes_genes(name)]  # such as seqnames
        if found and ours not in table:
            table = table.rename(columns={found[0]: ours})
    best = _best_names(table)
    ids = table.get("gene_ids", best)
    names = table.pop("name") if "name" in table else best
    is_missing = (names == "") | ((names == "NA") & names.duplicated(keep=False))
    types = table.get("feature_types", pd.Series("", table.index))
    types = types.mask(types.map(headings.is_type_of_genes).notna(), GENE_EXPRESSION)
    table = table.drop(columns="", errors="ignore") if best.name == "" else table
    return annotations(table.assign(gene_ids=ids, feature_types=types), names.mask(is_missing, ids))


def _best_names(table: pd.DataFrame) -> pd.Series:
    """The column that is likeliest to hold the names."""

    def rank(column: pd.Series) -> tuple[bool, ...]:
        is_headed = headings.names_an_axis(column.name)
        if are_numbers(column):
            return are_names(column) and (is_headed or column.name == table.columns[0]), is_headed
        return are_names(column), headings.heads_names(column.name), True

    return max((column for _, column in table.items()), key=rank)


def _by_place(table: pd.DataFrame) -> pd.DataFrame:
    """Head the columns in Cell Ranger's order of id, name and type, where their values agree."""
    first, *others = (column for _, column in table.items())
    roles = {first.name: "gene_ids"}
    for place, column in enumerate(others[:2], 1):
        is_text = not are_numbers(column)
        if place == 1 and is_text and are_names(column):
            is_id = headings.GENE_ID.match
            is_turned = all(map(is_id, column)) and not any(map(is_id, first))
            roles[column.name] = "name"
            if is_turned and not are_numbers(first):
                roles = {first.name: "name", column.name: "gene_ids"}
        elif column.str.fullmatch(TYPE_OF_GENES).any() or (
            place == 2 and is_text and not (column == "protein_coding").any()
        ):
            return table.rename(columns=roles | {column.name: "feature_types"})
    return table.rename(columns=roles)


def _read_names(path: Path, may_have_header: bool, split_at_spaces: str = '"') -> pd.DataFrame:
    """A file of names as a table of text, without its header line or row numbers.

    Names may hold spaces, so those separate columns only if all lines match `split_at_spaces`.
    """
    try:
        if not (lines := read_lines(path)):
            raise InputError("It is empty.")
        texts = list(lines.values())[len(lines) > 2 :]  # R's header is one field short
        separator = next((each for each in "\t,;" if all(each in text for text in texts)), "\t")
        if separator not in texts[0] and all(re.match(split_at_spaces, text) for text in texts):
            words = pd.Series(texts).str.split(n=1, expand=True).fillna("")
            if texts[0].startswith('"') or all(are_names(words[each]) for each in words):
                separator = " "
        rows = fields_of(lines, separator)
    except InputError as error:
        raise InputError(f"Could not read {path}. {error}") from None
    if is_short := set(map(len, rows[1:])) == {len(rows[0]) + 1}:
        rows[0] = ("", *rows[0])
    table = pd.DataFrame(rows, dtype=object).fillna("")
    table = table.loc[:, (table != "").any()]
    header = list(table.iloc[0])
    if has_header := is_short or (may_have_header and _is_header(header, table.iloc[1:, 0])):
        table = table.iloc[1:]
    is_filler = table.shape[1] > 1 and (not has_header or headings.names_either(header[0]))
    later = (column for _, column in table.iloc[:, 1:].items())
    if is_filler and is_numbering(table.iloc[:, 0].array) and any(map(are_names, later)):
        table, header = table.iloc[:, 1:], header[1:]
    if not has_header or is_numbering(header) or header[0] in ("V1", "X1"):
        header = [f"column_{place + 1}" for place in range(len(header))]
    return table.set_axis(make_index_unique(pd.Index(header, dtype=object)), axis=1)


def _is_header(fields: list[str], below: pd.Series) -> bool:
    """Whether the first line is a header. A mistake here shows in the number of names."""
    if fields[0] == "0" and is_numbering(fields):  # as pandas heads columns without names
        return not are_numbers(below)
    is_heading = any(map(headings.names_an_axis, fields)) or headings.names_either(fields[0])
    return bool(is_heading) and not below.empty


# The genomes of a Cell Ranger matrix, which its mtx files do not declare.


def _genome_prefixes(ids: pd.Series) -> pd.Series | None:
    """Each gene's genome, if there are several, which then start the ids, as in mm10___EGFP."""
    padded = ids.str.extract(r"^(.+?_+)ENS[A-Z]*G\d")[0].value_counts()
    known = [start for start, n in padded.items() if n >= LEAST_GENES or ASSEMBLY.match(start)]
    known = known or list(ids.str.extract(rf"^((?:{SPECIES})\d+_+)")[0].dropna().unique())
    if not known:
        return None
    # A genome without Ensembl's ids, such as a virus, is padded to the same width.
    starts = ids.str.extract(rf"^({'|'.join(map(re.escape, known))}|.{{{len(known[0]) - 1}}}_)")[0]
    return None if starts.isna().any() or starts.nunique() < 2 else starts.str.rstrip("_")


def genome_folders(matrices: list[Path]) -> dict[str, Path]:
    """The matrices by genome, if they lie in the folders that Cell Ranger 1 and 2 name so."""
    folders = {matrix.parent.name: matrix for matrix in matrices}
    are_siblings = len({matrix.parent.parent for matrix in matrices}) == 1
    are_old = all("genes.tsv" in files_in(matrix.parent, "genes") for matrix in matrices)
    if not (are_siblings and are_old and len(folders) == len(matrices)):
        return {}
    # Samples such as mm10_WT and mm10_KO are no genomes: they share their species.
    species = {found[1] for name in folders if (found := ASSEMBLY.match(name))}
    is_named = len(species) == len(folders) and not re.search("[-_ ][A-Za-z]", "".join(folders))
    tables = ((name, _read_genes(files_in(at.parent)["genes.tsv"])) for name, at in folders.items())
    prefixed = (var["gene_ids"].str.startswith(f"{name}_").all() for name, var in tables)
    return folders if len(folders) == 1 or is_named or all(prefixed) else {}
