"""Pooled size factors (Lun, Bach and Marioni 2016)."""
