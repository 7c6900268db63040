"""What the common pipelines write, as they write it. The matrices are square, so only the
pipeline's convention can tell cells from genes."""

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import gpunorm as gn

#: Cells x genes.
COUNTS = np.array([[5, 0, 1], [0, 7, 0], [2, 3, 0]])
CELLS, IDS, SYMBOLS = ["AAAC", "AAAG", "AAAT"], ["E1", "E2", "E3"], ["A", "B", "C"]
FEATURES = [f"{id}\t{name}\tGene Expression" for id, name in zip(IDS, SYMBOLS, strict=True)]


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            path.write_text("".join(f"{line}\n" for line in content))
        elif path.suffix == ".h5":
            write_cellranger(path, sp.csr_matrix(content))
        else:
            with path.open("wb") as file:
                scipy.io.mmwrite(file, sp.coo_matrix(content))
    return folder


def write_cellranger(path, X):
    arrays = {"data": X.data, "indices": X.indices, "indptr": X.indptr, "shape": X.shape[::-1]}
    texts = {"barcodes": CELLS, "features/id": IDS, "features/name": SYMBOLS}
    with h5py.File(path, "w") as file:
        for name, values in (
            arrays | {key: np.array(each, "S") for key, each in texts.items()}
        ).items():
            file[f"matrix/{name}"] = values


def triple(prefix, counts=COUNTS, suffix=""):
    names = (
        f"{prefix}{name}{suffix}.{end}"
        for name, end in [("matrix", "mtx"), ("barcodes", "tsv"), ("features", "tsv")]
    )
    return dict(zip(names, [counts.T, CELLS, FEATURES], strict=True))


def kb(folder, **matrices):
    names = {"barcodes.txt": CELLS, "genes.txt": IDS, "genes.names.txt": SYMBOLS}
    files = names | {name.replace("_", "."): counts for name, counts in matrices.items()}
    return {f"{folder}/cells_x_genes.{name}": content for name, content in files.items()}


def parse(folder, counts, matrix="count_matrix.mtx"):
    genes = [f"{id},{name},hg38" for id, name in zip(IDS, SYMBOLS, strict=True)]
    return {
        f"{folder}{matrix}": counts,
        f"{folder}all_genes.csv": ["gene_id,gene_name,genome", *genes],
        f"{folder}cell_metadata.csv": ["bc_wells,sample,tscp_count", *(f"{c},s,9" for c in CELLS)],
    }


def alevin(counts, genes):
    files = {".mtx": counts, "_rows.txt": CELLS, "_cols.txt": genes}
    return {f"af_quant/alevin/quants_mat{name}": content for name, content in files.items()}


