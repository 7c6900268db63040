"""Which of a table's rows and columns are cells, which are genes, and which are neither."""

import numpy as np
import pandas as pd
import pytest

import gpunorm as gn

#: Genes x cells.
TABLE = pd.DataFrame(np.random.default_rng(0).poisson(0.4, (40, 5)))
TABLE = TABLE.add_prefix("c").add_prefix("g", axis=0).rename_axis("gene")
LONG = TABLE.stack().rename_axis(["gene", "cell"]).rename("count").reset_index()
LENGTHS = np.arange(40) * 37 + 500


@pytest.fixture
def read(tmp_path):
    def write_and_read(table, index=True, **options):
        text = table if isinstance(table, str) else table.to_csv(index=index)
        (tmp_path / "counts.csv").write_text(text)
        return gn.read(tmp_path / "counts.csv", **options)

    return write_and_read


def assert_is_the_table(adata):
    found = pd.DataFrame(adata.X.T.toarray(), adata.var_names, adata.obs_names)
    pd.testing.assert_frame_equal(found, TABLE.astype(np.float32), check_names=False)


def with_first(table, **columns):
    return pd.concat([pd.DataFrame(columns, table.index), table], axis=1)


@pytest.mark.parametrize(
    "heading",
    [
        "effective_length",
        "Transcript.Length",
        "start_position",
        "txEnd",
        "GC",
        "gc_content",
        "chr",
        "Length (bp)",
        "Gene % GC content",
        "length_kb",
    ],
)
def test_what_describes_a_gene_is_no_cell(read, heading):
    adata = read(with_first(TABLE, **{heading: LENGTHS}))
    assert_is_the_table(adata)
    np.testing.assert_array_equal(adata.var[heading], LENGTHS)


@pytest.mark.parametrize(
    "heading",
    [
        "fov",
        "volume",
        "center_x",
        "nCount_RNA",
        "Area",
        "fov_number",
        "cell_num",
        "x_um",
        "Width",
        "seurat_clusters",
        "sample",
    ],
)
def test_what_describes_a_cell_is_no_gene(read, heading):
    adata = read(with_first(TABLE.T.rename_axis("cell"), **{heading: range(5)}))
    assert_is_the_table(adata)
    np.testing.assert_array_equal(adata.obs[heading].astype(int), range(5))


@pytest.mark.parametrize("values", [LENGTHS, LENGTHS / 5000, 1 + LENGTHS % 2])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_doubtful_column_is_left_to_the_user(read, values, is_first):
    table = with_first(TABLE, exonic=values) if is_first else TABLE.assign(exonic=values)
    with pytest.raises(gn.InputError, match=r"'exonic'.*may hold counts, or describe.*annotation="):
        read(table)
    assert_is_the_table(read(table, annotation="exonic"))
    assert read(table, annotation=[]).n_obs == 6


def test_genes_and_cells_with_names_like_annotation(read):
    genes = ["GC", "END", "CELL1", "Batch2", "y", "SLIDE1", "PCTP", "ACTB"]
    assert list(read(TABLE[:8].set_axis(genes).rename_axis("gene")).var_names) == genes
    assert list(read(TABLE[:8].set_axis(genes).T.rename_axis("cell")).var_names) == genes
    cells = ["x", "y", "GC_1", "Allen", "CD4_pos"]
    assert list(read(TABLE.set_axis(cells, axis=1)).obs_names) == cells
    assert list(read(TABLE.set_axis(cells[::-1], axis=1)).obs_names) == cells[::-1]


@pytest.mark.parametrize(
    "corner", ["cell", "Cell_Index", "barcode", "cell id", "CellID", "cell_bc", "Well", "cell/gene"]
)
def test_a_corner_says_that_the_rows_are_cells(read, corner):
    assert_is_the_table(read(TABLE.T.rename_axis(corner)))


@pytest.mark.parametrize(
    ("cells", "genes"),
    [
        ([f"AAACCTGGTGAGTAT{base}-1" for base in "AC"], ["a", "b"]),
        ("ab", ["ENSG0000001", "ENSG0000002"]),
        ("ab", ["Actb", "b"]),
    ],
)
def test_names_say_which_are_the_cells(read, cells, genes):
    table = pd.DataFrame([[1, 2], [3, 4]], list(cells), genes)
    for written in table, table.T:
        assert read(written).to_df().to_dict() == table.to_dict()


def test_evidence_of_both_orientations(read):
    table = TABLE.rename(index={"g0": "ACTB"}).rename_axis("cell")
    with pytest.raises(gn.InputError, match=r"'cell' its rows are cells.*are genes.*cells_in_rows"):
        read(table)
    assert read(table, cells_in_rows=False).shape == (5, 40)
    assert read(table, cells_in_rows=True).shape == (40, 5)


def test_cosmx(read):
    adata = read("fov,cell_ID,A,NegPrb1\n1,0,90,9\n1,1,1,0\n1,2,2,0\n2,0,80,9\n2,1,3,1\n")
    assert adata.to_df().to_dict("index") == {
        "1_1": {"A": 1, "NegPrb1": 0},
        "2_1": {"A": 2, "NegPrb1": 0},
        "1_2": {"A": 3, "NegPrb1": 1},
    }


