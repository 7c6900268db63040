"""Tables as HTSeq, STAR and Stereo-seq write them, and those that may lie either way."""

import numpy as np
import pandas as pd
import pytest

import gpunorm as gn

TAIL = "__no_feature\t{0}9\n__ambiguous\t{0}9\n"
PANEL = ["Gad1", "Slc17a7", "Sst", "Pvalb", "Vip"]
GEM = "#FileFormat=GEMv0.1\n#BinSize=1\ngeneID\tx\ty\tMIDCount\tExonCount"
SPOTS = ["A\t10\t10\t1\t0", "A\t12\t10\t2\t2", "B\t12\t10\t4\t1", "B\t90\t20\t8\t1"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "A1.txt").write_text(text)
        return gn.read(tmp_path / "A1.txt", **options)

    return write_and_read


def values(adata):
    return adata.to_df().to_dict("index")


@pytest.mark.parametrize(
    "text",
    [
        "A\t3\nB\t0\n" + TAIL.format(""),
        "A\tfirst\t3\nB\tsecond\t0\n" + TAIL.format("\t"),
        "# counted\nA,3\nB,0\nno_feature,9\n",
    ],
)
def test_htseq(read, text):
    assert values(read(text)) == {"A1": {"A": 3, "B": 0}}


@pytest.mark.parametrize("count", ["NaN", "1 200", "#DIV/0!"])
def test_a_spoilt_first_count_is_no_header(read, count):
    with pytest.raises(gn.InputError, match=r"Line 1 has .* not a number"):
        read(f"A\t{count}\nB\t0\n" + TAIL.format(""))


def test_several_cells_without_a_header(read):
    adata = read("7105\t3\t4\n60\t0\t1\n" + TAIL.format("8\t"))
    assert values(adata) == {"A1_1": {"7105": 3, "60": 0}, "A1_2": {"7105": 4, "60": 1}}
    assert read("ENSG00000000003\t3\t4\nENSG00000000005\t0\t1\n").shape == (2, 2)
    with pytest.raises(gn.InputError, match="no header: line 1"):
        read("AAACCTGGTGAGTATA-1,3\nAAAGATGGTCAGAATA-1,4\n")


@pytest.mark.parametrize("header", ["", "gene\tboth\tfirst\tsecond\n"])
@pytest.mark.parametrize(
    ("counts", "taken"),
    [("50\t24\t27", [50]), ("50\t52\t2", [52]), ("50\t1\t53", [53]), ("50\t48\t51", [50, 48, 51])],
)
def test_star(read, header, counts, taken):
    adata = read(f"{header}N_unmapped\t9\t9\t9\nN_noFeature\t5\t700\t6\nA\t{counts}\nB\t0\t0\t0\n")
    assert adata.X.toarray().tolist() == [[each, 0] for each in taken]


@pytest.mark.parametrize("heading", ["CellID", "label"])
def test_stereo_seq_cells(read, heading):
    def gem(cells):
        return "\n".join([f"{GEM}\t{heading}", *map("{}\t{}".format, SPOTS, cells)])

    adata = read(gem("0007"))
    assert values(adata) == {"0": {"A": 3, "B": 4}, "7": {"A": 0, "B": 8}}
    assert adata.obs.loc["7"].to_dict() == {"x": 90, "y": 20}
    assert values(read(gem("0550"))) == {"5": {"A": 2, "B": 4}}  # here 0 is all between the cells
    with pytest.raises(gn.InputError, match="Line 8 repeats"):
        read(gem("0007") + f"\n{SPOTS[0]}\t0")


@pytest.mark.parametrize("header", [GEM, GEM.upper()])
def test_stereo_seq_spots(read, header):
    adata = read("\n".join([header, *SPOTS]))
    assert list(adata.obs_names) == ["10_10", "12_10", "90_20"]
    assert adata.X.toarray().tolist() == [[1, 0], [2, 4], [0, 8]]


def table(rows, columns):
    counts = np.random.default_rng(0).poisson(3, (len(rows), len(columns)))
    return pd.DataFrame(counts, rows, columns).to_csv()


@pytest.mark.parametrize(
    ("cells", "genes"),
    [
        ([f"c{n}" for n in range(30)], PANEL),
        (range(6000), PANEL),
        ([f"{a}{b}aabbka-1" for a in "abcdef" for b in "abcd"], PANEL),
        ([f"cell_{n}" for n in range(3)], [f"M{n}" for n in range(8)]),
        ([f"P1_A{n}" for n in range(30)], [f"gene{n}" for n in range(8)]),
    ],
)
def test_cells_by_a_few_genes_are_not_transposed(read, cells, genes):
    with pytest.raises(gn.InputError, match="cells_in_rows"):
        read(table(cells, genes))
    assert read(table(cells, genes), cells_in_rows=True).shape == (len(cells), len(genes))
    assert read(table(genes, cells)).shape == (len(cells), len(genes))


def test_names_without_a_hint(read):
    with pytest.raises(gn.InputError, match=r"Nothing shows.*cells_in_rows"):
        read(table(range(300), list("ABCD")))
    assert read(table(range(6000), list("ABCD"))).shape == (4, 6000)


@pytest.mark.parametrize("text", ["gene,c1,c2\n", "gene\t1\t2", "# made today\n,a,b\n\n"])
def test_only_a_header(read, text):
    with pytest.raises(gn.InputError, match="only a header"):
        read(text)


def test_a_long_table_keeps_the_genes_other_names(read):
    adata = read("geneID\tgeneName\tx\ty\tMIDCount\nE1\tA\t1\t1\t2\nE1\tA\t1\t2\t1\nE2\tB\t1\t1\t3")
    assert adata.var["geneName"].to_dict() == {"E1": "A", "E2": "B"}


def test_choosing_a_strand(read):
    adata = read("N_unmapped\t9\t9\t9\nA\t50\t52\t2\n", annotation=["column_2", "column_3"])
    assert values(adata) == {"A1": {"A": 2}}
