"""The one matcher, as `project` and `use_raw` call it. tests/io/test_study.py has its other use."""

import pytest

pd = pytest.importorskip("pandas")
gene_names = pytest.importorskip("gpunorm.io.gene_names")

SYMBOLS = ["CD4", "CD8A", "MS4A1"]
IDS = [f"ENSG{number:011}" for number in range(3)]
OTHER_IDS = ["920", "925", "931"]


def table(names, **columns):
    return pd.DataFrame(columns, names)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (table(SYMBOLS), table(SYMBOLS)),
        (table(IDS), table(SYMBOLS, gene_ids=IDS)),
        (table([f"{each}.4" for each in IDS]), table(IDS)),
        (table(IDS, feature_name=SYMBOLS), table(SYMBOLS)),
        (table(["a", "b", "c"], ensembl_id=IDS), table(SYMBOLS, gene_ids=IDS)),
        (table(OTHER_IDS), table(SYMBOLS, gene_ids=OTHER_IDS)),
        (table(OTHER_IDS, gene_symbols=SYMBOLS), table(SYMBOLS)),
        (table(OTHER_IDS, gene_symbols=SYMBOLS), table(OTHER_IDS)),
        (table(OTHER_IDS, gene_symbols=SYMBOLS), table(SYMBOLS, gene_ids=IDS)),
        (table(SYMBOLS, feature_types=["GEX"] * 3), table(SYMBOLS)),
    ],
)
def test_genes_are_found_under_any_of_their_names(one, other):
    assert list(gene_names.places_among(one, other[::-1])) == [2, 1, 0]
    assert list(gene_names.places_among(other[1:], one)) == [1, 2]


def test_ids_decide_where_names_have_been_swapped():
    renamed = table(SYMBOLS[::-1], gene_ids=IDS)
    assert list(gene_names.places_among(renamed, table(SYMBOLS, gene_ids=IDS))) == [0, 1, 2]


def test_missing_and_ambiguous_names_match_nothing():
    one, other = table(["a", "a", "b", "b", "nan", "c"]), table(["c", "nan", "b", "a", "a"])
    assert list(gene_names.places_among(one, other)) == [3, 4, -1, -1, -1, 0]