@pytest.mark.parametrize("corner", ["", "gene_id", "entrez", "ID_REF", "NCBI_gene_id"])
@pytest.mark.parametrize("second", ["biotype", "description"])
def test_numeric_gene_ids_stay_the_names(read, corner, second):
    adata = read(f"{corner},{second},c1,c2\n7105,coding,1,2\n64102,other,2,2\n")
    assert list(adata.var_names) == ["7105", "64102"]


@pytest.mark.parametrize(
    ("table", "index"),
    [
        (LONG, False),
        (LONG, True),
        (LONG[["count", "cell", "gene"]], False),
        (LONG[["cell", "gene", "count"]], False),
        (LONG.set_axis(["feature", "well", "x"], axis=1), False),
        (
            LONG.set_axis(["Gene", "Cell_Index", "RSEC_Adjusted_Molecules"], axis=1).assign(
                RSEC_Reads=9
            ),
            False,
        ),
    ],
)
def test_a_long_table(read, table, index):
    assert_is_the_table(read(table, index))


def test_a_long_table_of_numbered_cells(read):
    adata = read("gene,cell,count\nA,17,1\nA,5,2\nB,5,3\n")
    assert adata.to_df().to_dict("index") == {"17": {"A": 1, "B": 0}, "5": {"A": 2, "B": 3}}


def test_doubtful_long_tables(read):
    unnamed = LONG.set_axis(["a", "b", "c"], axis=1)
    with pytest.raises(gn.InputError, match=r"either of which may be the cells.*cells_in_rows"):
        read(unnamed, index=False)
    assert_is_the_table(read(unnamed, index=False, cells_in_rows=False))
    with pytest.raises(gn.InputError, match="Line 202 repeats a gene of its cell"):
        read(pd.concat([LONG, LONG[:1]]), index=False)
    with pytest.raises(gn.InputError, match="a column of genes and one of cells"):
        read(LONG[["cell", "count"]], index=False)
    with pytest.warns(gn.GpunormWarning, match="only in spelling.*'dl', 'Dl'"):
        assert read("gene,cell,count\ndl,a,1\nDl,a,2\n").n_vars == 2
    with pytest.raises(gn.InputError, match="no header"):
        read(LONG.to_csv(index=False, header=False))


def test_columns_that_r_has_named(read):
    table = TABLE.set_axis([f"V{n}" for n in range(1, 6)], axis=1)
    assert list(read(table.to_csv(sep=" ", index_label=False)).obs_names) == list(table)
    assert_is_the_table(read(with_first(TABLE, Length=LENGTHS).to_csv(index_label=False)))
    with pytest.raises(gn.InputError, match="repeat the names in the column 'V1'"):
        read(table, index=False)


@pytest.mark.parametrize("heading", ["LN_GC", "day_end", "TPM"])
def test_counts_under_a_heading_like_annotation_are_not_lost(read, heading):
    table = TABLE.rename(columns={"c0": heading})
    with pytest.raises(gn.InputError, match=f"'{heading}'.*annotation="):
        read(table)
    assert read(table, annotation=[]).n_obs == 5


def test_lengths_beside_deep_cells_or_with_a_zero(read):
    for table in with_first(TABLE + 20, bp=3 * LENGTHS), with_first(TABLE, bp=LENGTHS - 500):
        with pytest.raises(gn.InputError, match=r"'bp'.*may hold counts"):
            read(table)


def test_a_worm_gene_is_no_percentage(read):
    assert "pct-1" in read(TABLE.rename(index={"g7": "pct-1"})).var_names


@pytest.mark.parametrize(
    "table",
    [
        TABLE.rename_axis("X").reset_index().set_axis(range(1, 81, 2)),
        TABLE.reset_index().reset_index(names="Unnamed: 0"),
        TABLE.reset_index().rename_axis("No."),
        with_first(TABLE.reset_index(), start=LENGTHS).set_axis(["1"] * 40).rename_axis("chr"),
    ],
    ids=["filtered", "saved twice", "Excel", "positions first"],
)
def test_what_stands_before_the_names(read, table):
    assert_is_the_table(read(table))


def test_row_numbers_before_names_that_repeat(read):
    table = TABLE.rename(index={"g1": "g0"}).rename_axis("Name").reset_index()
    assert list(read(table).var_names[:3]) == ["g0", "g0-1", "g2"]


@pytest.mark.parametrize(
    "table",
    [
        LONG.assign(cell=LONG["cell"].str[1:]).set_axis(["Var1", "Var2", "Freq"], axis=1),
        LONG.rename(columns={"count": "umi_count"}).assign(read_count=9),
        LONG.rename(columns={"count": "raw"}).assign(scaled=LONG["count"] / 2),
    ],
    ids=["numbered cells", "two counts", "two values"],
)
def test_a_long_table_is_never_read_as_wide(read, table):
    with pytest.raises(gn.InputError, match=r"one gene of one cell.*a whole gene.*annotation="):
        read(table, index=False)


def test_long_tables_as_r_writes_them(read):
    assert_is_the_table(read(LONG.rename(columns={"count": "nUMI"}).to_csv(index_label=False)))
    assert_is_the_table(read(LONG.set_axis(["gene", "b", "c"], axis=1).set_axis(2 * LONG.index)))


def test_one_cell_with_bars_in_the_names(read):
    assert read(",c\nA|10,1\nB|20,2\n").to_df().to_dict("index") == {"c": {"A|10": 1, "B|20": 2}}
