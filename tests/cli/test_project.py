from pathlib import Path

import numpy as np
import pytest

import gpunorm as gn

pytest.importorskip("anndata")


@pytest.fixture
def query(tmp_path):
    cells = gn.simulate("strong", n_cells=600, n_genes=400)
    cells[::2].copy().write_h5ad(tmp_path / "atlas.h5ad")
    query = cells[1::2, :30:-1].copy()
    query.write_h5ad(tmp_path / "new.h5ad")
    return query


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ready.h5ad", ""),
        ("ready.zarr", "--results-only"),
        ("ready.h5ad", "--embedding log-pca --log-in-x"),
        ("ready.h5ad", "--embedding glm-pca --n-comps 3"),
        ("ready.h5ad", "--embedding sctransform"),
    ],
)
def test_it_gives_what_the_function_gives(run, query, name, options):
    assert run("preprocess", "atlas.h5ad", "-o", name, *options.split())[0] == 0
    status, out, err = run(*f"project new.h5ad --reference {name} -o o.h5ad --labels label".split())
    assert (status, err) == (0, "")
    assert 'obs["predicted_label"]' in out

    gn.pp.project(query, gn.read(name), labels="label")
    written, ((key, scores),) = gn.read("o.h5ad"), query.obsm.items()
    np.testing.assert_allclose(written.obsm[key], scores, atol=1e-4 * np.abs(scores).max())
    assert (written.obs["predicted_label"] == query.obs["predicted_label"]).all()
    assert (written.obs["predicted_label"] == query.obs["label"]).mean() > 0.9
    assert (written.X != query.X).nnz == 0


def test_it_says_how_many_cells_are_unknown(run, query):
    atlas = gn.read("atlas.h5ad")
    absent = atlas.obs["label"].iloc[0]
    gn.pp.embed(atlas := atlas[atlas.obs["label"] != absent].copy())
    atlas.write_h5ad("ready.h5ad")
    command = "project new.h5ad --reference ready.h5ad --labels label -o o.h5ad --force"
    is_absent = query.obs["label"] == absent
    assert f'obs["novelty"]: above 0.5 in {is_absent.sum()} cells' in run(*command.split())[1]
    assert ((gn.read("o.h5ad").obs["predicted_label"] == "unknown") == is_absent).all()
    assert "unknown" not in run(*command.split(), "--max-novelty", "1")[1]


def test_a_saved_fit_places_several_samples(run, query):
    run("preprocess", "atlas.h5ad", "-o", "ready.h5ad")
    gn.load_fit(gn.read("ready.h5ad")).save("fit.npz")
    query[:100].copy().write_h5ad("a.h5ad")
    query[100:].copy().write_h5ad("b.h5ad")
    options = "--reference fit.npz -o o.h5ad --key-added atlas --results-only"
    status, out, _ = run("project", "a.h5ad", "b.h5ad", *options.split())
    assert status == 0
    assert 'use="obsm.atlas"' in out or 'use_rep="atlas"' in out
    gn.pp.project(query, gn.load_fit("fit.npz"))
    np.testing.assert_allclose(gn.read("o.h5ad").obsm["atlas"], query.obsm["X_pca"], atol=1e-4)


@pytest.mark.usefixtures("query")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--reference atlas.h5ad -o o.h5ad", "holds no stored fit"),
        ("--reference absent.h5ad -o o.h5ad", "absent.h5ad"),
        ("--reference ready.h5ad -o o.h5ad --labels type", "'type'"),
        ("--reference ready.h5ad -o o.h5ad --key X_umap", "no stored fit for 'X_umap'"),
        ("--reference ready.h5ad -o ready.h5ad --force", "would change the reference"),
    ],
)
def test_a_wrong_reference_is_refused_before_the_query_is_read(run, options, message):
    run("preprocess", "atlas.h5ad", "-o", "ready.h5ad")
    before = Path("ready.h5ad").read_bytes()
    status, out, err = run("project", "new.h5ad", *options.split())
    assert (status, out) == (1, "")
    assert message in err
    assert Path("ready.h5ad").read_bytes() == before
    assert not Path("o.h5ad").exists()
