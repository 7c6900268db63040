"""Residuals of the null model, and their principal components (Townes et al. 2019)."""
