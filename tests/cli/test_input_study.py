"""The commands on many samples."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import gpunorm as gn
from gpunorm.matrix.disk.budget import temporary_folder
from gpunorm.matrix.disk.files import StoredArray
from tests.studies import joined, samples, shuffled, write_all


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out.zarr", ""),
        ("out.h5ad", "--embedding residual-pca --min-counts 300"),
        ("out.h5ad", "--method library --compression lzf"),
    ],
)
def test_many_files_equal_one(run, output, options):
    study = samples(4)
    joined(study).write_h5ad("one.h5ad")
    study["s0"].obs["only_here"] = 1.5
    paths = write_all({n: shuffled(a, int(n[1])) for n, a in study.items()}, Path("in"))
    options = "--n-top-genes", 30, "--n-comps", 4, *options.split()
    assert run("preprocess", "one.h5ad", "-o", "ref.h5ad", "--batch", "sample", *options)[0] == 0
    status, out, err = run("preprocess", *paths[::-1], "-o", output, "--all-genes", *options)
    assert (status, err, files()) == (0, "", ["in", "one.h5ad", output, "ref.h5ad"])
    assert "80 are in any, and 64 are in all" in out
    found, expected = gn.read(output), gn.read("ref.h5ad")
    assert (found.X != joined(study, "outer")[found.obs_names].X).nnz == 0
    assert found.obs["only_here"].notna().equals(found.obs["sample"] == "s0")
    found = found[:, found.var["measured_in_all"]]
    for part in (
        lambda a: a.obs["size_factors"],
        lambda a: a.var["binomial_deviance"],
        lambda a: a.layers["normalized"].toarray(),
        lambda a: a.obsm["X_pca"],
    ):
        np.testing.assert_allclose(part(found), part(expected), rtol=1e-4, atol=1e-4)


def test_a_folder_with_the_output_in_it_and_no_batch(run):
    write_all(samples(), Path())
    for batch in ("--batch", "none"), ():
        assert run("normalize", ".", "-o", "out.h5ad", "-f", *batch)[0] == 0
        adata = gn.read("out.h5ad")
        assert adata.n_obs == 120
        assert ("batch" in adata.uns["gpunorm"]["normalize"]["params"]) == (not batch)
    assert "would replace the sample" in run("normalize", ".", "-o", "s0.h5ad", "-f")[2]
    out = run("compare", ".", "-o", "out.html", "--methods", "library", "--labels", "sample")[1]
    assert "120 cells x 68 genes from 3 samples" in out


def test_counts_in_a_layer_of_some(run):
    study = samples(2)
    study["s0"].layers["counts"], study["s0"].X = study["s0"].X, study["s0"].X.log1p()
    paths = write_all(study, Path())
    error = run("normalize", *paths, "-o", "out.h5ad")[2]
    assert "In s0.h5ad: X does not hold counts" in error
    assert "--layer" in error
    assert run("normalize", *paths, "-o", "out.h5ad", "--layer", "counts")[0] == 0
    assert (gn.read("out.h5ad").X != joined(samples(2)).X).nnz == 0


def test_a_failure_at_the_last_file_leaves_nothing(run):
    paths = write_all(samples(), Path(), ["h5"])
    with h5py.File(paths[-1], "r+") as file:
        file["matrix/indices"][-1] = 999
    status, _, error = run("preprocess", *paths, "-o", "out.h5ad", "--report", "run.html")
    assert (status, files()) == (1, ["s0.h5", "s1.h5", "s2.h5"])
    assert "s2.h5" in error


def test_the_report(run):
    write_all(samples(2), Path())
    Path("sheet.csv").write_text("sample,path\n<b>$x_$,s0.h5ad\n肝,s1.h5\n", encoding="utf-8")
    command = "sheet.csv", "-o", "out.h5ad", "--min-counts", 300, "--report"
    assert "must end in .html" in run("preprocess", *command, "run.png")[2]
    assert run("preprocess", *command, "run.html")[::2] == (0, "")
    page = Path("run.html").read_text(encoding="utf-8")
    assert (page.count("<svg"), page.count("<img"), "<b>" in page) == (8, 3, False)
    assert "<th>&lt;b&gt;$x_$</th>" in page
    assert f"left out {80 - gn.read('out.h5ad').n_obs} cells" in page
    assert run("normalize", "s1.h5", "-o", "one.h5ad", "--report", "one.html")[0] == 0
    assert Path("one.html").read_text(encoding="utf-8").count("<svg") == 2


def test_a_sample_with_results_is_not_replaced(run):
    write_all(samples(), Path("in"), ["h5ad"])
    assert run("normalize", "in/s0.h5ad", "-o", "in/s0.h5ad", "-f")[0] == 0
    assert "would replace the sample" in run("normalize", "in", "-o", "in/s0.h5ad", "-f")[2]


@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
def test_forms_emptied_samples_and_the_record(run, output):
    study = samples()
    study["s1"].X = study["s1"].X.sign()
    write_all(study | {"s0_filtered": study["s0"][:30].copy()}, Path("my data"), ["h5ad"])
    options = "--method", "library", "--min-counts", 100, "--device", "cpu"
    status, out, err = run("normalize", "my data", "-o", output, *options)
    assert (status, "from 3 samples" in out, "no cell of 's1'" in err) == (0, True, True)
    adata = gn.read(output)
    assert set(adata.obs["sample"]) == {"s0_filtered", "s2"}
    record = adata.uns["gpunorm"]["command"]
    assert record["line"].startswith(f"gpunorm normalize 'my data' -o {output} --method")
    assert ("CPU" in record["device"], record["libraries"]["numpy"]) == (True, np.__version__)


def test_an_input_that_is_replaced_gives_no_output(run, monkeypatch):
    first, second = write_all(samples(2), Path(), ["h5ad"])
    monkeypatch.setattr(
        "gpunorm.cli.output._announce_other_features", lambda _: second.replace(first)
    )
    assert "s0.h5ad was changed" in run("normalize", first, "-o", "out.h5ad")[2]
    assert files() == ["s0.h5ad"]


def test_the_folder_of_a_killed_run_is_removed_by_the_next(run):
    paths = write_all(samples(2), Path())
    with gn.settings.override(scratch=Path.cwd()), temporary_folder() as in_use:
        for folder in in_use, in_use.with_name(f"{in_use.name}_killed"):
            folder.mkdir(exist_ok=True)
            (folder / "joined.h5ad").touch()
        assert run("normalize", *paths, "-o", "out.h5ad", "--method", "library")[0] == 0
        assert files() == [in_use.name, "out.h5ad", "s0.h5ad", "s1.h5"]


@pytest.mark.parametrize("options", [(), ("--min-counts", 300)])
def test_a_large_study_is_packed_as_it_is_joined_and_not_read_again(run, options, monkeypatch):
    for n in range(3):
        gn.simulate(n_cells=200, n_genes=300, rng=n).write_h5ad(f"s{n}.h5ad", compression="gzip")
    command = "normalize", *files(), "--method", "library", *options
    assert run(*command, "-o", "ref.h5ad")[0] == 0
    read, files_read = StoredArray.read, set()

    def logged(self, *arguments):
        files_read.add(Path(self._array.file.filename).name)
        return read(self, *arguments)

    monkeypatch.setattr(StoredArray, "read", logged)
    assert run(*command, "-o", "out.h5ad", "--memory", "200kB")[0] == 0
    assert files_read == {"s0.h5ad", "s1.h5ad", "s2.h5ad"}
    found, expected = gn.read("out.h5ad"), gn.read("ref.h5ad")
    assert (found.X != expected.X).nnz == 0
    assert (found.layers["normalized"] != expected.layers["normalized"]).nnz == 0
