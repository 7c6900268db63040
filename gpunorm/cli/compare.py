"""`gpunorm compare`."""

import argparse
from pathlib import Path

import numba
from anndata import AnnData
from threadpoolctl import threadpool_limits

from gpunorm import pl
from gpunorm.base.errors import InputError
from gpunorm.base.options import as_gene_mask
from gpunorm.cli.filters import filtered
from gpunorm.cli.input import counted, inputs_in_words, opened, with_settings
from gpunorm.cli.normalize import concentrations
from gpunorm.cli.stages import stage
from gpunorm.comparison import Comparison, compare
from gpunorm.comparison.table import SCORES, could_not_run, verdict
from gpunorm.comparison.trial import as_candidates
from gpunorm.device import resolve_device
from gpunorm.io.output import check_output, replacing
from gpunorm.pp.options import concentration_option, spike_in_option

PASSED_ON = ("methods", "labels", "groups", "true_factors", "max_cells")


def run(arguments: argparse.Namespace) -> int:
    device, output, tsv = resolve_device(arguments.device), arguments.output, arguments.tsv
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's name, {output}, must end in .html.")
    check_output(output, arguments.force)
    if tsv is not None:
        if tsv.suffix.lower() not in (".tsv", ".txt"):
            raise InputError(f"The table's name, {tsv}, must end in .tsv or .txt.")
        if tsv.resolve() in map(Path.resolve, arguments.inputs):
            raise InputError("The table would replace the input. Choose another name.")
        check_output(tsv, arguments.force)
    as_candidates(arguments.methods)  # before the input is read, which can take minutes
    amounts = concentrations(arguments)
    options = {name: value for name in PASSED_ON if (value := getattr(arguments, name)) is not None}
    options["rng"] = arguments.seed or 0
    with threadpool_limits(numba.get_num_threads()):  # holds scikit-learn to --threads
        with with_settings(arguments), opened(arguments) as source:
            adata, layer = counted(filtered(source, arguments, device), arguments)
            _mark_spike_ins(adata, arguments.spike_ins, amounts)
            with stage(f"Compared the methods on {device.describe()}"):
                table = compare(adata, layer=layer, device=device, **options)
        _print(table)
        with stage(f"Wrote {output}"), replacing(output, arguments.force) as partial:
            page = pl.report(table, title=f"Normalization methods on {inputs_in_words(arguments)}")
            partial.write_text(page, encoding="utf-8", errors="replace")
            if tsv is not None:
                with stage(f"Wrote {tsv}"), replacing(tsv, arguments.force) as partial_table:
                    table.to_csv(partial_table, sep="\t")
    return 0


def _mark_spike_ins(adata: AnnData, spike_ins: str | None, amounts: dict | None) -> None:
    chosen = spike_in_option(adata, spike_ins)
    if spike_ins is not None:
        adata.var["spike_in"] = as_gene_mask(chosen, adata.n_vars, "spike_ins")
    if amounts is not None and chosen is not None:
        adata.var["spike_concentration"] = concentration_option(adata, amounts, chosen)


def _print(table: Comparison) -> None:
    print(f"  {table.details.scope}")
    ran = table.loc[table["reason"] == "", list(SCORES)].dropna(how="all", axis=1)
    if not ran.empty:
        formats = {name: f"{{:.{SCORES[name].decimals}f}}".format for name in ran}
        print(ran.rename_axis(None).to_string(formatters=formats, na_rep=""))
    for method, notes in table["notes"].items():
        if notes:
            print(f"{method}: {notes}")
    for line in filter(None, [could_not_run(table), *verdict(table, table.details)]):
        print(line)