LAYOUTS = {
    "kb-python": kb("counts_unfiltered", mtx=COUNTS),
    "kb-python, filtered": kb("counts_unfiltered", mtx=9 * COUNTS)
    | kb("counts_filtered", mtx=COUNTS),
    "kb-python, nac": kb(
        "counts_unfiltered", total_mtx=COUNTS, mature_mtx=COUNTS // 2, cell_mtx=COUNTS // 3
    ),
    "alevin-fry": alevin(COUNTS, SYMBOLS),
    "alevin-fry, USA": alevin(
        np.hstack([COUNTS // 2, COUNTS // 3, COUNTS - COUNTS // 2 - COUNTS // 3]),
        [name + suffix for suffix in ("", "-U", "-A") for name in SYMBOLS],
    ),
    "Parse": parse("s/DGE_filtered/", COUNTS) | parse("s/DGE_unfiltered/", 9 * COUNTS),
    "Parse, older, on GEO": parse("GSM1_", COUNTS, "DGE.mtx"),
    "Cell Ranger": triple("outs/filtered_feature_bc_matrix/")
    | triple("outs/raw_feature_bc_matrix/", 9 * COUNTS),
    "Space Ranger": {
        "filtered_feature_bc_matrix.h5": COUNTS,
        "raw_feature_bc_matrix.h5": 9 * COUNTS,
        "spatial/tissue_positions.csv": ["barcode,in_tissue"],
    },
    "Cell Ranger, both forms": {"outs/filtered_feature_bc_matrix.h5": COUNTS}
    | triple("outs/filtered_feature_bc_matrix/"),
    "Cell Ranger multi": {
        "outs/multi/count/raw_feature_bc_matrix.h5": 9 * COUNTS,
        "outs/per_sample_outs/s/count/sample_filtered_feature_bc_matrix.h5": COUNTS,
        "outs/per_sample_outs/s/count/sample_raw_feature_bc_matrix.h5": 9 * COUNTS,
    },
    "GEO, a suffix": triple("GSM1_", suffix="_day2"),
    "GEO, genes in the title": triple("GSM1_genes_matrix_cells."),
    "GEO, no word for the matrix": {
        "GSM1_s.mtx": COUNTS.T,
        "GSM1_s_barcodes.tsv": CELLS,
        "GSM1_s-genes.txt": FEATURES,
    },
    "GEO, other words": {
        "s_counts.mtx": COUNTS.T,
        "s_cells.csv": ["cell", *CELLS],
        "s_genes.csv": ['"","x"', *(f'"{n}","{s}"' for n, s in enumerate(SYMBOLS, 1))],
    },
    "BD Rhapsody": {
        "s_RSEC_MolsPerCell.csv": ["#" * 20, "## Sample: s", "#" * 20, "Cell_Index,A,B,C"]
        + [f"{cell},{','.join(map(str, row))}" for cell, row in zip(CELLS, COUNTS, strict=True)]
    },
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(tmp_path, files):
    adata = gn.read(write(tmp_path, files))
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)
    assert (list(adata.obs_names), list(adata.var_names)) == (CELLS, SYMBOLS)


def test_what_parse_says_of_cells_and_genes_is_kept(tmp_path):
    adata = gn.read(write(tmp_path, parse("", COUNTS)))
    assert (list(adata.obs["sample"]), list(adata.var["gene_ids"])) == (["s"] * 3, IDS)


def test_the_user_can_turn_a_square_matrix(tmp_path):
    adata = gn.read(write(tmp_path, triple("")), cells_in_rows=True)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.T)


def test_a_sample_without_a_filtered_matrix_is_not_passed_over(tmp_path):
    files = triple("a/filtered_feature_bc_matrix/") | triple("b/raw_feature_bc_matrix/")
    with pytest.raises(gn.InputError, match="several matrices"):
        gn.read(write(tmp_path, files))


@pytest.mark.parametrize(
    "barcodes",
    [
        ["Donor 1_AAAC", "Donor 1_AAAG", "Donor 1_AAAT"],
        ["A1 plate", "A2 plate", "A3 plate"],
        ["1", "2", "3"],
        ["007", "NA", "1e3"],
    ],
)
@pytest.mark.parametrize(
    "lines",
    [
        lambda names: names,
        lambda names: [f"{n}\t{name}" for n, name in enumerate(names)],
        lambda names: [",0", *(f"{n},{name}" for n, name in enumerate(names))],
        lambda names: ['"x"', *(f'"{n}" "{name}"' for n, name in enumerate(names, 1))],
        lambda names: ["n,barcode", *(f"{9 - n},{name}" for n, name in enumerate(names))],
    ],
    ids=["plain", "numbered", "pandas", "R", "headed"],
)
def test_no_barcode_is_cut(tmp_path, barcodes, lines):
    adata = gn.read(write(tmp_path, triple("") | {"barcodes.tsv": lines(barcodes)}))
    assert list(adata.obs_names) == barcodes


@pytest.mark.parametrize(
    ("lines", "names"),
    [
        (["gene 1", "gene 2", "gene 3"], ["gene 1", "gene 2", "gene 3"]),
        (["ENSG1 A", "ENSG2 B", "ENSG3 C"], SYMBOLS),
        (["7105\tA", "64102\tB", "8813\tC"], SYMBOLS),
        (["A_ENSG01", "A_ENSG02", "B_ENSG03"], ["A_ENSG01", "A_ENSG02", "B_ENSG03"]),
        (["E1\tA\tGENE EXPRESSION", "E2\tB\t", "E3\tC\tGene\xa0Expression"], SYMBOLS),
        (["gene_name,gene_id", "A,E1", "B,E2", "C,E3"], SYMBOLS),
    ],
)
def test_no_gene_is_cut_or_taken_for_a_genome(tmp_path, lines, names):
    assert list(gn.read(write(tmp_path, triple("") | {"features.tsv": lines})).var_names) == names


def test_a_genome_has_all_features_with_its_prefix(tmp_path):
    ids = ["GRCh38_ENSG01", "GRCh38_EGFP", "SARS2__ORF1ab"]
    write(tmp_path, triple("") | {"features.tsv": ids})
    assert list(gn.read(tmp_path, genome="GRCh38").var_names) == ids[:2]
    assert list(gn.read(tmp_path, genome="SARS2").var_names) == ids[2:]


@pytest.mark.parametrize("genome", [None, "all", "ctrl"])
@pytest.mark.parametrize(
    "samples",
    [("ctrl", "stim"), ("mm10_ctrl", "mm10_stim"), ("mm10_WT", "mm10_KO"), ("dm1", "dm2")],
)
def test_folders_of_samples_are_no_genomes(tmp_path, samples, genome):
    for sample in samples:
        write(tmp_path / sample, {"matrix.mtx": COUNTS, "barcodes.tsv": CELLS, "genes.tsv": IDS})
    with pytest.raises(gn.InputError, match="several matrices"):
        gn.read(tmp_path, genome=genome)


@pytest.mark.parametrize(
    ("banner", "body", "expected"),
    [
        ("coordinate unsigned-integer general", "3 3 1\n2 1 4", [[0, 4, 0], [0] * 3, [0] * 3]),
        ("Coordinate INTEGER General", "3 3 1\n2 1 1e+02", [[0, 100, 0], [0] * 3, [0] * 3]),
        ("coordinate pattern general", "3 3 1\n2 1", [[0, 1, 0], [0] * 3, [0] * 3]),
        ("coordinate double symmetric", "3 3 1\n2 1 4", [[0, 4, 0], [4, 0, 0], [0] * 3]),
        ("array integer general", "3 3\n" + "\n".join(map(str, COUNTS.ravel())), COUNTS),
    ],
)
def test_banners(tmp_path, banner, body, expected):
    write(tmp_path, triple("") | {"matrix.mtx": [f"%%MatrixMarket matrix {banner}", body]})
    np.testing.assert_array_equal(gn.read(tmp_path).X.toarray(), expected)


@pytest.mark.parametrize(
    "other",
    [
        {"a/GSM2_filtered_feature_bc_matrix.h5": COUNTS},
        {"a/GSM2_counts.mtx": COUNTS},
        triple("b/outs/filtered_feature_bc_matrix/"),
    ],
)
def test_no_sample_is_passed_over_for_its_format_or_depth(tmp_path, other):
    with pytest.raises(gn.InputError, match="several matrices"):
        gn.read(write(tmp_path, triple("a/GSM1_") | other))


def test_the_folders_above_the_given_one_mean_nothing(tmp_path):
    folder = write(tmp_path / "raw_feature_bc_matrices", LAYOUTS["Cell Ranger"])
    np.testing.assert_array_equal(gn.read(folder).X.toarray(), COUNTS)


def test_samples_that_share_the_genes_of_their_series(tmp_path):
    files = triple("GSM1_")
    files["GSE9_features.tsv"] = files.pop("GSM1_features.tsv")
    assert list(gn.read(write(tmp_path, files)).var_names) == SYMBOLS


def test_genomes_without_ensembl_ids(tmp_path):
    write(tmp_path, triple("") | {"features.tsv": ["hg19_ACTB", "hg19_CD4", "mm10_Actb"]})
    assert list(gn.read(tmp_path, genome="mm10").var_names) == ["mm10_Actb"]


@pytest.mark.parametrize(
    "files",
    [
        {"barcodes.tsv": CELLS, "genes.tsv": IDS, "exon.mtx": COUNTS, "intron.mtx": COUNTS.T // 2},
        triple("GSM1_spliced_") | triple("GSM1_unspliced_", COUNTS.T // 2),
    ],
)
def test_parts_of_a_cells_molecules_are_no_samples(tmp_path, files):
    with pytest.raises(gn.InputError, match=r"several matrices\. Give one of"):
        gn.read(write(tmp_path, files))
