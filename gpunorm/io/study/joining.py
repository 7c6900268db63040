"""A study: its joined tables in memory, and its matrix a sample at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.progress import progress
from gpunorm.base.version import __version__
from gpunorm.io.renumbering import renumbered
from gpunorm.io.study.genes import GeneList, gene_list, match
from gpunorm.io.study.loading import Outline, SampleFile, in_memory, matrix_of, sharing_text
from gpunorm.io.study.samples import Found
from gpunorm.io.study.tables import MEASURED, joined_obs, joined_var, measured_genes

#: Takes a sample's file, its AnnData, the place of one of its matrices, and that matrix in memory.
Check: TypeAlias = Callable[[Path, AnnData, str, sp.csr_matrix], None]


class Study:
    """Making one checks every file's names and layout, and reads no large matrix."""

    def __init__(self, found: Found, options: Mapping[str, Any], element: str = "X") -> None:
        self.samples, self.element, self._context = found.samples, element, found.context
        self.notes = list(found.notes)
        #: Says how the gene lists differ, if they do.
        self.difference = ""
        with self._in_context():
            self._files = [SampleFile.at(sample.path, options) for sample in self.samples]
            _require_use(options, self._files)
            outlines, lists = self._outlines()
            self._matching = match(lists, [sample.path for sample in self.samples])
            self._join_tables(outlines)

    def _outlines(self) -> tuple[list[Outline], list[GeneList]]:
        outlines: list[Outline] = []
        lists: list[GeneList] = []
        last = None
        with progress("Checking", len(self._files), "samples") as advance:
            for file in self._files:
                outline = file.outline(self.element)
                if not (len(outline.obs) and len(outline.var)):
                    raise InputError(f"{file.path} holds no cells, or no genes.")
                if not outline.var.equals(last):
                    last, var = outline.var, sharing_text(outline.var)
                    genes = gene_list(var)
                outlines.append(replace(outline, var=var))
                lists.append(genes)
                advance(1)
        return outlines, lists

    def _join_tables(self, outlines: list[Outline]) -> None:
        tables = [outline.var for outline in outlines]
        measured = measured_genes(tables, self._matching)
        self._describe_genes(measured)
        self.obs = joined_obs(self.samples, [outline.obs for outline in outlines], self.notes)
        self.var = joined_var(tables, self._matching, np.asarray(measured.all(axis=1)), self.notes)
        self.varm = {} if measured.all() else {"measured": measured}
        self.obsm = {
            name: np.concatenate([outline.obsm[name] for outline in outlines])
            for name in outlines[0].obsm
            if len({getattr(each.obsm.get(name), "shape", ())[1:] for each in outlines}) == 1
        }
        self._lengths = [len(outline.obs) for outline in outlines]
        others = Counter(name for outline in outlines for name in outline.others)
        #: The samples' other elements, and whether all have each.
        self.others = {
            name: n == len(outlines)
            for name, n in others.items()
            if name.removeprefix("obsm/") not in self.obsm or not name.startswith("obsm/")
        }
        notes = Counter(note for outline in outlines for note in outline.notes)
        self.notes += [f"{note}, in {n:,} of the samples" for note, n in notes.items()]

    def _describe_genes(self, measured: np.ndarray) -> None:
        n_genes, n_shared = measured.sum(axis=0), measured.all(axis=1).sum()
        # The genes that a sample alone lacks are those that leaving it out would bring back.
        costs = (~measured[measured.sum(axis=1) == len(self.samples) - 1]).sum(axis=0)
        worst = self.samples[np.lexsort((n_genes, -costs))[0]]
        if n_shared == 0:
            raise InputError(f"No gene is in all samples. Leave some out, first {worst.path}.")
        if n_shared < len(measured):
            lengths = " to ".join(f"{n:,}" for n in sorted({n_genes.min(), n_genes.max()}))
            self.difference = (
                f"The gene lists differ: the samples have {lengths} genes, "
                f"{len(measured):,} are in any, and {n_shared:,} are in all"
                + f" ({costs.max():,} more without {worst.name})" * bool(costs.max())
                + f'. Only those, marked in var["{MEASURED}"], enter estimates.'
            )
        pairs = zip(self.samples, self._matching.columns, strict=True)
        if names := [sample.name for sample, at in pairs if np.bincount(at).max() > 1]:
            self.notes.append(
                f"added up the counts of genes that no id tells apart, in {listed(names, 5)}"
            )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.obs), len(self.var)

    @property
    def uns(self) -> dict[str, Any]:
        record = {
            "samples": np.array([sample.name for sample in self.samples], object),
            "paths": np.array([str(sample.path) for sample in self.samples], object),
            "matched_by": "id" if self._matching.by_id else "name",
            "version": __version__,
        }
        return {"gpunorm": {"study": record}}

    def blocks(self, element: str | None = None, check: Check | None = None) -> Iterator[Any]:
        """Each sample's matrix over all genes. `element` may name a further layer."""
        seen: dict[bytes, Path] = {}
        with self._in_context(), progress("Joining", len(self._files), "samples") as advance:
            for number, file in enumerate(self._files):
                block = self._block(number, element or self.element, check)
                first = seen.setdefault(_fingerprint(block), file.path)
                if first is not file.path and element is None and block.nnz:
                    raise InputError(
                        f"{first} and {file.path} hold the same counts. Give each sample once."
                    )
                yield block
                advance(1)

    def _block(self, number: int, element: str, check: Check | None) -> sp.csr_matrix:
        file, columns = self._files[number], self._matching.columns[number]
        with file.opened(element) as (adata, _, _):
            matrix = in_memory(matrix_of(adata, place := file.place_of(element))[0])
            if matrix.shape != (self._lengths[number], len(columns)):
                raise InputError("The matrix does not have a row for each cell and gene it names.")
            if check is not None:
                check(file.path, adata, place, matrix)
        return renumbered(matrix, columns, self.shape[1])

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise type(error)(f"{self._context}{error}") from error.__cause__


def _require_use(options: Mapping[str, Any], files: list[SampleFile]) -> None:
    for name, value in options.items():
        if value not in (None, False) and not any(name in file.options for file in files):
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"`{name}` ({flag}) does not apply to the format of any sample.")


def _fingerprint(block: sp.csr_matrix) -> bytes:
    """The same for a copy in another format, or with its cells renamed or in another order."""
    weights = np.random.default_rng(0).random(block.shape[1]).astype(block.dtype)
    return hashlib.sha256(np.sort(block @ weights).tobytes()).digest()
