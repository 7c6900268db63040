import pickle
from base64 import b64decode
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import gpunorm as gn

LABELS = ["<script>alert(1)</script>", r"$\oops$ & co", "_first"]
METHOD = r"<b>$\nonsense$"
PLOTS = ["pca", "tsne", "size_factors", "scores", "de_overlap"]


@pytest.fixture(scope="module")
def table():
    adata = gn.simulate("varying", n_cells=60, n_genes=60, depth=5)
    labels = adata.obs["label"].cat.rename_categories(LABELS)
    methods = {"spike_in": {}, "none": {}, METHOD: {"method": "library"}}
    return gn.compare(adata, methods=methods, labels=labels, max_cells=40, device="cpu")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("plot", PLOTS)
def test_names_are_drawn_as_they_are(table, plot):
    figure = getattr(gn.pl, plot)(table, figure=Figure())
    figure.savefig(BytesIO(), dpi=30)  # a formula would fail to parse
    texts = {text.get_text() for text in figure.findobj(Text)}
    assert {METHOD, *(LABELS if plot in PLOTS[:3] else [])} <= texts
    assert "spike_in" not in texts


def test_points_have_their_cells_places_and_their_labels_colours(table):
    figure = gn.pl.size_factors(table, figure=Figure())
    (points,), cells = figure.axes[0].collections, table.details.cells
    colours = {
        name: tuple(mark.get_color())
        for name, mark in zip(LABELS, figure.legends[0].legend_handles, strict=True)
    }
    sizes, factors = cells["library_size"], table.details.size_factors[METHOD]
    expected = zip(sizes, factors, map(colours.get, cells["label"]), strict=True)
    drawn = zip(
        *np.asarray(points.get_offsets()).T, map(tuple, points.get_facecolor()), strict=True
    )
    assert sorted(drawn) == sorted(expected)


def test_plots_follow_the_rows_of_the_table(table):
    figure = gn.pl.pca(table.loc[[METHOD, "none"]], figure=Figure())
    assert [panel.get_title() for panel in figure.axes] == [METHOD, "none"]
    with pytest.raises(gn.InputError, match="has size factors"):
        gn.pl.size_factors(table.loc[["none"]])
    with pytest.raises(gn.InputError, match="compare returns"):
        gn.pl.pca(pd.DataFrame(table))


@pytest.mark.parametrize("plot", [*PLOTS, "report"])
def test_what_cannot_be_plotted_is_refused(table, plot):
    plot = getattr(gn.pl, plot)
    with pytest.raises(gn.InputError, match="For one row"):
        plot(table.loc["none"])
    if plot is not gn.pl.report:
        with pytest.raises(gn.InputError, match="whole Figure, not Axes"):
            plot(table, figure=Figure().subplots())
    if plot is not gn.pl.scores:  # the renamed row would silently lose its panels
        with pytest.raises(gn.InputError, match="'raw' are not among the compared"):
            plot(table.rename(index={"none": "raw"}))


def test_scores_of_several_tables_can_be_plotted_together(table):
    figure = gn.pl.scores(pd.concat([table, table]), figure=Figure())
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["none", METHOD] * 2


def test_the_page_stands_alone_and_keeps_text_as_text(table):
    page = Page(gn.pl.report(table, title="</title><u>mine"))
    assert not {"script", "b", "u", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == len(PLOTS)
    for source in sources:
        assert b64decode(source.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    assert {"</title><u>mine", METHOD, *LABELS} <= set(page.texts)
    assert f"{table.loc['none', 'silhouette']:.3f}" in page.texts
    assert "Could not run: spike_in (needs spike-ins, and none were found)." in page.texts
    assert "A random sample of 40 of the 60 cells" in "".join(page.texts)


def test_a_page_is_made_even_if_no_method_ran(table):
    page = gn.pl.report(table.loc[["spike_in"]])
    assert "Could not run" in page
    assert "<img" not in page


def test_a_pickled_table_is_plotted(table):
    panels = gn.pl.pca(pickle.loads(pickle.dumps(table)), figure=Figure()).axes
    assert panels[0].get_title() == "none"
