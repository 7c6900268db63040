"""The ways to give spike-ins and their amounts."""

from dataclasses import dataclass

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.base.options import ConcentrationOption, SpikeInOption
from gpunorm.cli import main
from gpunorm.factors.simple import as_concentrations, as_spike_ins
from gpunorm.methods import registry
from gpunorm.stats.fit import FactorFit, InUns
from tests.matrices import dense, shared_path

anndata = pytest.importorskip("anndata")
pd = pytest.importorskip("pandas")

NAMES, MIX_1, MIX_2 = ["ERCC-00002", "ERCC-00001", "ERCC-00003"], [1500, 0.5, 30], [750, 2, 30]
TABLE = """Re-sort ID\tERCC ID\tconcentration in Mix 1 (attomoles/ul)\tconcentration in Mix 2 (attomoles/ul)\tlog2(Mix 1/Mix 2)
1\tERCC-00001\t0.5\t2\t-2
2\tERCC-00002\t1500\t750\t1
3\tERCC-00003\t30\t30\t0
4\tERCC-00004\t7\t7\t0
"""  # noqa: E501


@dataclass(frozen=True)
class Seen(FactorFit):
    columns: InUns[np.ndarray]
    amounts: InUns[np.ndarray]


def see(
    counts, *, spike_ins: SpikeInOption = None, spike_concentration: ConcentrationOption = None
) -> Seen:
    spikes = as_spike_ins(counts, spike_ins, "see")
    amounts = as_concentrations(spike_concentration, spikes, "see")
    return Seen(np.ones(counts.n_cells), spikes.columns, amounts)


@pytest.fixture
def adata(monkeypatch, tmp_path):
    monkeypatch.setitem(registry.METHODS, "see", f"{__name__}:see")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ercc.tsv").write_text(TABLE)
    adata = anndata.AnnData(np.random.default_rng(0).poisson(9, (20, 6)))
    adata.var_names = ["ERCC1", *NAMES, "Spike_A", "Spike_B"]
    return adata


def seen(adata, **options):
    gn.pp.size_factors(adata, method="see", **options)
    fit = adata.uns["gpunorm"]["fits"]["see"]
    return dict(zip(adata.var_names[fit["columns"]], fit["amounts"], strict=True))


def test_choosing_spike_ins(adata):
    adata.var["spike_concentration"], last_two = np.arange(1.0, 7), np.arange(6) > 3
    assert list(seen(adata)) == NAMES
    adata.var["control"] = last_two
    for choice in "Spike_", "control", last_two, [4, 5], ["Spike_A", "Spike_B"]:
        assert seen(adata, spike_ins=choice) == {"Spike_A": 5, "Spike_B": 6}
    adata.var["spike_in"] = last_two
    assert list(seen(adata)) == ["Spike_A", "Spike_B"]
    assert list(seen(adata, spike_ins="ERCC-")) == NAMES
    with pytest.raises(gn.InputError, match="no gene's name starts"):
        seen(adata, spike_ins="SIRV")


def test_giving_amounts(adata, tmp_path):
    expected = dict(zip(NAMES, MIX_1, strict=True))
    adata.var["amount"] = [np.nan, *MIX_1, np.nan, np.nan]
    shuffled = pd.Series(expected).sort_index()
    for given in "amount", adata.var["amount"], MIX_1, shuffled, "ercc.tsv", tmp_path / "ercc.tsv":
        assert seen(adata, spike_concentration=given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, 'needs the spike-ins\' concentrations.*method="spike_in"'),
        ([1, 2], "each of the 3 spike-ins"),
        ([1, np.nan, 2], "is nan for column 2"),
        ({"ERCC-00001": 1}, "2 of the 3 spike-ins: 'ERCC-00002'"),
        ("absent.tsv", "neither a file nor a column"),
    ],
)
def test_unusable_amounts(adata, given, message):
    with pytest.raises(gn.InputError, match=message):
        seen(adata, spike_concentration=given)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace("\t", ";").replace(".", ","),
        TABLE.replace("1500", "1,500") + "Total\t\t1537.5\t789\n",
        "\ufeff" + TABLE.replace("\t", ",").replace("\n", "\r\n"),
        "ERCC controls\n\n" + TABLE.replace("\t", "; ") + ";;;;\n",
        '"' + TABLE.strip().replace("\t", '","').replace("\n", '"\n"') + '"',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "table").write_bytes(text.encode())
    for mix, amounts in (1, MIX_1), (2, MIX_2):
        expected = dict(zip(NAMES, amounts, strict=True)) | {"ERCC-00004": 7}
        assert gn.read_spike_table(tmp_path / "table", mix=mix) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("1500", "1,500").replace("0.5", "5"), "Line 3 .* '1,500'"),
        (TABLE.replace("00004", "00001"), "Line 5 .* second concentration"),
        (TABLE.replace("ERCC ID", "name"), "no header"),
        (TABLE.splitlines()[0], "no rows"),
    ],
)
def test_unusable_tables(tmp_path, text, message):
    (tmp_path / "table").write_text(text)
    with pytest.raises(gn.InputError, match=message):
        gn.read_spike_table(tmp_path / "table")


def test_the_makers_table():
    table = gn.read_spike_table(shared_path("data/ercc92.tsv"))
    assert (len(table), table["ERCC-00130"]) == (92, 30_000)


def normalized_by_command(adata, arguments):
    adata.write_h5ad("in.h5ad")
    assert main(["normalize", "in.h5ad", "-o", "out.h5ad", *arguments.split()]) == 0
    return anndata.read_h5ad("out.h5ad")


def test_table_on_the_command_line(adata):
    written = normalized_by_command(adata, "--method see --spike-table ercc.tsv --spike-mix 2")
    assert list(written.uns["gpunorm"]["fits"]["see"]["amounts"]) == MIX_2


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("library --target-sum 1e4", {"target_sum": 1e4}),
        ("deseq --option variant=nonzero", {"variant": "nonzero"}),
        (
            "tmm --option variant=tmmwsp --option genes=[0,4]",
            {"variant": "tmmwsp", "genes": [0, 4]},
        ),
        ("spike_in --spike-ins Spike_ --no-log", {"spike_ins": "Spike_", "log": False}),
        ("samstrt --option spike-molecules=50", {"spike_molecules": 50}),
        ("samstrt --option resample=true --seed 3", {"resample": True, "rng": 3}),
    ],
)
def test_command_line_gives_what_python_gives(adata, arguments, options):
    written = normalized_by_command(adata, f"--method {arguments}")
    gn.pp.normalize(adata, method=arguments.split()[0], **options)
    np.testing.assert_allclose(dense(written.layers["normalized"]), adata.layers["normalized"])
    pd.testing.assert_frame_equal(written.obs, adata.obs, check_index_type=False)


@pytest.mark.parametrize("kind", [list, np.array, pd.Index, pd.Series])
def test_amounts_follow_the_order_of_the_given_names(adata, kind):
    found = seen(adata, spike_ins=kind(NAMES[::-1]), spike_concentration=kind(MIX_1[::-1]))
    assert found == dict(zip(NAMES, MIX_1, strict=True))


def test_nothing_but_spike_ins_names_a_method_that_works(adata):
    controls = adata[:, NAMES].copy()
    with pytest.raises(gn.InputError, match=r"All 3 genes are spike-ins.*library"):
        gn.pp.normalize(controls, method="spike_in")
    gn.pp.normalize(controls, method="library")
