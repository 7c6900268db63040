import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import gpunorm as gn
from gpunorm.io import text_layout

CLEAN = "gene,c1,c2,c3\nACTB,1200,0,3\nNA,0,100000,1\nHLA-A,4,0,0\n"
COUNTS = [[1200, 0, 4], [0, 100_000, 0], [3, 1, 0]]
QUOTED = '"c1","c2","c3"\n"ACTB",1200,0,3\n"NA",0,1e+05,1\n"HLA-A",4,0,0\n'
FEATURE_COUNTS = (
    '# Program:featureCounts v2.0.1; Command:"featureCounts" "-a" "genes.gtf"\n'
    "Geneid\tChr\tStart\tEnd\tStrand\tLength\tc1\tc2\tc3\n"
    "ACTB\t7\t10\t20\t-\t11\t1200\t0\t3\n"
    "NA\t1;1;1\t1;5;9\t3;7;11\t+;+;+\t9\t0\t100000\t1\n"
    "HLA-A\t6\t10\t20\t+\t11\t4\t0\t0\n"
)
SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "byte-order mark": "\ufeff" + QUOTED,
    "Windows": CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "offset by a column": "," + CLEAN.rstrip().replace("\n", "\n,"),
    "title": "Counts of run 7\n" + CLEAN,
    "title with a comma": "Counts, 2024\n" + QUOTED,
    "Excel's title": "Counts,,,\n,,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": "# made by hand\n# a,b,c,d\n" + CLEAN,
    "commented header": "#" + CLEAN,
    "write.table": QUOTED.replace(",", " "),
    "write.csv": '"",' + QUOTED,
    "short header": QUOTED,
    "row numbers": '"","gene","c1","c2","c3"\n"1","ACTB",1200,0,3\n"2","NA",0,1e+05,1\n'
    '"3","HLA-A",4,0,0\n',
    "all quoted": "\n".join(f'"{line}"'.replace(",", '","') for line in CLEAN.split()),
    "floats": CLEAN.replace(",", "\t").replace("1200", "1200.000").replace("\t4", "\t4.000"),
    "exponent": CLEAN.replace(",", "\t").replace("1200", "1.200E+03"),
    "featureCounts": FEATURE_COUNTS,
    "featureCounts through Excel": FEATURE_COUNTS.replace("\t", ","),
    "HTSeq's tail": CLEAN + "__no_feature,9,9,9\n__ambiguous,1,1,1\n",
}
REFUSED = {
    "": "empty",
    "gene,c1,c2\n": "no table of counts",
    CLEAN.split("\n", 1)[1]: "no header",
    "c1,c2,c3\n1,2,3\n4,5,6\n": "rows have no names",
    CLEAN.replace("1200", "NA"): "Line 2 has 'NA' in the column 'c1'.*Write 0",
    CLEAN.replace("1200", "NaN"): "Line 2 has 'NaN'",
    CLEAN.replace("1200", ""): "Line 2 has ''",
    CLEAN.replace("1200", '"1,200"'): "Line 2 has '1,200'",
    CLEAN.replace(",3\n", ",NA\n"): "Line 2 has 'NA' in the column 'c3'",
    "gene,c1,c2\nA,NA,1\nB,NA,2\n": "Line 2 has 'NA' in the column 'c1'",
    "gene,c1,c2\nA,1 200,1\nB,3 400,2\n": "Line 2 has '1 200'",
    CLEAN.replace(",", ";").replace("1200", "1.200"): "'1.200'.*thousands",
    CLEAN.replace(",", "\t").replace("1200", "1,200"): "'1,200'.*thousands",
    "gene\tc1\tc2\nA\t1,200\t0.5\n": "'1,200'.*thousands",
    CLEAN[:-5]: "Line 4.*2 fields.*truncated",
    CLEAN.replace("1200", "1200,7"): "Line 2.*5 fields",
    CLEAN.replace("c3", ""): "header, line 1, has 3 fields",
    CLEAN.replace("c2", ""): "Column 3 has no name",
    CLEAN + "Total,1204,100000,4\n": "'Total'",
    CLEAN + ",1204,100000,4\n": "Line 5 has no name",
    CLEAN.replace("c3", "Sum"): "'Sum'",
    CLEAN.replace("c3", "Length"): "'Length'",
    CLEAN + CLEAN: "Line 5 holds text",
    "Counts, day 1, donor 2\n" + CLEAN: "remove the title in line 1",
    CLEAN + "Source: our lab\n": "Line 5.*remove notes",
    "gene,c1,type,c2\nA,1,coding,2\nB,3,coding,4\n": "'coding' in the column 'type'",
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="counts.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return gn.read(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_spellings_of_one_table(read, content):
    adata = read(content)
    assert adata.X.toarray().tolist() == COUNTS
    assert list(adata.obs_names) == ["c1", "c2", "c3"]
    assert list(adata.var_names) == ["ACTB", "NA", "HLA-A"]


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_doubtful_tables_are_refused(read, content, message):
    with pytest.raises(gn.InputError, match=message):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_named(read, encoding):
    with pytest.raises(gn.InputError, match="UTF-8"):
        read(CLEAN.replace("c1", "zelle_ä").encode(encoding))


@pytest.mark.parametrize("content", ["g;a;b\nA;1,250;0,5\n", "g\ta\tb\nA\t1.250\t0.5\n"])
def test_decimal_marks(read, content):
    assert read(content).X.toarray().tolist() == [[1.25], [0.5]]


def test_values_are_not_rounded(read):
    assert read("g,a,b\nA,16777217,0.1\n").X.toarray().tolist() == [[16_777_217], [0.1]]


@pytest.mark.parametrize("header", [",1,2", "gene,1,2", "1,2"])
def test_numbers_as_names(read, header):
    adata = read(f"{header}\n007,5,6\n1e3,7,8\n")
    assert (list(adata.obs_names), list(adata.var_names)) == (["1", "2"], ["007", "1e3"])
    assert adata.X.toarray().tolist() == [[5, 7], [6, 8]]


def test_annotation_and_repeated_names(read):
    adata = read('id,name,entrez,c,c\nE1,"a, b",60,1,2\nE1,,61,3,4\n')
    assert adata.X.toarray().tolist() == [[1, 3], [2, 4]]
    assert (list(adata.obs_names), list(adata.var_names)) == (["c", "c-1"], ["E1", "E1-1"])
    expected = {"name": ["a, b", ""], "entrez": ["60", "61"], "original_name": ["E1", "E1"]}
    assert adata.var.to_dict("list") == expected


def test_cells_in_rows(read):
    content = "cell,type,ACTB,CD4\nAAACCTGGTGAGTATA-1,T,1,2\nAAAGATGGTCAGAATA-1,B,3,4\n"
    adata = read(content, cells_in_rows=True)
    assert adata.X.toarray().tolist() == [[1, 2], [3, 4]]
    assert (list(adata.var_names), list(adata.obs["type"])) == (["ACTB", "CD4"], ["T", "B"])
    assert read(content).to_df().equals(adata.to_df())


def test_truncated_gzip(read):
    assert read(gzip.compress(CLEAN.encode()), "counts.csv.gz").X.toarray().tolist() == COUNTS
    with pytest.raises(gn.InputError, match="truncated"):
        read(gzip.compress(CLEAN.encode())[:-10], "counts.csv.gz")


def test_a_large_table_is_never_dense(tmp_path, monkeypatch):
    monkeypatch.setattr(text_layout, "BLOCK_ENTRIES", 20_000)
    counts = np.random.default_rng(0).poisson(0.02, (1000, 1000))
    pd.DataFrame(counts).to_csv(tmp_path / "counts.csv")
    tracemalloc.start()
    adata = gn.read(tmp_path / "counts.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(adata.X.toarray(), counts.T)
    assert peak < counts.size * 2
