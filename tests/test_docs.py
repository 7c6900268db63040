"""Runs the examples in the README and the docs, a page at a time, and follows their links."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import scipy.io

import gpunorm as gn
from gpunorm.cli import main
from gpunorm.methods import registry
from gpunorm.stats.neighbours import LOW_MIXING
from tests.annotated import assert_exact_components, in_storage
from tests.embeddings.measures import batch_mixing, kappa
from tests.matrices import SHARED
from tests.pp.test_by_type import ANTIBODIES, GENES, PEAKS, joint

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
#: The only commands that are not run: they need the network or Docker, or are tests or benchmarks.
NOT_RUN = r"pip install|curl -O|docker build|(python -m )?pytest|python -m (bench|tests)\."
#: These have tests of their own, which also check their results.
CHECKED = r"architecture|tutorials|what-to-run"
PBMC = SHARED / "data" / "pbmc3k.h5ad"
#: As the simulated cells are, which stand in where the real ones are absent.
without_mitochondria = pytest.mark.filterwarnings("ignore:No mitochondrial genes")
SCANPY_HAS_USE = tuple(map(int, version("scanpy").split(".")[:2])) >= (1, 13)
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Blocks of `text` are output, and those of `pycon` come from docstrings."""
    return [block for block in FENCED.findall(text_of(page)) if block[0] not in ("text", "pycon")]


def commands(script):
    for line in script.replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            if words := shlex.split(command, comments=True):
                yield words


class Shell(ExitStack):
    def __init__(self):
        super().__init__()
        self.addresses = {}

    def run(self, words):
        words = [self.addresses.get(word, word) for word in words]
        while "=" in words[0]:  # the threads of a benchmark
            words.pop(0)
        if words[:2] == ["docker", "run"]:  # the image's entry point is the command
            words = words[words.index("gpunorm") :]
        if words[0] == "gpunorm":
            assert main(words[1:]) == 0, words
        elif words[0] == "tar":
            subprocess.run(words, check=True)
        elif words[:2] == ["dask", "scheduler"]:
            # On a port of its own, so that no other scheduler on this machine is reached.
            self._start([*words, "--port", "0", "--scheduler-file", "scheduler.json"])
            self.addresses["tcp://127.0.0.1:8786"] = _when_written("scheduler.json")["address"]
        elif words[:2] == ["dask", "worker"]:
            self._start(words)
        else:
            assert re.match(NOT_RUN, " ".join(words)), f"no test runs {words}"
            assert words[:2] != ["python", "-m"] or find_spec(words[2])

    def _start(self, words):
        words.remove("&")
        process = subprocess.Popen([sys.executable, "-m", *words])
        self.callback(process.wait, 60)
        self.callback(process.terminate)


def _when_written(name):
    for _ in range(600):
        try:
            return json.loads(Path(name).read_text())
        except (FileNotFoundError, ValueError):
            time.sleep(0.1)
    pytest.fail(f"{name} was not written")


def run_page(page):
    """In order, in one namespace, which is returned."""
    module = sys.modules["example"]
    with Shell() as shell:
        for language, code in examples(page):
            assert language in ("python", "sh"), "mark the block as python, sh or text"
            if language == "python":
                if not SCANPY_HAS_USE:  # the reader follows the comment
                    code = re.sub(r'use="\S+"\) +# before scanpy 1.13: (.*)', r"\1)", code)
                exec(compile(code, page.name, "exec"), vars(module))
            else:
                for words in commands(code):
                    shell.run(words)
    return module


@pytest.fixture
def _readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", ModuleType("example"))
    adata = gn.simulate(n_cells=45, n_genes=60, depth=5)
    adata.obs["cell_type"] = adata.obs["label"]
    adata.write_h5ad("counts.h5ad")
    with gn.settings.override():
        yield


@pytest.mark.usefixtures("_readers_folder")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and not re.search(CHECKED, name_of(page))],
    ids=name_of,
)
def test_examples_run(page):
    module = run_page(page)
    assert hasattr(module, "gn") == ("```python" in text_of(page))


def write_download(adata):
    """As 10x Genomics packs it."""
    folder = Path("packed")
    folder.mkdir()
    scipy.io.mmwrite(folder / "matrix.mtx", adata.X.T)
    (folder / "barcodes.tsv").write_text("".join(f"{name}\n" for name in adata.obs_names))
    (folder / "genes.tsv").write_text("".join(f"id_{name}\t{name}\n" for name in adata.var_names))
    with tarfile.open("pbmc3k_filtered_gene_bc_matrices.tar.gz", "w:gz", compresslevel=1) as packed:
        packed.add(folder, "filtered_gene_bc_matrices/hg19")


