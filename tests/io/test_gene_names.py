"""The one matcher, as `project` and `use_raw` call it. tests/io/test_study.py has its other use."""

import pytest

pd = pytest.importorskip("pandas")
gene_names = pytest.importorskip("gpunorm.io.gene_names")

SYMBOLS = ["CD4", "CD8A", "MS4A1"]
IDS = [f"ENSG{number:011}" for number in range(3)]
OTHER_IDS, ROWS = ["920", "925", "931"], ["0", "1", "2"]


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
        (table(ROWS, feature_id=IDS, feature_name=SYMBOLS), table(SYMBOLS)),
        (table([f"x_{each}" for each in IDS], gene_ids=IDS), table(SYMBOLS, gene_ids=IDS)),
        (table(IDS, gene_symbols=SYMBOLS, feature_types=["GEX"] * 3), table(SYMBOLS)),
        (table(IDS, name=["a b", "c d", "e f"], gene_symbols=SYMBOLS), table(SYMBOLS)),
        (table(IDS, gene_ids=SYMBOLS), table(SYMBOLS)),
        (table(SYMBOLS, feature_id=[7, 8, 9], gene_ids=IDS), table(IDS)),
        (table(ROWS), table(ROWS)),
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


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (table(SYMBOLS, gene_id=range(3)), table(["new", *SYMBOLS[:2]], gene_id=range(3))),
        (table(ROWS, gene_ids=IDS), table(ROWS, gene_ids=["ENSG00000000009", *IDS[:2]])),
        (table(OTHER_IDS, symbol=SYMBOLS), table(OTHER_IDS, symbol=["new", *SYMBOLS[:2]])),
    ],
)
def test_numbers_do_not_overrule_names(one, other):
    assert list(gene_names.places_among(one, other)) == [1, 2, -1]
