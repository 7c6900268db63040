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
    found = adata.to_df().T
    pd.testing.assert_frame_equal(found, TABLE.astype(np.float32), check_names=False)


def with_first(table, **columns):
    return pd.concat([pd.DataFrame(columns, table.index), table], axis=1)


@pytest.mark.parametrize(
    "heading",
    ["effective_length", "Transcript.Length", "start_position", "txEnd", "GC", "gc_content", "chr"],
)
def test_what_describes_a_gene_is_no_cell(read, heading):
    adata = read(with_first(TABLE, **{heading: LENGTHS}))
    assert_is_the_table(adata)
    np.testing.assert_array_equal(adata.var[heading], LENGTHS)


@pytest.mark.parametrize("heading", ["fov", "volume", "center_x", "nCount_RNA", "Area"])
def test_what_describes_a_cell_is_no_gene(read, heading):
    adata = read(with_first(TABLE.T.rename_axis("cell"), **{heading: range(5)}))
    assert_is_the_table(adata)
    np.testing.assert_array_equal(adata.obs[heading], range(5))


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


@pytest.mark.parametrize("corner", ["cell", "Cell_Index", "barcode", "cell id", "CellID"])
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


@pytest.mark.parametrize("corner", ["", "gene_id", "entrez"])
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