@pytest.mark.first
@without_mitochondria
@pytest.mark.usefixtures("_readers_folder")
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_tutorial_finds_the_cell_types():
    from matplotlib import pyplot

    source = gn.read(PBMC) if PBMC.exists() else gn.simulate(n_cells=300, n_genes=1500)
    write_download(source)
    pyplot.switch_backend("agg")
    page = DOCS / "tutorials" / "one-sample.md"
    adata = run_page(page).adata
    pyplot.close("all")

    types = source.obs["label"].str.replace("Naive |Memory ", "", regex=True)  # no sharp border
    by_cluster = pd.crosstab(adata.obs["leiden"], types)
    assert by_cluster.max(axis=1).sum() > 0.9 * adata.n_obs  # cells of their cluster's main type
    assert adata.X.max() < 10 < adata.layers["counts"].max()
    assert gn.read("ready.h5ad").obsm["X_pca"].shape == (adata.n_obs, 30)
    if PBMC.exists():
        assert f"over {adata.n_obs // 100 * 100:,} cells" in text_of(page)
        names = adata.uns["rank_genes_groups"]["names"]
        top = [set(names[cluster][:6]) for cluster in names.dtype.names]
        markers = re.findall(r"^\| ([A-Z][A-Z\d-]+), ([A-Z\d-]+)", text_of(page), re.MULTILINE)
        assert len(markers) == 8
        assert [pair for pair in markers if not any(set(pair) <= genes for genes in top)] == []


def write_samples():
    if (study := SHARED / "data" / "pbmc_study").exists():
        shutil.copytree(study, "samples")
    else:
        Path("samples").mkdir()
        cells = gn.simulate("strong", n_cells=900, n_genes=1500)
        for k, name in enumerate(["five_prime", "three_prime_v2", "three_prime_v3"]):
            cells[k::3, 20 * k :].copy().write_h5ad(f"samples/{name}.h5ad")


@pytest.mark.first  # in the same process as the other, so that scanpy compiles its code once
@pytest.mark.usefixtures("_readers_folder")
@without_mitochondria
def test_the_study_tutorial_joins_the_samples_and_maps_one():
    write_samples()
    found = run_page(DOCS / "tutorials" / "study.md")

    cells = found.adata.obs
    shares = pd.crosstab(cells["leiden"], cells["sample"], normalize="index")
    assert shares.to_numpy().max() < 0.8  # no cluster is of one sample
    assert shares.to_numpy().min() > 0
    assert found.bulk.X.sum() == found.adata.layers["counts"].astype(float).sum()
    own = cells["leiden"][cells["sample"] == "three_prime_v3"]
    predicted = found.query.obs["predicted_leiden"]
    names = cells["original_name"][own.index] if "original_name" in cells else own.index
    agrees = predicted.astype(str).reindex(names).to_numpy() == own.to_numpy(str)
    assert agrees.mean() > 0.9
    assert cells.groupby("leiden", observed=True)["pct_counts_mt"].median().max() < 20  # none dying
    assert gn.read("mapped.h5ad").obs["predicted_leiden"].equals(predicted)


def real_or_simulated(name, **size):
    if (path := SHARED / "data" / f"{name}.h5ad").exists():
        return gn.read(path)
    adata = gn.simulate("strong", n_cells=150, **size)
    adata.obs["area_um2"] = adata.obs["true_size_factors"]
    if "mixology" in name:
        adata.var["spike_in"] = np.arange(adata.n_vars) < 100
    return adata


def write_other_types():
    raw = joint(120, 1500)
    raw[:120, PEAKS].copy().write_h5ad("atac.h5ad")
    raw[:120, np.append(GENES, PEAKS)].copy().write_h5ad("multiome.h5ad")
    raw = raw[:, np.append(GENES, ANTIBODIES)]
    for folder, adata in (Path("cite_raw"), raw), (Path("cite_filtered"), raw[:120]):
        folder.mkdir()
        scipy.io.mmwrite(folder / "matrix.mtx", adata.X.T.astype(int))
        adata.obs.to_csv(folder / "barcodes.tsv", header=False)
        features = adata.var.assign(name=adata.var_names)[["name", "feature_types"]]
        features.to_csv(folder / "features.tsv", sep="\t", header=False)


