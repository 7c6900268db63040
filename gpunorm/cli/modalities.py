"""Writes an h5mu file, by running a command on each modality of one or each type of a matrix."""

import argparse
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.cli import normalize, preprocess
from gpunorm.cli.arguments import build_parser
from gpunorm.cli.filters import cut, filtered
from gpunorm.cli.input import opened, with_settings
from gpunorm.cli.output import check_outputs
from gpunorm.device import resolve_device
from gpunorm.io.h5ad import Input
from gpunorm.io.output import replacing
from gpunorm.io.slots import Snapshot
from gpunorm.io.write import Arrangement, save
from gpunorm.pp import modalities as mu

#: The flags that are for one modality.
OWN = ["option", "clusters", "conditions", "min_mean", "standard_errors", "target_sum", "report"]
OWN += ["spike_ins", "spike_table", "spike_mix", "exclude_genes", "n_top_genes", "embedding"]
#: These give each cell's and feature's number in a modality, from 1; or 0 if it is not there.
MAPS = ("obsmap", "varmap")


def run(arguments: argparse.Namespace) -> int:
    def work(name: str, options: dict[str, object]) -> None:
        print(f"The modality {name!r}:")
        embeds = name in to_embed and mu.can_be_embedded(name, modalities[name])
        options |= {"modality": parts[name], "destination": path / "mod" / name}
        (preprocess if embeds else normalize).run(argparse.Namespace(**defaults | options))

    check_outputs(arguments)
    mu.import_mudata()
    defaults = vars(build_parser().parse_args(["preprocess", "in", "-o", "out"]))
    arguments.feature_types, output = arguments.feature_types or False, arguments.output
    local = argparse.Namespace(**vars(arguments) | {"scheduler": None})  # none is joined yet
    with with_settings(local), opened(local) as source, replacing(output, arguments.force) as path:
        parts = (_of_h5mu if source.modalities else _of_matrix)(source, local, path)
        modalities = mu.in_order({name: part.adata for name, part in parts.items()})
        to_embed = mu.in_order(modalities, local.embed_type) if "embed_type" in local else {}
        for name in parts.keys() - mu.for_each(modalities, work, vars(arguments), OWN):
            part = parts[name]
            save(part, Snapshot(part.adata), Arrangement(), path / "mod" / name, None, None)
        source.require_unchanged()
    print(f"Wrote {output}")
    return 0


def _of_matrix(source: Input, arguments: argparse.Namespace, path: Path) -> dict[str, Input]:
    """Splits a filtered matrix by type, and begins the file with what the modalities share."""
    adata = (source := filtered(source, arguments, resolve_device(arguments.device))).adata
    # Before version 0.4, mudata copies the modalities' columns unless it is told not to.
    set_options = getattr(mu.import_mudata(), "set_options", None)
    with set_options(pull_on_update=False) if set_options else nullcontext():
        mu.mudata_of(AnnData(obs=adata.obs, var=adata.var)).write(path)
    return {name: cut(source, *masks) for name, masks in mu.masks_by_modality(adata).items()}


def _of_h5mu(source: Input, arguments: argparse.Namespace, path: Path) -> dict[str, Input]:
    """Filters the modalities by the main one, and begins the file with what they share."""
    root, parts = source.root, dict(source.modalities)
    if root.attrs.get("axis", 0) != 0 or not all(maps in root for maps in MAPS):
        raise InputError(f"{root.filename} needs axis=0 and an obsmap. Save it so with mudata.")
    modalities = mu.in_order({name: part.adata for name, part in parts.items()})
    columns = {arguments.batch, *(getattr(arguments, "integrate", None) or ())} - {None, "none"}
    for adata in modalities.values():
        for name in sorted(columns - set(adata.obs)):
            adata.obs[name] = mu.borrowed(name, adata, [source.adata, *modalities.values()])
    main = next(iter(modalities))
    whole = cut(parts[main], *(np.ones(length, bool) for length in modalities[main].shape))
    parts[main] = filtered(whole, arguments, resolve_device(arguments.device))
    kept = [np.append(True, parts[main].kept[i])[root[MAPS[i]][main][:].ravel()] for i in (0, 1)]
    layout = Arrangement(added={f"mod/{name}": {} for name in parts})
    for name, adata in modalities.items():
        masks = []
        for maps, stays, length in zip(MAPS, kept, adata.shape, strict=True):
            numbers = root[maps][name][:].ravel()
            masks.append(~np.isin(np.arange(length) + 1, numbers[~stays]))
            layout.added[f"{maps}/{name}"] = np.r_[0, masks[-1]].cumsum(dtype="u4")[numbers[stays]]
        parts[name] = parts[name] if name == main else cut(parts[name], *masks)
    h5py.File(path, "x", userblock_size=512).close()
    with path.open("r+b") as file:
        file.write(b"MuData (format-version=0.1.0;creator=gpunorm)")
    save(shared := cut(source, *kept), Snapshot(shared.adata), layout, path, None, None)
    return parts
