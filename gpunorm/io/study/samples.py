"""The samples of a study, and the names that their paths give them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpunorm.base.errors import InputError
from gpunorm.io.readers.compression import plain_name

#: The column of `obs` with each cell's sample.
SAMPLE = "sample"
#: The names of files and folders that a pipeline gives alike to every sample.
STOCK_FOLDERS = re.compile(
    r"outs|per_sample_outs|multi|count|raw|filtered|(.*[-_.])?solo\.out|gene(full\w*)?|velocyto|sj"
    r"|alevin|af_quant|(dge|counts)_(un)?filtered|all-sample",
    re.IGNORECASE,
)
STOCK_ENDING = re.compile(
    r"(^|[-_.])((sample_)?(filtered|raw)_(feature|gene)_bc_matri(x|ces(_h5)?)|cell_feature_matrix"
    r"|(count_)?matrix|quants_mat|cells_x_genes(\.\w+)?|rsec_molspercell|dge|counts)$",
    re.IGNORECASE,
)
SUFFIXES = r"\.(h5ad|zarr|h5|hdf5|loom|mtx|csv|tsv|txt)"


@dataclass(frozen=True)
class Sample:
    name: str
    path: Path
    #: Its row of the sample sheet.
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    samples: list[Sample]
    #: For the user: the files that were passed over.
    notes: Sequence[str] = ()
    #: Put before an error, where the user may not have meant a study.
    context: str = ""


def own_parts(path: Path) -> list[str]:
    """The parts of a matrix's path that someone chose, rather than a pipeline."""
    parts = [*path.parts[:-1], re.sub(f"(?i){SUFFIXES}$", "", plain_name(path))]
    # Cell Ranger 1 and 2 put a folder for the genome into this one.
    ends = [n + 1 for n, part in enumerate(parts) if part.endswith("_gene_bc_matrices")]
    parts = parts[: min(ends, default=None)]
    kept = (STOCK_ENDING.sub("", part) for part in parts if not STOCK_FOLDERS.fullmatch(part))
    return [part for part in kept if part and part != path.anchor]


def names_for(paths: Sequence[Path]) -> list[str]:
    """The last own part of each path, with as many before it as tell the paths apart."""
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  (keeps links' names)
    for choice in [own_parts(path) for path in whole], [list(path.parts) for path in whole]:
        shared = len(os.path.commonprefix(choice))  # noqa: RUF071  (of lists, so by whole parts)
        is_named = all(len(parts) > shared for parts in choice) or len(paths) == 1
        for length in range(1, max(map(len, choice)) + 1) if is_named else ():
            names = ["_".join(parts[shared * (len(paths) > 1) :][-length:]) for parts in choice]
            if len(set(names)) == len(names):
                return names
    return list(map(str, paths))


def in_order(samples: Sequence[Sample]) -> list[Sample]:
    """By name, so that seeded steps and ties do not depend on the order of the files."""
    files: dict[Any, Sample] = {}
    names: dict[str, Sample] = {}
    for sample in samples:
        if (first := files.setdefault(os.path.realpath(sample.path), sample)) is not sample:
            again = "" if first.path == sample.path else f", also as {first.path}"
            raise InputError(f"{sample.path} is given twice{again}. Give each sample once.")
        if (first := names.setdefault(sample.name, sample)) is not sample:
            raise InputError(
                f"{first.path} and {sample.path} are both called {sample.name!r}. Give each sample "
                "a name of its own, in a sample sheet."
            )
    return [names[name] for name in sorted(names)]
