"""GLM-PCA (Townes, Hicks, Aryee and Irizarry 2019)."""
