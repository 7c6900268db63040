import gzip

import pytest

import gpunorm as gn

BANNER = "%%MatrixMarket matrix coordinate integer general\n"
MATRIX = BANNER + '%metadata_json: {"a": 1, "b": 2}\n3 2 4\n1 1 5\n3 1 9\n2 2 100000\n3 2 7\n'
FEATURES = "E1\tACTB\tGene Expression\nE2\tNA\tGene Expression\nCD4\tCD4\tAntibody Capture\n"
FILES = {"matrix.mtx": MATRIX, "features.tsv": FEATURES, "barcodes.tsv": "AAAC-1\nAAAG-1\n"}
OLD = {"features.tsv": None, "genes.tsv": "E1\tACTB\nE2\tNA\nE3\tCD4\n"}


def write(folder, changes=(), name="{}", edit=lambda content: content):
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in (FILES | dict(changes)).items():
        if content is not None:
            path, data = folder / name.format(file), edit(content).encode()
            path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return folder


def assert_genes(adata):
    assert adata.X.toarray().tolist() == [[5, 0], [0, 100_000]]
    assert list(adata.obs_names) == ["AAAC-1", "AAAG-1"]
    assert adata.var["gene_ids"].to_dict() == {"ACTB": "E1", "NA": "E2"}


@pytest.mark.parametrize("name", ["{}", "{}.gz", "GSM1_day-2_{}.gz", "GSM1.{}"])
def test_names_of_the_files(tmp_path, name):
    write(tmp_path, name=name)
    assert_genes(gn.read(tmp_path))
    assert_genes(gn.read(tmp_path / name.format("matrix.mtx")))


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: "\ufeff" + content,
        lambda content: content.replace("\n", "\r\n"),
        lambda content: content.replace("\n", "\n\n"),
        lambda content: content.rstrip() + " ",
        lambda content: content.replace("\t", ","),
        lambda content: content.replace("100000", "1e+05"),
        lambda content: content.replace(MATRIX, BANNER + "2 3 2\n1 1 5\n2 2 100000\n"),
    ],
    ids=["mark", "Windows", "blank rows", "no line end", "commas", "exponent", "cells in rows"],
)
def test_spellings(tmp_path, edit):
    assert_genes(gn.read(write(tmp_path, edit=edit)))


def test_fractions_under_an_integer_banner(tmp_path):
    assert gn.read(write(tmp_path, {"matrix.mtx": MATRIX.replace("1 5", "1 5.5")})).X[0, 0] == 5.5


def test_feature_types(tmp_path):
    write(tmp_path)
    assert gn.read(tmp_path, feature_types="Antibody Capture").X.toarray().tolist() == [[9], [7]]
    assert gn.read(tmp_path, feature_types="all").shape == (2, 3)
    with pytest.raises(gn.InputError, match=r"type 'Peaks', only of 'Gene Expression', 'Antib"):
        gn.read(tmp_path, feature_types=["Gene Expression", "Peaks"])


def test_a_folder_for_each_genome(tmp_path):
    write(tmp_path / "hg19", OLD)
    assert gn.read(tmp_path).shape == (2, 3)
    write(tmp_path / "mm10", OLD | {"matrix.mtx": BANNER + "3 2 1\n1 1 2\n"})
    with pytest.raises(gn.InputError, match="'hg19', 'mm10'"):
        gn.read(tmp_path)
    assert gn.read(tmp_path, genome="mm10").X.sum() == 2
    assert gn.read(tmp_path, genome="all").X[0].toarray().tolist() == [[5, 0, 9, 2, 0, 0]]


def test_genomes_as_prefixes(tmp_path):
    features = FEATURES.replace("E1", "GRCh38_ENSG01").replace("E2", "mm10___ENSMUSG02")
    write(tmp_path, {"features.tsv": features})
    with pytest.raises(gn.InputError, match="several genomes: 'GRCh38', 'mm10'"):
        gn.read(tmp_path)
    assert list(gn.read(tmp_path, genome="mm10", feature_types="all").var_names) == ["NA", "CD4"]


def test_starsolo_variants_are_passed_over(tmp_path):
    folder = write(tmp_path / "Gene/raw", {"UniqueAndMult-EM.mtx": BANNER + "3 2 1\n1 1 2.5\n"})
    assert_genes(gn.read(tmp_path))
    assert gn.read(folder / "UniqueAndMult-EM.mtx").X.sum() == 2.5


@pytest.mark.parametrize("names", [("GSM1_{}", "GSM2_{}"), ("raw/{}", "filtered/{}")])
def test_several_matrices_are_listed(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write(tmp_path, name=name)
    with pytest.raises(gn.InputError, match=r"several matrices.*matrix\.mtx.*matrix\.mtx"):
        gn.read(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"barcodes.tsv": None}, "no file of barcodes"),
        ({"matrix.mtx": None}, r"no \.mtx file"),
        ({"barcodes.tsv": "Day 2\nAAAC-1\nAAAG-1\n"}, r"barcodes\.tsv has 3\. Remove any header"),
        ({"matrix.mtx": "Counts\n" + MATRIX}, "must start with"),
        ({"matrix.mtx": MATRIX.removesuffix("3 2 7\n")}, "truncated"),
        ({"matrix.mtx": MATRIX + "1 2 3\n"}, "damaged"),
        ({"matrix.mtx": MATRIX.replace("3 2 7", "4 2 7")}, "damaged"),
        ({"matrix.mtx": MATRIX.replace("100000", "100,000")}, "commas"),
        ({"matrix.mtx": BANNER + "3 2 1\n1 1 5 6 7\n"}, "one plain number"),
    ],
)
def test_faults_are_named(tmp_path, changes, message):
    with pytest.raises(gn.InputError, match=message):
        gn.read(write(tmp_path, changes))


def test_truncated_gzip(tmp_path):
    content = BANNER + "3 2 400000\n" + "1 1 1\n" * 400_000
    matrix = write(tmp_path, {"matrix.mtx": content}, "{}.gz") / "matrix.mtx.gz"
    matrix.write_bytes(matrix.read_bytes()[:-500])
    with pytest.raises(gn.InputError, match=r"truncated.*end-of-stream"):
        gn.read(tmp_path)
