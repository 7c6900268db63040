"""sctransform v2 (Hafemeister and Satija 2019; Choudhary and Satija 2022), as Seurat runs it."""

from gpunorm.models.sctransform.fit import sctransform

__all__ = ["sctransform"]
