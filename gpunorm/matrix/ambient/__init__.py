"""The test of EmptyDrops (Lun et al. 2019), which the check of input and cell calling share."""
