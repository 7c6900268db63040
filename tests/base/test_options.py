import numpy as np
import pytest

import gpunorm as gn
from gpunorm.base.options import as_gene_indices, as_labels

pd = pytest.importorskip("pandas")


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "b"],
        np.array([5, -1, 5]),
        np.array([True, False, True]),
        [2.5, 1.0, 2.5],
        ["b", 1, "b"],
        pd.Series(["b", "a", "b"], index=[2, 1, 0], dtype="string"),
        pd.Series([7, 3, 7], dtype="Int64"),
        pd.Series(pd.Categorical(["a", "b", "a"], categories=["b", "a", "unused"])),
        pd.CategoricalIndex(["b", "a", "b"]),
    ],
    ids=range(9),
)
def test_labels_of_any_type(labels):
    encoded = as_labels(labels, 3, "clusters")
    assert encoded.codes.tolist() == [1, 0, 1]
    assert encoded.names[encoded.codes].tolist() == list(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["a", None, "b"],
        ["a", np.nan, "b"],
        [1.0, np.nan, 2.0],
        pd.Series(["a", pd.NA, "b"], dtype="string"),
        pd.Series([1, pd.NA, 2], dtype="Int64"),
        pd.Categorical(["a", None, "b"]),
    ],
    ids=range(6),
)
def test_missing_labels(labels):
    with pytest.raises(gn.InputError, match=r"missing labels for 1 of 3 cells, first for cell 1\."):
        as_labels(labels, 3, "clusters")


@pytest.mark.parametrize("dtype", ["i2", "u8", "f4", "U9", "S9", "T", "M8[s]", object])
@pytest.mark.parametrize("rarest", [0, 4, 30_000])
def test_labels_that_a_sample_misses(dtype, rarest):
    labels = np.random.default_rng(0).choice([3, 5, 17], 20_000)
    labels[[1, 19_999]] = rarest
    labels = labels.astype(dtype)
    encoded, (names, codes) = as_labels(labels, 20_000, "x"), np.unique(labels, return_inverse=True)
    np.testing.assert_array_equal(encoded.names, names)
    np.testing.assert_array_equal(encoded.codes, codes)


def test_negative_and_missing_labels_that_a_sample_misses():
    labels = np.arange(20_000) % 3
    labels[1] = -1
    np.testing.assert_array_equal(as_labels(labels, 20_000, "x").codes, labels + 1)
    with pytest.raises(gn.InputError, match="missing labels for 1 of"):
        as_labels(np.where(labels < 0, np.nan, labels), 20_000, "x")


def test_labels_on_the_gpu(gpu):
    assert as_labels(gpu.asarray([4, 2, 4]), 3, "clusters").codes.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("genes", "message"),
    [
        ([True, False], "mask of length 2"),
        ([0, 3], "outside 0 to 2"),
        ([-1], "outside"),
        ([1, 0, 1], "make it boolean"),
        (["CD4"], "column numbers"),
        ([], "no gene"),
    ],
)
def test_bad_gene_choices(genes, message):
    with pytest.raises(gn.InputError, match=message):
        as_gene_indices(genes, 3)


@pytest.mark.parametrize("rng", [-1, "a"])
def test_bad_seeds(rng):
    with pytest.raises(gn.InputError, match="`rng` must be"):
        gn.simulate(n_cells=3, n_genes=3, rng=rng)


def test_a_table_of_nullable_counts():
    table = pd.DataFrame({"a": [1, 3], "b": [0, 0]}, dtype="Int64")
    assert gn.size_factors(table, method="library").tolist() == [0.5, 1.5]


def test_long_variable_width_strings():
    kinds = np.array([f"CD4-positive T cell of donor {donor}" for donor in range(9)], "T")
    codes = np.random.default_rng(0).integers(9, size=20_000)
    encoded = as_labels(kinds[codes], len(codes), "batch")
    assert encoded.names.tolist() == kinds.tolist()
    np.testing.assert_array_equal(encoded.codes, codes)
