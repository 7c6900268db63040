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


def study_places(one, other):
    """As `places_among`, by the joining of a study."""
    lists = [gene_names.gene_list(each) for each in (one, other)]
    own, theirs = map(list, gene_names.match(lists, ["a", "b"]).columns)
    return [theirs.index(place) if place in theirs else -1 for place in own]


def assert_matched(one, other, places):
    assert list(gene_names.places_among(one, other)) == places
    assert study_places(one, other) == places


@pytest.mark.parametrize("heading", ["features", "Gene", "hgnc_symbol", "gene_short_name", "name"])
@pytest.mark.parametrize("word", ["", "NA_", "feature_", "X"])
def test_running_numbers_give_way_to_symbols(heading, word):
    for numbers in ROWS, ["3", "40", "500"]:
        numbers, later = [word + each for each in numbers], ["new", *SYMBOLS[:2]]
        one, other = table(numbers, **{heading: SYMBOLS}), table(numbers, **{heading: later})
        assert_matched(one, other, [1, 2, -1])
        assert_matched(table(SYMBOLS, gene_ids=numbers), table(later, gene_ids=numbers), [1, 2, -1])


def test_numbers_alone_match_only_the_same_rows():
    assert_matched(table(ROWS), table(ROWS, gene_ids=IDS), [0, 1, 2])
    assert_matched(table(["0", "2"]), table(ROWS), [0, 2])
    for other in ROWS[:2], ["1", "2", "3"]:
        for matcher in gene_names.places_among, study_places:
            with pytest.raises(ValueError, match="only numbers its genes"):
                matcher(table(ROWS), table(other))
    by_symbol = table(ROWS, symbol=SYMBOLS)
    assert list(gene_names.places_among(table(ROWS, gene_ids=IDS), by_symbol)) == [-1] * 3
    assert gene_names.gene_list(by_symbol).labels == SYMBOLS


def test_entrez_ids_are_no_running_numbers():
    ids = [920, 925, 100_133_941]
    one = table(SYMBOLS, entrez_id=ids)
    assert_matched(one, table(list(map(str, ids)), symbol=["CD4", "old", "older"]), [0, 1, 2])
    assert_matched(one, table(["CD4", "b", "c"], entrez_id=[None, *ids[:0:-1]]), [0, 2, 1])
    assert_matched(one, table([f"X{each}" for each in ids]), [0, 1, 2])


@pytest.mark.parametrize(
    ("names", "respelt", "places"),
    [
        (["MT-CO1", "7SK", "Gt(ROSA)26Sor"], ["Gt.ROSA.26Sor", "X7SK", "MT.CO1"], [2, 1, 0]),
        (["Y_RNA", "TBCE", "TBCE-1"], ["TBCE.1", "TBCE", "Y-RNA"], [2, 1, 0]),
        (["NM_000546.5", "SEPT2", "MARCHF5"], ["05-Mar", "X2.Sep", "NM_000546.6"], [2, 1, 0]),
        (["1-Mar", "1-Mar", "Sep-07"], ["Septin7", "1-Mar", "1-Mar"], [1, 2, 0]),
        (["a-b", "a_b", "a.c"], ["a.b", "a-c", "a.c"], [-1, -1, 2]),
        (["Dl", "AC01.1", "RP1-11", "MARCH1"], ["dl", "AC01.2", "RP11-1", "1-Mar"], [-1] * 4),
    ],
)
def test_respellings_join_no_distinct_genes(names, respelt, places):
    shared = list(range(len(names), len(names) + 3))
    assert_matched(table(names + SYMBOLS), table(respelt + SYMBOLS), places + shared)


def test_repeats_that_r_made_unique():
    with_ids = table(["TBCE", "CD4", "TBCE"], gene_ids=IDS)
    assert_matched(with_ids, table(["TBCE.1", "TBCE", "CD4"]), [1, 2, 0])
    assert_matched(with_ids, table(["TBCE", "CD4"]), [-1, 1, -1])


@pytest.mark.parametrize("kind", ["NA", None, "", "gene_expression"])
def test_features_without_a_type_are_genes(kind):
    typed = table(["CD4", "CD4", "CD8A"], feature_types=["Antibody", *["Gene Expression"] * 2])
    assert_matched(table(SYMBOLS, feature_types=[kind] * 3), typed, [1, 2, -1])


def test_a_file_of_features_without_a_type(tmp_path):
    studies, h5py = pytest.importorskip("tests.studies"), pytest.importorskip("h5py")
    path = studies.write(studies.samples(1)["s0"], tmp_path / "a", "h5")
    with h5py.File(path, "a") as file:
        file["matrix/features/feature_type"] = [b"NA"] * 76
    assert list(studies.gn.read(path).var["feature_types"]) == ["Gene Expression"] * 76
