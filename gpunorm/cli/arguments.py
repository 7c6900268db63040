"""The commands and their arguments. Each command is the module of the same name."""

import argparse
import ast
import errno
import os
from pathlib import Path
from typing import Any

from gpunorm.base import __version__
from gpunorm.base.errors import InputError
from gpunorm.base.settings import as_bytes
from gpunorm.methods.registry import COMPARED, METHODS


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpunorm", description="Normalize single-cell RNA-seq counts, on the GPU or the CPU."
    )
    parser.add_argument("--version", action="version", version=f"gpunorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        machine = sub.add_argument_group("hardware")
        machine.add_argument(
            "--device",
            choices=["auto", "cpu", "cuda"],
            default="auto",
            help="auto, the default, takes a working GPU",
        )
        machine.add_argument("--threads", type=at_least_one, help="CPU threads (default: all)")
        return sub

    normalize = command("normalize", "add size factors and a normalized layer to a file of counts")
    _add_files(normalize)
    _add_size_factor_options(normalize)

    preprocess = command("preprocess", "normalize, mark deviant genes, and embed the cells")
    _add_files(preprocess)
    _add_size_factor_options(preprocess)
    _add_embedding_options(preprocess)

    project = command("project", "place new cells in a reference's embedding, and label them")
    _add_files(project)
    _add_reference_options(project)

    compare = command("compare", "score the methods on a file of counts, and write a report")
    _add_input_and_output(compare, "the report, a name in .html")
    _add_comparison_options(compare)

    demo = command("demo", "normalize simulated counts, and plot the estimates against the truth")
    demo.add_argument("-o", "--output", type=as_path, help="the plot (default: gpunorm-demo.png)")
    _add_overwrite(demo)
    demo.add_argument("--seed", type=not_negative, default=0, help="of the simulation")

    command("check", "name the device, and run every GPU routine against the CPU")
    return parser


def _add_files(parser: argparse.ArgumentParser) -> None:
    _add_input_and_output(parser, "a name in .h5ad or .zarr")
    parser.add_argument("--compression", choices=["gzip", "lzf"], help="smaller, slower h5ad")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="work on this Dask cluster")
    parser.add_argument(
        "--results-only",
        action="store_true",
        help="write the per-cell and per-gene results and the embedding, without the counts",
    )
    parser.set_defaults(log_in_x=False, report=None)  # for a command that does not normalize


def _add_input_and_output(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=as_path,
        metavar="IN",
        help="raw counts: h5ad, zarr, Cell Ranger h5, an mtx folder, loom or delimited text; or "
        "several of these, a folder of samples or a sample sheet",
    )
    parser.add_argument("-o", "--output", type=as_path, required=True, metavar="OUT", help=output)
    _add_overwrite(parser)
    counts = parser.add_mutually_exclusive_group()
    counts.add_argument("--layer", help="the layer that holds the counts (default: X)")
    counts.add_argument("--raw", action="store_true", help="the counts are in raw.X")
    parser.add_argument(
        "--assume-counts",
        action="store_true",
        default=None,
        help="even if the matrix looks normalized or log-transformed",
    )
    parser.add_argument(
        "--assume-cells",
        action="store_true",
        default=None,
        help="even if most barcodes look like empty droplets",
    )
    filters = parser.add_argument_group("filters, whose cells and genes are left out of the output")
    for flag, meaning in [
        ("--min-counts", "keep the cells with at least this many counts"),
        ("--min-genes", "keep the cells with counts of at least this many genes"),
        ("--min-cells", "then keep the genes with counts in at least this many cells"),
    ]:
        filters.add_argument(flag, type=not_negative, metavar="N", help=meaning)
    formats = parser.add_argument_group("other formats than h5ad and zarr")
    formats.add_argument("--genome", metavar="NAME", help="where there are several; or all")
    formats.add_argument(
        "--feature-types",
        action="extend",
        type=as_names,
        metavar="TYPES",
        help="separated by commas, or all (default: Gene Expression)",
    )
    rows = formats.add_mutually_exclusive_group()
    for flag, value in ("--cells-in-rows", True), ("--genes-in-rows", False):
        meaning = "where a table or an mtx file does not show it"
        rows.add_argument(
            flag, action="store_const", const=value, dest="cells_in_rows", help=meaning
        )
    formats.add_argument(
        "--annotation",
        type=lambda text: list(filter(None, as_names(text))),
        metavar="COLUMNS",
        help='the columns of a table that hold no counts, separated by commas; or ""',
    )
    large = parser.add_argument_group("large data")
    large.add_argument(
        "--memory",
        type=as_size,
        metavar="SIZE",
        help="for counts read from disk (default: 2GB)",
    )
    large.add_argument(
        "--gpu-memory", type=as_size, metavar="SIZE", help="(default: all that is free)"
    )
    large.add_argument(
        "--scratch",
        type=as_path,
        metavar="FOLDER",
        help="for temporary files (default: the output's)",
    )


def _add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f", "--force", "--overwrite", action="store_true", help="replace the output if it exists"
    )