@pytest.mark.usefixtures("_readers_folder")
@pytest.mark.filterwarnings("ignore:The gene lists differ")
@without_mitochondria
def test_the_advice_for_each_kind_of_data_holds():
    droplets = real_or_simulated("pbmc3k", n_genes=1000)[:600].copy()
    droplets.obs["donor"] = np.arange(droplets.n_obs) % 2
    for name in "droplets", "atlas":
        droplets.write_h5ad(f"{name}.h5ad")
    real_or_simulated("mixology_rnamix_celseq2", n_genes=1000).write_h5ad("plate.h5ad")
    panel = real_or_simulated("osmfish_cortex", n_genes=60, depth=5)
    panel.obs["area"] = panel.obs["area_um2"]
    panel[panel.obs["label"] != "Excluded"].copy().write_h5ad("panel.h5ad")
    write_samples()
    write_other_types()
    found = run_page(DOCS / "guides" / "what-to-run.md")
    by_command = gn.read("cite.h5ad").to_df("normalized")
    np.testing.assert_allclose(by_command, found.called.to_df("normalized"), atol=1e-4)
    assert kappa(found.cite.obsm["X_adt"], np.arange(120) % 3) > 0.9
    np.testing.assert_allclose(found.multiome.obsm["X_atac"], found.atac.obsm["X_pca"], atol=1e-3)
    assert found.part.obs["label"].nunique() == 1

    def types_told(adata):
        return kappa(adata.obsm["X_pca"], adata.obs["label"].to_numpy(str))

    assert min(map(types_told, [found.droplets, found.plate, found.panel])) > 0.7
    assert gn.read("results.h5ad").obsm["X_pca"].shape == (droplets.n_obs, 30)
    assert found.study.obs["sample"].nunique() == 3
    samples = found.study.obs["sample"].cat.codes.to_numpy()
    assert batch_mixing(found.study.obsm["X_integrated"], samples) > LOW_MIXING
    if PBMC.exists():
        values = np.ravel(found.plate.layers["normalized"].expm1().sum(axis=1))
        by_amount = pd.Series(values).groupby(found.plate.obs["rna_amount_pg"].to_numpy()).median()
        assert (np.diff(np.log2(by_amount)) > 0.5).all()  # each amount is twice the last
        for adata, factors in (found.plate, "size_factors"), (found.panel, "area"):
            as_advised = types_told(adata)
            gn.pp.embed(adata, size_factors=factors)
            assert types_told(adata) < as_advised


@pytest.mark.usefixtures("_readers_folder")
def test_the_method_that_the_architecture_adds_works_everywhere(monkeypatch, fast_device):
    page = DOCS / "contributing" / "architecture.md"
    name, module, function = re.search(r'`"(\w+)": "([\w.]+):(\w+)"`', text_of(page)).groups()
    monkeypatch.setitem(sys.modules, module, run_page(page))
    monkeypatch.setitem(registry.METHODS, name, f"{module}:{function}")

    assert (
        main(f"normalize counts.h5ad -o out.h5ad --method {name} --option n_left_out=5".split())
        == 0
    )
    adata = gn.read("out.h5ad")
    counts, used = adata.X.toarray(), adata.var[f"{name}_used"].to_numpy()
    assert used.sum() == adata.n_vars - 5
    assert counts[:, used].sum(axis=0).max() <= counts[:, ~used].sum(axis=0).min()
    totals = counts[:, used].sum(axis=1)
    found = gn.size_factors(counts, method=name, n_left_out=5, device=fast_device)
    assert found == pytest.approx(totals / totals.mean())
    assert found == pytest.approx(adata.obs["size_factors"].to_numpy())

    gn.pp.normalize(adata, method=name)
    gn.pp.highly_variable_genes(adata, layer="normalized", n_top_genes=30)
    values = adata.layers["normalized"].toarray()[:, adata.var["highly_variable"]]
    for storage in "csr", "backed", "dask":
        with in_storage(gn.read("counts.h5ad"), storage, Path()) as other:
            gn.pp.highly_variable_genes(other, method=name, n_top_genes=30, device=fast_device)
            gn.pp.log_pca(other, 3, method=name, device=fast_device)
        assert_exact_components(other, values, adata.var["highly_variable"])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_block_is_found(page):
    assert not re.search(r"```|~~~", FENCED.sub("", text_of(page)))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCED.sub("", text_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)", text_of(DOCS / "README.md"))
    assert {DOCS / name for name in [*listed, "README.md"]} == set(PAGES[1:])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_scanpy_is_called_as_its_newest_release_asks(page):
    for name, arguments in re.findall(r"\bsc\.(?:pp|tl)\.(\w+)\(([^()]*)\)", text_of(page)):
        assert not re.search(r"\b(use_rep|use_raw|layer|inplace|key_added|copy)=", arguments)
        assert name != "neighbors" or "use=" in arguments
