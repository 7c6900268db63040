"""Where the results go in the output, and the last lines, which say so."""

import argparse
from collections.abc import Collection

from anndata import AnnData

from gpunorm.cli.study import is_study
from gpunorm.io.opening import Input
from gpunorm.io.writers.arrangement import Arrangement

#: With --log-in-x, the layer in which the log values wait to be written.
LOG_LAYER = "X"
COUNTS = "layers/counts"


def put_logs_in_x(source: Input, counts: str, raw_counts: object, layout: Arrangement) -> None:
    """As scanpy expects them. `counts` is their path. What is in the way gets another name."""
    adata = source.adata
    taken = {f"layers/{name}" for name in adata.layers}

    def set_aside(path: str) -> None:
        new = f"layers/original_{path.removeprefix('layers/')}"
        while new in taken:
            new += "_"
        layout.moved[path] = new

    logs = f"layers/{LOG_LAYER}"
    layout.added["X"] = (
        layout.added.pop(logs) if logs in layout.added else adata.layers.pop(LOG_LAYER)
    )
    adata.uns["log1p"] = {"base": None}
    if counts != COUNTS:
        if COUNTS in taken:
            set_aside(COUNTS)
        if raw_counts is None:
            layout.moved[counts] = COUNTS
        else:
            layout.added[COUNTS] = raw_counts
    if counts != "X" and adata.X is not None:
        set_aside("X")


def in_python(path: str) -> str:
    place, _, name = path.partition("/")
    return "raw.X" if path == "raw/X" else f'{place}["{name}"]' if name else place


def say_what_is_next(
    arguments: argparse.Namespace, adata: AnnData, written: Collection[str], counts: str
) -> None:
    """`written` are the paths of the results, and `counts` that of the counts."""
    values = next((path for path in written if path.startswith("layers/") and path != COUNTS), None)
    # A method's own results can be in obsm too, but `project` writes nothing else there.
    prefix = "obsm/" if arguments.command == "project" else "obsm/X_"
    embedding = next((path for path in written if path.startswith(prefix)), None)
    places = {
        "the counts": None if arguments.results_only else COUNTS if arguments.log_in_x else counts,
        "the normalized values": "X" if arguments.log_in_x else values,
        "the size factors": "obs/size_factors" * ("size_factors" in adata.obs),
        "the chosen genes": "var/highly_variable" * (arguments.command == "preprocess"),
        "the embedding": embedding,
    }
    print(f"{arguments.output} holds")
    for what, path in places.items():
        if path:
            print(f"  {what} in {in_python(path)}")
    print("Next, in Python:\n  import gpunorm as gn, scanpy as sc")
    print(f"  adata = gn.read({str(arguments.output)!r})")
    if embedding is not None:
        remark = '  # or first integrate the samples, by obs["sample"]' * is_study(adata)
        print(f'  sc.pp.neighbors(adata, use_rep="{embedding.removeprefix("obsm/")}"){remark}')
    elif not arguments.results_only:
        path = places["the counts"] or ""
        layer = f", layer={path.removeprefix('layers/')!r}" * path.startswith("layers/")
        print(f"  gn.pp.embed(adata{', use_raw=True' if path == 'raw/X' else layer})")
        print("  sc.pp.neighbors(adata)")
    if embedding is None and arguments.results_only:
        print("  # adata.obs and adata.var have the names of the cells and genes, for joining")
        return
    print('  sc.tl.leiden(adata, flavor="igraph")')
    if (values or arguments.log_in_x) and not getattr(arguments, "no_log", False):
        layer = "" if arguments.log_in_x else f", layer={str(values).removeprefix('layers/')!r}"
        # scanpy would take raw where there is one.
        raw = ", use_raw=False" * (adata.raw is not None)
        print(f'  sc.tl.rank_genes_groups(adata, "leiden"{layer}{raw})')
