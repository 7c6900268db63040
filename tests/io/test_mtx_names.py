"""Which column of a file beside a Matrix Market file has the names."""

import pandas as pd
import pytest

import gpunorm as gn
from tests.io.test_pipelines import CELLS, SYMBOLS, triple, write

IDS = [f"ENSG0000000000{n}" for n in range(3)]


def lines(*columns, separator="\t"):
    return pd.DataFrame(dict(enumerate(columns))).to_csv(sep=separator, header=False, index=False)


def frame(index=None, **columns):
    return pd.DataFrame(columns, index)


def read(folder, file, text):
    return gn.read(write(folder, triple("") | {file: text.splitlines()}))


BARCODES = {
    "R, no row names": lines(["x", *CELLS]),
    "pandas, no index": pd.Series(CELLS).to_csv(index=False),
    "numbers of a filtered table": lines([2, 5, 9], CELLS),
    "the same, with a header": frame([2, 5, 9], x=CELLS).to_csv(),
    "obs": frame(CELLS, n=[4, 5, 6], batch="a").to_csv(),
    "obs with numbered cells": frame(CELLS, cell_id=[4, 5, 6]).to_csv(),
    "Seurat's meta.data": frame(CELLS, ident="a").to_csv(sep="\t", index_label=False),
    "only an index": frame(CELLS).to_csv(),
}
FEATURES = {
    "R, no row names": lines(["x", *SYMBOLS]),
    "numbers of a filtered table": frame([2, 5, 9], gene=SYMBOLS).to_csv(),
    "var": frame(SYMBOLS, gene_ids=IDS).to_csv(),
    "rowData": frame(IDS, ID=IDS, Symbol=SYMBOLS).to_csv(sep="\t", index_label=False),
    "Monocle": frame(IDS, gene_short_name=SYMBOLS).to_csv(sep="\t", index_label=False),
    "chromosomes": frame(id=IDS, chromosome_name="X", gene_name=SYMBOLS).to_csv(index=False),
    "seqnames": frame(gene=SYMBOLS, seqnames="chr1").to_csv(index=False),
    "symbol and type": lines(SYMBOLS, "Gene Expression"),
    "symbol and biotype": lines(SYMBOLS, "protein_coding"),
    "symbol and length": lines(SYMBOLS, [900, 1200, 70]),
    "symbol and id": lines(SYMBOLS, IDS),
    "id, symbol and biotype": lines(IDS, SYMBOLS, ["protein_coding", "lncRNA", "snRNA"]),
}


@pytest.mark.parametrize("text", BARCODES.values(), ids=BARCODES)
def test_cells(tmp_path, text):
    assert list(read(tmp_path, "barcodes.tsv", text).obs_names) == CELLS


@pytest.mark.parametrize("text", FEATURES.values(), ids=FEATURES)
def test_genes(tmp_path, text):
    assert list(read(tmp_path, "features.tsv", text).var_names) == SYMBOLS


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (lines([1, 2, 3], "T cell"), ["1", "2", "3"]),
        ("cell_id,type\n1,T\n2,B\n3,NK", ["1", "2", "3"]),
        (lines(["a", "a", "b"], [70, 80, 90]), ["a", "a-1", "b"]),
        ("12 A1\n12 A2\n12 A3", ["12 A1", "12 A2", "12 A3"]),
    ],
)
def test_no_annotation_names_the_cells(tmp_path, text, names):
    assert list(read(tmp_path, "barcodes.tsv", text).obs_names) == names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (lines(IDS, ["NA", "NA", "C"]), [*IDS[:2], "C"]),
        ("CD3 tag\nCD4 tag\nCD8 tag", ["CD3 tag", "CD4 tag", "CD8 tag"]),
    ],
)
def test_no_filler_names_the_genes(tmp_path, text, names):
    assert list(read(tmp_path, "features.tsv", text).var_names) == names


@pytest.mark.parametrize("first", ["X", "id", "gene", "cell"])
def test_a_first_name_like_a_header(tmp_path, first):
    names = [first, "Y", "Z"]
    assert list(read(tmp_path / "a", "features.tsv", lines(names)).var_names) == names
    assert list(read(tmp_path / "b", "barcodes.tsv", lines(names)).obs_names) == names


def test_a_repeated_list_of_genes_is_parsed_once_and_not_shared(tmp_path, monkeypatch):
    first = read(tmp_path / "first", "features.tsv", lines(IDS, SYMBOLS))
    first.var.iloc[0, 0] = "changed"
    with monkeypatch.context() as patch:
        patch.setattr("gpunorm.io.mtx._read_genes", None)
        second = read(tmp_path / "second", "features.tsv", lines(IDS, SYMBOLS))
    assert list(second.var["gene_ids"]) == IDS
    rewritten = read(tmp_path / "second", "features.tsv", lines(IDS, SYMBOLS[::-1]))
    assert list(rewritten.var_names) == list(SYMBOLS[::-1])
