from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpunorm as gn

COMMAND = ("compare", "a<b>.h5ad", "-o", "report.html", "--device", "cpu")


@pytest.fixture(autouse=True)
def _counts(tmp_path):
    adata = gn.simulate("varying", n_cells=45, n_genes=60, depth=5)
    adata.var_names = [f"S{name}" if n < 8 else name for n, name in enumerate(adata.var_names)]
    adata.raw = adata.copy()
    adata = adata[:, :50].copy()
    adata.layers["logged"] = adata.X.log1p().astype(np.float32)
    adata.write_h5ad(tmp_path / COMMAND[1])


def files():
    return sorted(path.name for path in Path().iterdir())


def test_report_on_a_sample_of_a_file(run):
    groups = ("--labels", "label", "--groups", "population_3", "population_1")
    options = ("--methods", "spike_in,linnorm", "--spike-ins", "S", "--max-cells", 30, "--raw")
    options += ("--tsv", "scores.tsv")
    status, output, errors = run(*COMMAND, *groups, *options)
    assert (status, errors) == (0, "")
    assert "kappa" in output
    assert "\nCould not run: linnorm (" in output
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<h1>Normalization methods on a&lt;b&gt;.h5ad</h1>" in page
    assert "A random sample of 30 of the 45 cells" in page
    assert "same 52 of the 60 genes" in page
    assert "in “population_3”, against “population_1”" in page
    assert page.index('class="verdict"') < page.index("<table>")
    assert files() == ["a<b>.h5ad", "report.html", "scores.tsv"]
    table = pd.read_csv("scores.tsv", sep="\t", index_col=0)
    assert f"{table.loc['spike_in', 'kappa']:.3f}" in output
    assert list(table.index[table["reason"].notna()]) == ["linnorm"]


def test_an_old_report_is_replaced_only_on_request_and_only_by_a_whole_one(run, monkeypatch):
    Path("report.html").write_text("old")
    assert "--force" in run(*COMMAND)[2]

    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:99].encode())
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fill_the_disk)
        assert "Nothing was written" in run(*COMMAND, "--methods", "grm", "--force")[2]
    assert Path("report.html").read_text() == "old"
    assert files() == ["a<b>.h5ad", "report.html"]
    assert run(*COMMAND, "--methods", "none", "--force")[0] == 0
    assert "No labels were given" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("-o", "a<b>.h5ad", "--force"), "must end in .html"),
        (("--tsv", "a<b>.h5ad", "--force"), "must end in .tsv"),
        (("--methods", "scran"), "not 'scran'"),
        (("--labels", "type"), "no such column"),
        (("--layer", "logged"), "X looks like counts"),
    ],
)
def test_mistakes_get_one_line_and_no_file(run, options, message):
    status, _, errors = run(*COMMAND, *options)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert files() == ["a<b>.h5ad"]
