"""Puts a study together: in memory, or in a file without holding more than a sample."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from gpunorm.base.errors import warn
from gpunorm.io.study.joining import Check, Study
from gpunorm.io.study.loading import RAW
from gpunorm.io.study.samples import Found
from gpunorm.io.writers.saving import mark_as_anndata, write_element, writing
from gpunorm.matrix.disk.blocks import write_blocks


def read_study(found: Found, options: Mapping[str, Any]) -> AnnData:
    """With the layers, and the `raw`, that all samples have."""
    study = Study(found, options)
    adata = AnnData(_stacked(study), study.obs, study.var, study.uns, obsm=study.obsm)
    adata.varm.update(study.varm)
    left_out = []
    for name, in_all in study.others.items():
        if in_all and name.startswith("layers/"):
            adata.layers[name.removeprefix("layers/")] = _stacked(study, name)
        elif in_all and name == RAW:
            raw = Study(found, options, RAW)
            adata.raw = AnnData(_stacked(raw), study.obs[[]], raw.var)
        else:
            left_out.append(name)
    lost = [note for note in study.notes if "added up" in note or note in found.notes]
    lost += [f"left out of the joined samples: {', '.join(left_out)}"] * bool(left_out)
    for note in filter(None, [study.difference, *lost]):
        warn(note)
    return adata


def _stacked(study: Study, element: str | None = None) -> sp.csr_matrix:
    return sp.vstack(list(study.blocks(element)), format="csr")


def write_study(study: Study, path: Path, check: Check) -> None:
    """The counts become X, in one type for all samples."""
    blocks = (block.astype(np.float32, copy=False) for block in study.blocks(check=check))
    with writing(path) as writer:
        for name in "obs", "var", "obsm", "varm", "uns":
            write_element(writer, name, getattr(study, name), {})
        write_blocks(writer, "X", blocks, study.shape, {})
        writer.start(mark_as_anndata)