def _add_size_factor_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("normalization")
    group.add_argument(
        "--method",
        default="auto",
        help=f"{', '.join(METHODS)} (default: auto, scran's pooling where it is reliable)",
    )
    group.add_argument(
        "--clusters", metavar="COLUMN", help="a column of obs, auto (default), ranks or none"
    )
    group.add_argument(
        "--batch", metavar="COLUMN", help="of obs, or none (default: the samples, if several)"
    )
    group.add_argument(
        "--min-mean", type=float, help="pooling leaves out genes with a lower average count"
    )
    group.add_argument(
        "--standard-errors",
        action="store_true",
        help="of pooled or refined size factors, from 20 more fits",
    )
    group.add_argument("--seed", type=not_negative, help="of random steps (default: 0)")
    group.add_argument("--conditions", metavar="COLUMN", help="a column of obs, for scnorm")
    _add_spike_ins(group)
    group.add_argument(
        "--option",
        action="append",
        default=[],
        type=as_option,
        metavar="NAME=VALUE",
        help="any option of the method, as in Python; may be repeated",
    )
    group.add_argument(
        "--target-sum", type=float, metavar="TOTAL", help="the mean total of a normalized cell"
    )
    group.add_argument("--no-log", action="store_true", help="store the values without log1p")
    group.add_argument(
        "--key-added",
        type=as_key,
        default="normalized",
        metavar="NAME",
        help="the layer to write",
    )
    group.add_argument(
        "--log-in-x",
        action="store_true",
        help='put the log values in X and the counts in layers["counts"], as scanpy expects',
    )
    group.add_argument(
        "--report", type=as_path, metavar="FILE", help="also draw the run, as a page in .html"
    )


def _add_spike_ins(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--spike-ins",
        metavar="PREFIX",
        help="of their names, or a column of var (default: the column spike_in, or else ERCC-)",
    )
    group.add_argument(
        "--spike-table",
        type=as_path,
        metavar="FILE",
        help="the maker's table of concentrations (default: the column spike_concentration)",
    )
    group.add_argument(
        "--spike-mix", type=int, choices=[1, 2], help="in the spike-in table (default: 1)"
    )


def _add_comparison_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("comparison")
    group.add_argument(
        "--methods",
        action="extend",
        type=as_names,
        metavar="NAMES",
        help=f"separated by commas (default: {', '.join(COMPARED)})",
    )
    group.add_argument("--tsv", type=as_path, metavar="FILE", help="also write the table of scores")
    group.add_argument("--labels", metavar="COLUMN", help="the column of obs with known groups")
    group.add_argument(
        "--groups",
        nargs=2,
        metavar="LABEL",
        help="to test for differential expression (default: the largest two)",
    )
    group.add_argument(
        "--true-factors", metavar="COLUMN", help="of obs (default: true_size_factors, if it exists)"
    )
    group.add_argument(
        "--max-cells",
        type=at_least_one,
        metavar="N",
        help="more are sampled (default: 5000)",
    )
    group.add_argument(
        "--seed",
        dest="rng",
        type=not_negative,
        metavar="SEED",
        help="of the sample and the splits",
    )
    _add_spike_ins(group)


def _add_embedding_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("genes and embedding")
    group.add_argument(
        "--n-top-genes",
        type=at_least_one,
        metavar="N",
        help="(default: 2000, or 3000 for sctransform)",
    )
    group.add_argument(
        "--embedding",
        choices=["default", "log-pca", "residual-pca", "glm-pca", "sctransform"],
        default="default",
        help="the default is a PCA that does not follow the cells' depth",
    )
    group.add_argument(
        "--n-comps",
        type=at_least_one,
        metavar="N",
        help="(default: 30 for default and glm-pca, and else 50; fewer for small data)",
    )


def _add_reference_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reference")
    group.add_argument(
        "--reference",
        type=as_path,
        required=True,
        metavar="FILE",
        help="an h5ad file or zarr store that gpunorm has embedded, or a saved fit",
    )
    group.add_argument(
        "--key", metavar="NAME", help="its embedding in obsm (default: X_pca, or the only one)"
    )
    group.add_argument("--labels", metavar="COLUMN", help="of its obs, to carry over")
    group.add_argument(
        "--n-neighbors",
        type=at_least_one,
        default=15,
        metavar="N",
        help="of its cells, which vote on a label (default: 15)",
    )
    group.add_argument(
        "--batch", metavar="COLUMN", help="of the new cells' obs (default: as in the reference)"
    )
    group.add_argument(
        "--key-added", type=as_key, metavar="NAME", help="in obsm (default: the reference's)"
    )


# Turns the text of an argument into its value.


def as_path(text: str) -> Path:
    """A shell leaves the ~ of --output=~/out.h5ad as it is."""
    if not text:  # as from a variable that is not set; it would stand for the current folder
        raise argparse.ArgumentTypeError("the name is empty")
    found = Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises for an unknown user)
    try:
        found.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise argparse.ArgumentTypeError(f"{text!r} is a loop of symbolic links") from None
    return found


def as_key(text: str) -> str:
    """HDF5 and zarr have their own use for some names."""
    if text.startswith(".") or text == "zarr.json" or "\\" in text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} cannot be the name of a layer in a file")
    return text


def as_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def as_option(text: str) -> tuple[str, Any]:
    """A value that is no Python literal is text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    is_word = value.lower() in ("true", "false", "none")
    try:
        return name.replace("-", "_"), ast.literal_eval(value.capitalize() if is_word else value)
    except (ValueError, SyntaxError, TypeError):
        return name.replace("-", "_"), value


def as_size(text: str) -> int:
    try:
        return as_bytes(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def not_negative(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    if int(text) >= 2**128:  # beyond NumPy's own seeds
        raise argparse.ArgumentTypeError("the number is too large")
    return int(text)


def at_least_one(text: str) -> int:
    if not_negative(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
