"""The commands and their arguments. Each command is the module of the same name."""

import argparse
import ast
import errno
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gpunorm.base import __version__
from gpunorm.base.errors import InputError
from gpunorm.base.settings import as_bytes
from gpunorm.methods.registry import COMPARED_BY_DEFAULT, METHODS

OVERWRITE = "-f --force --overwrite", "replace the output if it exists"


def build_parser() -> argparse.ArgumentParser:
    summary = "Normalize single-cell RNA-seq counts, on the GPU or the CPU."
    parser = argparse.ArgumentParser(prog="gpunorm", description=summary)
    parser.add_argument("--version", action="version", version=f"gpunorm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        add, devices = _group(sub, "hardware"), ["auto", "cpu", "cuda"]
        add("--device", "auto, the default, takes a working GPU", choices=devices, default="auto")
        add("--threads THREADS", "CPU threads (default: all)", at_least_one)
        return sub

    normalize = command("normalize", "add size factors and a normalized layer to a file of counts")
    any_output = "a name in .h5ad or .zarr; or .h5mu, to normalize by modality"
    _add_files(normalize, any_output)
    _add_size_factor_options(normalize)

    preprocess = command("preprocess", "normalize, choose genes, and embed the cells")
    _add_files(preprocess, any_output)
    _add_size_factor_options(preprocess)
    _add_embedding_options(preprocess)

    project = command("project", "place new cells in a reference's embedding, and label them")
    _add_files(project, "a name in .h5ad or .zarr")
    _add_reference_options(project)

    compare = command("compare", "score the methods on a file of counts, and write a report")
    _add_input_and_output(compare, "the report, a name in .html")
    _add_comparison_options(compare)

    demo = command("demo", "normalize simulated counts, and plot the estimates against the truth")
    _add(demo, "-o --output OUTPUT", "the plot (default: gpunorm-demo.png)", as_path)
    _add(demo, *OVERWRITE)
    _add(demo, "--seed SEED", "of the simulation", not_negative, default=0)

    command("check", "name the device, and run every GPU routine against the CPU")
    return parser


def _add(target: Any, usage: str, meaning: str, convert: Any = None, **options: Any) -> None:
    """Add an option as the help shows it, such as "--batch COLUMN". A bare flag is a switch."""
    flags = usage.split()
    if not flags[-1].startswith("-"):
        options |= {"metavar": flags.pop(), "type": convert}
    elif "choices" not in options:
        options.setdefault("action", "store_true")
    target.add_argument(*flags, help=meaning, **options)


def _group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """Start a section of the help, and return `_add` for it."""
    return partial(_add, parser.add_argument_group(title))


def _add_files(parser: argparse.ArgumentParser, output: str) -> None:
    _add_input_and_output(parser, output)
    _add(parser, "--compression", "smaller, slower h5ad", choices=["gzip", "lzf"])
    _add(parser, "--scheduler ADDRESS", "work on this Dask cluster")
    meaning = "write the per-cell and per-gene results and the embedding, without the counts"
    _add(parser, "--results-only", meaning)
    parser.set_defaults(log_in_x=False, report=None, seed=None)  # which `project` has no flags for


def _add_input_and_output(parser: argparse.ArgumentParser, output: str) -> None:
    meaning = (
        "raw counts: h5ad, h5mu, zarr, Cell Ranger h5, an mtx folder, loom or delimited text; or "
        "several of these, a folder of samples or a sample sheet"
    )
    _add(parser, "inputs IN", meaning, as_path, nargs="+")
    _add(parser, "-o --output OUT", output, as_path, required=True)
    _add(parser, *OVERWRITE)
    counts = parser.add_mutually_exclusive_group()
    _add(counts, "--layer LAYER", "the layer that holds the counts (default: X)")
    _add(counts, "--raw", "the counts are in raw.X")
    meaning = "of several samples, also keep the genes that some lack, with zeros there"
    _add(parser, "--all-genes", meaning)
    assume = partial(_add, parser, default=None)  # which leaves it to the settings
    assume("--assume-counts", "even if the matrix looks normalized or log-transformed")
    assume("--assume-cells", "even if most barcodes look like empty droplets")

    add = _group(parser, "filters, whose cells and genes are left out of the output")
    add("--qc", "first drop each sample's empty droplets, damaged cells and doublets")
    add("--keep-doublets", "in --qc, as for plates and spatial data (also give --assume-cells)")
    add("--doublet-rate SHARE", "for --qc (default: 0.008 for each 1,000 cells)", float)
    add("--min-counts N", "keep the cells with at least this many counts", not_negative)
    add("--min-genes N", "keep the cells with counts of at least this many genes", not_negative)
    meaning = "keep the cells with at most this percentage of mitochondrial counts, such as 10"
    add("--max-mito PERCENT", meaning, as_percentage)
    meaning = "of var, with the mitochondrial genes, or none (default: they are found by name)"
    add("--mito COLUMN", meaning, lambda text: text != "none" and text)
    meaning = "then keep the genes with counts in at least this many cells"
    add("--min-cells N", meaning, not_negative)

    formats = parser.add_argument_group("other formats than h5ad and zarr")
    _add(formats, "--genome NAME", "where there are several; or all")
    meaning = "separated by commas, or all (default: Gene Expression)"
    _add(formats, "--feature-types TYPES", meaning, as_names, action="extend")
    rows = formats.add_mutually_exclusive_group()
    meaning = "where a table or an mtx file does not show it"
    for flag, value in ("--cells-in-rows", True), ("--genes-in-rows", False):
        _add(rows, flag, meaning, action="store_const", const=value, dest="cells_in_rows")
    meaning = 'the columns of a table that hold no counts, separated by commas; or ""'
    _add(formats, "--annotation COLUMNS", meaning, lambda text: list(filter(None, as_names(text))))

    add = _group(parser, "large data")
    add("--memory SIZE", "for counts read from disk (default: 2GB)", as_size)
    add("--gpu-memory SIZE", "(default: all that is free)", as_size)
    add("--scratch FOLDER", "for temporary files (default: the output's)", as_path)


def _add_size_factor_options(parser: argparse.ArgumentParser) -> None:
    add = _group(parser, "normalization")
    meaning = (
        f"{', '.join(METHODS)} (default: auto, scran's pooling where it is reliable); or one for "
        "each type of feature, as in genes=pooled,antibodies=dsb"
    )
    add("--method METHOD", meaning, as_methods, default="auto")
    add("--clusters COLUMN", "a column of obs, auto (default), ranks or none")
    add("--batch COLUMN", "of obs, or none (default: the samples, if several)")
    meaning = (
        "leave genes out of all estimates and choices: those of a boolean column of var, or whose "
        "names start as a regular expression says, such as 'RP[LS]|MT-'; may be repeated"
    )
    add("--exclude-genes PATTERN", meaning, action="append", default=[])
    add("--min-mean MIN_MEAN", "pooling leaves out genes with a lower average count", float)
    add("--standard-errors", "of pooled or refined size factors, from 20 more fits")
    add("--seed SEED", "of random steps (default: 0)", not_negative)
    add("--conditions COLUMN", "a column of obs, for scnorm")
    _add_spike_ins(add)
    meaning = "any option of the method, as in Python; may be repeated"
    add("--option NAME=VALUE", meaning, as_option, action="append", default=[])
    add("--target-sum TOTAL", "the mean total of a normalized cell", float)
    add("--no-log", "store the values without log1p")
    add("--key-added NAME", "the layer to write", as_key, default="normalized")
    meaning = 'put the log values in X and the counts in layers["counts"], as scanpy expects'
    add("--log-in-x", meaning)
    add("--report FILE", "also draw the run, as a page in .html", as_path)


def _add_spike_ins(add: Callable[..., None]) -> None:
    meaning = "of their names, or a column of var (default: the column spike_in, or else ERCC-)"
    add("--spike-ins PREFIX", meaning)
    meaning = "the maker's table of concentrations (default: the column spike_concentration)"
    add("--spike-table FILE", meaning, as_path)
    add("--spike-mix", "in the spike-in table (default: 1)", type=int, choices=[1, 2])


def _add_comparison_options(parser: argparse.ArgumentParser) -> None:
    add = _group(parser, "comparison")
    meaning = f"separated by commas (default: {', '.join(COMPARED_BY_DEFAULT)})"
    add("--methods NAMES", meaning, as_names, action="extend")
    add("--tsv FILE", "also write the table of scores", as_path)
    add("--labels COLUMN", "the column of obs with known groups")
    add("--groups LABEL", "to test for differential expression (default: the largest two)", nargs=2)
    add("--true-factors COLUMN", "of obs (default: true_size_factors, if it exists)")
    add("--max-cells N", "more are sampled (default: 5000)", at_least_one)
    add("--seed SEED", "of the sample and the splits", not_negative)
    _add_spike_ins(add)


def _add_embedding_options(parser: argparse.ArgumentParser) -> None:
    add = _group(parser, "genes and embedding")
    meaning = "genes, peaks or antibodies: what to embed (default: the first that the input has)"
    add("--embed-type TYPE", meaning)
    add("--n-top-genes N", "(default: 2000; 3000 for sctransform; all peaks)", at_least_one)
    embeddings = ["default", "log-pca", "residual-pca", "glm-pca", "sctransform"]
    meaning = "the default is a PCA that does not follow the cells' depth"
    add("--embedding", meaning, choices=embeddings, default="default")
    meaning = "(default: 30 for default and glm-pca, and else 50; fewer for small data)"
    add("--n-comps N", meaning, at_least_one)
    meaning = 'also join the batches of this column, in obsm["X_integrated"]; may be repeated'
    add("--integrate COLUMN", meaning, action="append")


def _add_reference_options(parser: argparse.ArgumentParser) -> None:
    add = _group(parser, "reference")
    meaning = "an h5ad file or zarr store that gpunorm has embedded, or a saved fit"
    add("--reference FILE", meaning, as_path, required=True)
    add("--key NAME", "its embedding in obsm (default: X_pca, or the only one)")
    add("--labels COLUMN", "of its obs, to carry over")
    meaning = "of its cells, which vote on a label (default: 15)"
    add("--n-neighbors N", meaning, at_least_one, default=15)
    meaning = "cells above it are labelled unknown (default: 0.5; 1 for none)"
    add("--max-novelty SHARE", meaning, float, default=0.5)
    meaning = "of the new cells' obs, or none (default: as in the reference, or the samples)"
    add("--batch COLUMN", meaning)
    add("--key-added NAME", "in obsm (default: the reference's)", as_key)


# These turn the text of an argument into its value.


def as_path(text: str) -> Path:
    """A path with its ~ expanded, which a shell leaves as it is in --output=~/out.h5ad."""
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
    """A name for a layer, unless HDF5 or zarr has its own use for it."""
    if text.startswith(".") or text == "zarr.json" or "\\" in text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} cannot be the name of a layer in a file")
    return text


def as_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def as_methods(text: str) -> str | dict[str, str]:
    return dict(map(as_option, as_names(text))) if "=" in text else text


def as_option(text: str) -> tuple[str, Any]:
    """The name and value of NAME=VALUE. A value that is no Python literal is text."""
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


def as_percentage(text: str) -> float:
    """A bare 0.2 could be meant as a fifth, so a number below 1 needs its sign."""
    is_number = text.removesuffix("%").replace(".", "", 1).isdecimal()
    value = float(text.removesuffix("%")) if is_number else 0
    if not 0 < value <= 100 or (value < 1 and not text.endswith("%")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 10, 10% or 0.5%")
    return value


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
