"""sctransform v2 (Hafemeister and Satija 2019; Choudhary and Satija 2022), as Seurat runs it."""
